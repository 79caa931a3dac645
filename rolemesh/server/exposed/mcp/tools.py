"""This module offers each exposed workflow as a tool, with three more tools that act on their runs."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import mcp
from mcp import types
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.run import AsyncRun
from rolemesh.client.views import RunInfo
from rolemesh.server.exposed.mcp import results
from rolemesh.server.exposed.mcp.following import ReportProgress, follow
from rolemesh.server.exposed.mcp.schemas import arguments_schema, input_in, result_schema
from rolemesh.server.exposed.questions import answer_question, is_open_to_user
from rolemesh.server.exposed.runs import exposed_run
from rolemesh_protocol import ids
from rolemesh_protocol.errors import Code, InvalidInput, NotFound, RolemeshError
from rolemesh_protocol.messages.envelope import describe_errors
from rolemesh_protocol.runs.exposed import ExposedWorkflow

_Model = TypeVar("_Model", bound=BaseModel)

_WAIT_SECONDS = 20
_Wait = Annotated[float, Field(ge=0, le=50)]
"""Some clients give up on a call after 60 seconds."""


class _Options(BaseModel):
    """A program may put these in a call's `_meta`, which its model never sees."""

    wait: _Wait = Field(_WAIT_SECONDS, alias="rolemesh/wait")
    run_id: str | None = Field(None, alias="rolemesh/run_id")
    thread: str | None = Field(None, alias="rolemesh/thread")


class _OnRun(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run_id: str


class _GetRun(_OnRun):
    """Wait for a run that another tool has started, and get its output, its question or its status."""

    wait: _Wait = Field(_WAIT_SECONDS, description="The most seconds to wait.")


class _AnswerRun(_OnRun):
    """Give a run the user's answer to its question, and wait for the run as get-run does."""

    question_id: str
    answer: Any = Field(description="What the user answered, as text or as JSON.")


class _CancelRun(_OnRun):
    """Stop a run that another tool has started."""


def _run_tool(name: str, arguments: type[_OnRun], hints: types.ToolAnnotations) -> types.Tool:
    schema = arguments.model_json_schema()
    del schema["title"]
    description = schema.pop("description")
    return types.Tool(
        name=name, description=description, input_schema=schema, output_schema=result_schema(None), annotations=hints
    )


# No workflow can have one of these names, because of the hyphen.
_RUN_TOOLS = [
    _run_tool("get-run", _GetRun, types.ToolAnnotations(read_only_hint=True, open_world_hint=False)),
    _run_tool("answer-run", _AnswerRun, types.ToolAnnotations(read_only_hint=False, idempotent_hint=True)),
    _run_tool("cancel-run", _CancelRun, types.ToolAnnotations(read_only_hint=False, idempotent_hint=True)),
]


@dataclass
class MeshTools:
    """These are the tools of one mesh for one caller. They keep no state, so any replica can follow any run."""

    client: AsyncClient
    traceparent: str | None = None
    """The trace that a run continues, unless its call names another."""
    followed: dict[str, AsyncRun] = field(default_factory=dict)
    """The runs that calls are waiting for now, by id."""

    async def list_tools(self) -> list[types.Tool]:
        workflows = await self.client.exposed.workflows("mcp")
        tools = [await self._tool(workflow) for workflow in workflows.values()]
        return tools + _RUN_TOOLS if tools else []

    async def _tool(self, workflow: ExposedWorkflow) -> types.Tool:
        return types.Tool(
            name=workflow.name,
            description=workflow.description or f"Run the workflow {workflow.name}.",
            input_schema=arguments_schema(await self.client.exposed.input_schema(workflow)),
            output_schema=result_schema(await self.client.exposed.output_schema(workflow)),
            annotations=types.ToolAnnotations(read_only_hint=not workflow.may_write),
        )

    async def call_tool(
        self, name: str, arguments: dict[str, Any], meta: Mapping[str, Any], report: ReportProgress
    ) -> types.CallToolResult:
        """Only an unknown tool is an error of the protocol. Any other is a result, so that a model can react to it."""
        try:
            wait = _parsed(_Options, meta).wait
            if name == "cancel-run":
                run, _ = await self._exposed_run(_parsed(_CancelRun, arguments).run_id)
                await run.cancel()
                return results.cancelling(await run.info())
            if name == "get-run":
                wanted = _parsed(_GetRun, {"wait": wait, **arguments})
                run, info = await self._exposed_run(wanted.run_id)
                wait = 0 if info.status.ended else wanted.wait  # Waiting would read the run's whole history.
            elif name == "answer-run":
                run = await self._answer(_parsed(_AnswerRun, arguments))
            else:
                run = await self._submit(name, arguments, meta)
            return await self._follow(run, wait, report)
        except RolemeshError as error:
            if error.code == Code.UNKNOWN_WORKFLOW:
                raise mcp.MCPError(types.INVALID_PARAMS, str(error)) from None
            return results.refusal(error)

    async def _submit(self, name: str, arguments: dict[str, Any], meta: Mapping[str, Any]) -> AsyncRun:
        workflow = await self.client.exposed.workflow("mcp", name)
        value = input_in(arguments, await self.client.exposed.input_schema(workflow))
        options = _parsed(_Options, meta)
        traceparent = meta.get("traceparent") or self.traceparent
        # The SDK cancels a call whose client has disconnected.
        return await asyncio.shield(
            self.client.submit(name, value, id=options.run_id, thread=options.thread, traceparent=traceparent)
        )

    async def _answer(self, given: _AnswerRun) -> AsyncRun:
        """The question may be that of a child run, or of the run which this one has answered before."""
        run, _ = await self._exposed_run(given.run_id)
        question = await self.client.approval(given.question_id)
        if (asker := ids.root_of(question.run_id)) != run.id:
            await self._exposed_run(asker)
            # A model that follows several runs may mix up their ids, which would answer the wrong run.
            if is_open_to_user(question) and question.id not in [wait.name for wait in await run.waits()]:
                raise NotFound(f"run {run.id} has not asked the question {question.id}")
        await answer_question(self.client, question, given.answer)
        return run

    async def _exposed_run(self, run_id: str) -> tuple[AsyncRun, RunInfo]:
        return await exposed_run(self.client, run_id, await self.client.exposed.workflows("mcp"))

    async def _follow(self, run: AsyncRun, seconds: float, report: ReportProgress) -> types.CallToolResult:
        self.followed[run.id] = run
        try:
            return await follow(self.client, run, seconds, report)
        finally:
            self.followed.pop(run.id, None)


def _parsed(model: type[_Model], given: Mapping[str, Any]) -> _Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise InvalidInput(describe_errors(error)) from None
