"""These sections of mesh.yaml define roles, with their guards and circuit breakers."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rolemesh_protocol.duration import Duration
from rolemesh_protocol.mesh.model.base import Count, Effect, Name, Retries, Section, Share, Variable
from rolemesh_protocol.mesh.model.limits import LimitedSection
from rolemesh_protocol.mesh.model.memory import RoleMemory, Similarity
from rolemesh_protocol.mesh.model.resources import ApprovalRule, Tool


class BreakerPolicy(Section):
    """This says when a role's circuit breaker holds its tasks back, so that they do not use up their retries."""

    failures: Count = 10
    """Open after this many different tasks fail retryably in a row."""
    min_success_rate: Share | None = None
    """Also open when the share of successes among the last `window` tasks is below this."""
    window: Annotated[int, Field(ge=2, le=10_000)] = 100
    """The number of tasks that `min_success_rate` looks at."""
    max_hold: Duration | None = None
    """Stop holding after this long, so that tasks which always fail do end. Default: 2m, or 1h in a model's outage."""


class Guard(Section):
    """A guard checks a value that goes into or out of a task. It has exactly one of `check`, `handler` and `role`."""

    check: Literal["injection", "relevance"] | None = None
    """A built-in check."""
    action: Literal["block", "human"] = "block"
    """What a built-in check does when it finds something."""
    embeddings: Name | None = None
    """For `relevance`: the entry of `models` that gives embeddings."""
    min_similarity: Similarity = 0.2
    """For `relevance`: an output less like the task's input than this is stopped."""
    handler: str | None = None
    """`module:name` of a function that returns a `Verdict`."""
    role: Name | None = None
    """A role that returns a `Verdict`."""


class Guards(Section):
    """These are a role's guards. Each list runs in order, and `injection` is short for `{check: injection}`."""

    input: tuple[Literal["injection"] | Guard, ...] = ()
    """The guards that check the task's input."""
    tool_results: tuple[Literal["injection"] | Guard, ...] = ()
    """The guards that check what each tool returns."""
    output: tuple[Literal["injection"] | Guard, ...] = ()
    """The guards that check the task's output."""

    def on(self, place: str) -> list[Guard]:
        return [Guard(check="injection") if isinstance(guard, str) else guard for guard in getattr(self, place)]

    @property
    def all(self) -> list[Guard]:
        return [guard for place in type(self).model_fields for guard in self.on(place)]


class AgentTool(LimitedSection):
    """These settings apply to one of an existing agent's own tools. They mean the same as under `tools`."""

    effect: Effect = "write"
    """What a call does. A `write` that was interrupted is not tried again without a person."""
    approval: Literal["required", "none"] | ApprovalRule | None = None
    """Default: `none` for a read, otherwise `required`."""
    timeout: Duration | None = None
    """The time allowed for one call. Default: the role's timeout."""

    def as_tool(self, role_timeout: float) -> Tool:
        timeout = self.timeout or role_timeout
        return Tool.model_construct(limits=self.limits, effect=self.effect, approval=self.approval, timeout=timeout)


class RolePolicy(LimitedSection):
    """A role's policy is the part of it that the orchestrator needs. A run keeps the policy that it started with."""

    description: str = ""
    """What the role does, for people and for the models that delegate to it or plan with it."""
    reads: tuple[Name, ...] = ()
    """The blackboard's keys that it sees, besides those that it owns."""
    timeout: Duration = 300
    """One attempt's running time."""
    queue_timeout: Duration | None = None
    """How long a task may wait for each attempt to start."""
    retries: Retries = 2
    """Further attempts after a retryable failure."""
    backoff: Duration = 1
    """The wait before the first retry. It doubles each time, with jitter."""
    min_confidence: Share | None = None
    """A less confident result is a retryable failure."""
    delegates: tuple[Name, ...] = ()
    """The roles that it may hand work to."""
    max_depth: Annotated[int, Field(ge=1, le=10)] = 3
    """How far below a task of this role delegation may go."""
    max_delegations: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The most delegations in one task. Default: 10,000, of which models may ask for 20."""
    guards: Guards = Guards()
    """Checks on what goes in and out."""

    @property
    def guard_roles(self) -> set[str]:
        return {guard.role for guard in self.guards.all if guard.role}


class Role(RolePolicy):
    """A role is one job with a typed input and output. It has one queue and any number of workers."""

    handler: str | None = None
    """`module:name` of a function or class, beside mesh.yaml."""
    agent: str | None = None
    """Instead of a handler: `module:name` of an agent of Pydantic AI, the OpenAI Agents SDK or LangChain."""
    a2a: str | None = None
    """Instead of a handler: the URL of a remote A2A agent, or of its agent card."""
    api_key_env: Variable | None = None
    """The variable that holds a bearer token for `a2a`."""
    effect: Effect = "write"
    """What a task of `a2a` does. A message to a `write` that was cut off is not sent again without a person."""
    model: Name | None = None
    """Instead of a handler: the model that does the job. With `agent`, it takes the place of the agent's own."""
    prompt: str | None = None
    """What the model is told. The task's input is the user message."""
    prompt_file: str | None = None
    """The prompt, from a file beside mesh.yaml."""
    prompt_suffix: str | None = None
    """A template after the prompt, which leaves the cached prefix whole. It sees `input`, `metadata` and `tenant`."""
    stream: bool | Literal["drafts"] = False
    """Send the text to readers as it comes. `drafts` also sends text that a guard or reviewer has yet to pass."""
    input: str | dict[str, Any] | None = None
    """A model role's input: `module:name` of a type, or a JSON Schema. Default: any JSON."""
    output: str | dict[str, Any] | None = None
    """A model role's output: `module:name` of a type, or a JSON Schema. Default: text."""
    tools: tuple[Name, ...] = ()
    """The only tools that it can call."""
    agent_tools: dict[str, AgentTool] = Field(default_factory=dict)
    """Settings for an agent's own tools, by name. A tool that is not listed is a `write` that needs no approval."""
    max_tool_calls: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The most tool calls in one task. Default: 10,000, of which models may ask for 20."""
    delegation_reason: Literal["optional", "required"] = "optional"
    """`required`: a model must say that the work is multi-step, separately deliverable or needs isolation."""
    reasks: Annotated[int, Field(ge=0, le=10)] = 2
    """How often one attempt sends an invalid answer back to the model with the errors."""
    evidence: Literal["optional", "required"] = "optional"
    """`required`: sources, quotes and numbers are checked against what the task received."""
    cite_by: Literal["number", "quote"] = "number"
    """With `evidence: required`, the model names numbered passages that code copies, or writes each quote itself."""
    memory: RoleMemory | None = None
    """What it knows of earlier runs."""
    concurrency: Annotated[int, Field(ge=1, le=10_000)] = 32
    """The most tasks at once in each worker."""
    isolation: Literal["none", "process"] = "none"
    """`process` runs each attempt in a child process that can be killed."""
    breaker: BreakerPolicy | Literal[False] = BreakerPolicy()
    """The circuit breaker, or `false` for none."""
