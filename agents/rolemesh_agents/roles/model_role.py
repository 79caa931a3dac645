"""This module runs a role that has no code: only a prompt, an output type and a list of tools."""

from pathlib import Path
from typing import Any

from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.conversation.attachments import without_attachments
from rolemesh_agents.conversation.citation_schema import CitationSchema
from rolemesh_agents.conversation.loop import ConversationSpec
from rolemesh_agents.conversation.passages import CITE_BY_NUMBER, Passages
from rolemesh_agents.conversation.prompts import read_prompt
from rolemesh_agents.functions.loading import code_digest
from rolemesh_agents.guards.evidence import check_evidence
from rolemesh_agents.models.catalog import ModelCatalog
from rolemesh_agents.roles.attempt import AttemptCalls
from rolemesh_agents.roles.briefing import background, review_message
from rolemesh_agents.roles.context import Context
from rolemesh_agents.roles.handler import contract_of
from rolemesh_agents.roles.model_backed import ModelBackedRole, declared_type
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.errors import CallFailed, ExpressionError, InvalidMesh, TooLarge
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.mesh.model import Mesh, Role
from rolemesh_protocol.mesh.model.memory import REMEMBER
from rolemesh_protocol.messages.result import Result

_CITE_BY_QUOTE = (
    'List your sources in `evidence`, each as {"source": its id, "quote": words copied exactly from it}. '
    "Use no number that is not in a source that you cite, or in the request."
)


class ModelRole(ModelBackedRole):
    """A model role does each task as one conversation with its model."""

    def __init__(self, mesh: Mesh, role: Role, folder: Path, models: ModelCatalog) -> None:
        super().__init__(mesh, role, folder, models)
        self._answer_type = declared_type(role.output, "output", folder)
        self.declared_output = self._answer_type or DeclaredType.of(str, "output")
        self._suffix = Template(role.prompt_suffix or "")
        self._prompt = read_prompt(role, folder)
        if role.evidence == "required":
            self._prompt += f"\n\n{_CITE_BY_QUOTE}"
        fields = self.declared_output.schema.get("properties", {})
        for field, needed in (("evidence", role.evidence == "required"), ("confidence", role.min_confidence)):
            if needed and field not in fields:
                raise InvalidMesh(f"its output needs a field `{field}`")
        by_number = role.evidence == "required" and role.cite_by == "number"
        self._citation = CitationSchema.of(self.declared_output) if by_number else None
        chain = self._versioned_models
        tools = [mesh.tools[name].model_dump() if name in mesh.tools else name for name in role.tools]
        definition = [mesh.instructions, self._prompt, chain, tools, role.delegates, role.guards.model_dump()]
        if role.prompt_suffix:
            definition.append(role.prompt_suffix)
        self.contract = contract_of([definition, code_digest("", folder)], self.input, self.declared_output)

    async def _run(self, value: Any, ctx: Context) -> Result[Any]:
        role, calls = self._role, ctx.calls
        expected = calls.team.briefing.expects if role.output is None else None
        answer_type = DeclaredType.of(expected, "output") if expected else self._answer_type
        plain = (answer_type or self.declared_output).plain
        message = self.input.masked(value)
        prompt = self._prompt
        passages = None
        if self._citation is not None and not _began_by_quoting(calls.journal):
            prompt = prompt.removesuffix(_CITE_BY_QUOTE) + CITE_BY_NUMBER
            passages = Passages(self._citation, calls.received)
        spec = ConversationSpec(
            self._model,
            prompt,
            answer_type,
            role.reasks,
            find_problems=lambda answer: self._problems(calls, plain(answer), message, passages),
            background=await background(calls),
            follow_up=lambda number, answer: review_message(calls.journal, calls.team, number, plain(answer)),
            is_only_conversation=True,
            prompt_suffix=self._render_suffix(message, ctx),
            stream=calls.open_stream() if role.stream else None,
            passages=passages,
        )
        offered = [*role.tools, *role.delegates]
        if calls.model_memory and calls.model_memory.writable():
            offered.append(REMEMBER)
        output = plain(await calls.converse(spec, message, offered))
        calls.team.write_output_fields(output)
        return self.result_of(output)

    def _render_suffix(self, message: Any, ctx: Context) -> str:
        """The template sees the input as the model does: after the guards, and without what its type keeps secret."""
        scope: dict[str, Any] = {"tenant": ctx.tenant}
        if "input" in self._suffix.names:
            scope["input"] = without_attachments(message)
        if "metadata" in self._suffix.names:  # Reading it keeps a cached result from runs with other metadata.
            scope["metadata"] = ctx.metadata
        try:
            text = self._suffix.render(scope)
        except (ExpressionError, TooLarge) as error:
            raise CallFailed(error.code, f"prompt_suffix: {error}") from None
        return "" if text is None else as_text(text).strip()

    def _problems(self, calls: AttemptCalls, output: Any, message: Any, passages: Passages | None) -> list[str]:
        result = self.result_of(output)
        if calls.team.briefing.insists:
            DeclaredType.of(calls.team.briefing.expects, "output").load(output)
        if result.confidence is not None and not 0 <= result.confidence <= 1:
            return ["confidence must be a number from 0 to 1"]
        if self._role.evidence != "required":
            return []
        if passages is None:
            return check_evidence(result.output, result.evidence, calls.task_input, calls.received)
        inputs = [calls.task_input, message]  # The input's type may have added defaults, which the model can cite.
        return check_evidence(result.output, result.evidence, inputs, calls.received, passages.copied)


def _began_by_quoting(journal: Journal) -> bool:
    """A task that began by quoting goes on that way, or it would not find its recorded calls."""
    requests = (entry.request for entry in journal.recorded if entry.kind == "model" and not entry.by_agent)
    return any(_CITE_BY_QUOTE in request.get("system", "") for request in requests)
