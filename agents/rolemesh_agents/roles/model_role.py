"""A role that is a prompt, an output type and a list of tools."""

from contextlib import AsyncExitStack
from typing import Any

from pydantic import ValidationError

from rolemesh_agents.conversation.loop import ConversationSpec
from rolemesh_agents.functions.loading import RoleFunction, code_digest, contract_of, import_object
from rolemesh_agents.guards.evidence import check_evidence
from rolemesh_agents.roles.attempt import Calls
from rolemesh_agents.roles.briefing import background, follow_up
from rolemesh_agents.roles.context import Context
from rolemesh_agents.roles.overrides import Kit
from rolemesh_agents.roles.team import board_effects
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.graph import model_chain
from rolemesh_protocol.mesh.model.memory import REMEMBER
from rolemesh_protocol.messages.result import Handoff, Result

_CITE = (
    'List your sources in `evidence`, each as {"source": its id, "quote": words copied exactly from it}. '
    "Use no number that is not in a source that you cite, or in the request."
)


def _handoff(field: Any) -> Handoff | None:
    """A field of that name but another shape is the user's own."""
    try:
        return Handoff.model_validate(field)
    except ValidationError:
        return None


class ModelRole:
    is_async = True
    needs_context = True

    def __init__(self, kit: Kit) -> None:
        self._kit, role = kit, kit.role
        self.input = self._shape(role.input, "input") or ANY_JSON
        self._answer = self._shape(role.output, "output")
        self.output = ANY_JSON
        """The conversation has checked it."""
        self.declared_output = self._answer or DeclaredType.of(str, "output")
        self._prompt = "\n\n".join([self._read_prompt(), *([_CITE] if role.evidence == "required" else [])])
        fields = self.declared_output.schema.get("properties", {})
        for field, needed in (("evidence", role.evidence == "required"), ("confidence", role.min_confidence)):
            if needed and field not in fields:
                raise InvalidMesh(f"its output needs a field `{field}`")
        mesh = kit.mesh
        models = [
            mesh.models[name].model_dump(exclude={"limits", "timeout"}) for name in model_chain(mesh, role.model or "")
        ]
        tools = [mesh.tools[name].model_dump() for name in role.tools]
        definition = [mesh.instructions, self._prompt, models, tools, role.delegates, role.guards.model_dump()]
        self.contract = contract_of([definition, code_digest("", kit.folder)], self.input, self.declared_output)

    def _shape(self, declared: str | dict[str, Any] | None, what: str) -> DeclaredType | None:
        found = import_object(declared, self._kit.folder) if isinstance(declared, str) else declared
        is_text = what == "output" and found in (str, {"type": "string"})
        return None if found is None or is_text else DeclaredType.of(found, what)

    def _read_prompt(self) -> str:
        role = self._kit.role
        if role.prompt_file is None:
            return role.prompt or ""
        try:
            return (self._kit.folder / role.prompt_file).read_text("utf-8-sig").strip()
        except OSError as error:
            raise InvalidMesh(f"its prompt_file {role.prompt_file} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InvalidMesh(f"its prompt_file {role.prompt_file} is not UTF-8 text. Save it as UTF-8") from None

    async def build(self, resources: AsyncExitStack) -> RoleFunction:
        self._kit.open_models(self._kit.role.model or "")
        return self._run

    async def _run(self, value: Any, ctx: Context) -> Result[Any]:
        role, calls, team = self._kit.role, ctx.calls, ctx.calls.session.team
        expected = team.briefing.expects if role.output is None else None
        shape = DeclaredType.of(expected, "output") if expected else self._answer
        plain = (shape or self.declared_output).plain
        brief = ConversationSpec(
            role.model or "",
            self._prompt,
            shape,
            role.reasks,
            lambda answer: self._problems(calls, plain(answer)),
            await background(calls),
            lambda number, answer: follow_up(calls, number, plain(answer)),
            only_one=True,
        )
        offered = [*role.tools, *role.delegates]
        if role.memory:
            from rolemesh_agents.conversation.memory import writable

            offered += [REMEMBER] if writable(calls) else []
        output = plain(await calls.converse(brief, self.input.masked(value), offered))
        board_effects(team, output)
        return self.result_of(output)

    @staticmethod
    def result_of(output: Any) -> Result[Any]:
        fields = output if isinstance(output, dict) else {}
        confidence, evidence, summary = (fields.get(name) for name in ("confidence", "evidence", "summary"))
        return Result(
            output,
            confidence=confidence if type(confidence) in (int, float) else None,
            evidence=evidence if isinstance(evidence, list) else (),
            summary=summary if isinstance(summary, str) else None,
            handoff=_handoff(fields.get("handoff")),
        )

    def _problems(self, calls: Calls, output: Any) -> list[str]:
        result, session = self.result_of(output), calls.session
        if session.team.briefing.insists:
            DeclaredType.of(session.team.briefing.expects, "output").load(output)
        if result.confidence is not None and not 0 <= result.confidence <= 1:
            return ["confidence must be a number from 0 to 1"]
        if self._kit.role.evidence == "required":
            return check_evidence(result.output, result.evidence, session.payload, session.received)
        return []
