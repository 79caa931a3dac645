"""The shape of mesh.yaml. Field docstrings become the JSON Schema's descriptions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from rolemesh_protocol.bounds import DEFAULT_BACKLOG, MAX_TASKS
from rolemesh_protocol.mesh.duration import Duration

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=64)]
Count = Annotated[int, Field(ge=1, le=10**12)]
Retries = Annotated[int, Field(ge=0, le=100)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def has(self, key: str) -> bool:
        """Whether the key was written. `value: null` is a value; no `value` is not."""
        return key in self.model_fields_set


class Limit(Section):
    """A cap that holds across all workers."""

    requests_per_minute: Annotated[float, Field(gt=0, le=10**12)] | None = None
    """The sustained rate of attempts."""
    tokens_per_minute: Count | None = None
    """The sustained rate of tokens."""
    burst: Annotated[Duration, Field(le=60)] = 1
    """How much of the rates may be used at once after a pause, as a length of time."""
    requests_per_day: Count | None = None
    """Attempts in one UTC day."""
    tokens_per_day: Count | None = None
    """Tokens in one UTC day."""
    usd_per_day: Annotated[float, Field(gt=0)] | None = None
    """Reported cost in one UTC day."""
    concurrency: Count | None = None
    """Attempts at once. A lock is a limit of one."""


class LimitUse(Section):
    """A role's use of a limit. Its expressions see the task's `input`."""

    name: Name
    """An entry of `limits`."""
    key: str | None = None
    """An expression. Each distinct value gets the whole limit to itself."""
    tokens: Annotated[int, Field(ge=0)] | str = 0
    """Tokens to reserve for an attempt: a number or an expression. Settled on the reported usage."""


class Breaker(Section):
    """When to hold a role's tasks instead of using up their retries."""

    failures: Count = 10
    """Open after this many different tasks fail retryably in a row."""
    min_success_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """Also open when the share of successes among the last `window` tasks is below this."""
    window: Annotated[int, Field(ge=2, le=10_000)] = 100
    """The number of tasks that `min_success_rate` looks at."""
    max_hold: Duration = 120
    """Stop holding after this long, so that tasks which always fail do end."""


class RolePolicy(Section):
    """What the orchestrator knows of a role. It is pinned to each run."""

    timeout: Duration = 300
    """One attempt's running time."""
    queue_timeout: Duration | None = None
    """How long a task may wait for each attempt to start."""
    retries: Retries = 2
    """Further attempts after a retryable failure."""
    backoff: Duration = 1
    """The wait before the first retry. It doubles each time, with jitter."""
    limits: tuple[Name | LimitUse, ...] = ()
    """The limits that each attempt takes, all or none."""

    @property
    def limit_uses(self) -> list[LimitUse]:
        return [LimitUse(name=use) if isinstance(use, str) else use for use in self.limits]


class Role(RolePolicy):
    """One job with a typed input and output, one queue and any number of workers."""

    handler: str
    """`module:name` of a function or class, beside mesh.yaml."""
    description: str = ""
    """What the role does, for people."""
    concurrency: Annotated[int, Field(ge=1, le=10_000)] = 32
    """Tasks at once in each worker."""
    isolation: Literal["none", "process"] = "none"
    """`process` runs each attempt in a child process that can be killed."""
    breaker: Breaker | Literal[False] = Breaker()
    """The circuit breaker, or `false` for none."""


class UseValue(Section):
    use: Any
    """The step's output when it fails. It may hold expressions, which also see `error`."""


class UseRole(Section):
    role: Name
    """The role that gets the same input when the step fails."""


class Undo(Section):
    """What reverses a step when its run fails or is cancelled."""

    role: Name
    """The role that reverses the step."""
    input: Any = "{{ output }}"
    """Its input. Expressions also see `output`, the output that is being undone."""


class Step(Section):
    """One entry of a workflow: exactly one of `role`, `value` and `workflow`."""

    role: Name | None = None
    """Send one task to this role."""
    value: Any = None
    """Compute a value from expressions, with no worker."""
    workflow: Name | None = None
    """Start a child run of this workflow."""
    input: Any = None
    """Default: `item` under `for_each`, otherwise the run's input."""
    needs: tuple[Name, ...] = ()
    """Steps to wait for, besides those that expressions mention."""
    when: str | bool = True
    """An expression. The step is skipped when it is false."""
    run_if: Literal["all_succeeded", "any_succeeded", "always"] = "all_succeeded"
    """Whether to run when some dependencies were skipped."""
    for_each: str | list[Any] | None = None
    """A list, or an expression that gives one. The step runs once for each item."""
    max_parallel: Annotated[int, Field(ge=1, le=MAX_TASKS)] = 1000
    """Items under way at once."""
    batch_size: Count | None = None
    """Make each `item` a list of up to this many items."""
    max_failures: Annotated[int, Field(ge=0)] | None = None
    """Fail the step once more items than this have gone to `on_error`."""
    timeout: Duration | None = None
    """Overrides the role's."""
    queue_timeout: Duration | None = None
    """Overrides the role's."""
    retries: Retries | None = None
    """Overrides the role's."""
    cache: Duration | None = None
    """Reuse a result of the same role and input that is no older than this."""
    undo: Undo | None = None
    """What reverses this step when the run fails or is cancelled."""
    on_error: Literal["fail", "continue", "cached"] | UseValue | UseRole = "fail"
    """What happens when the step, or one of its items, fails."""


class Workflow(Section):
    """A graph of steps."""

    description: str = ""
    """What the workflow does, for people."""
    input: dict[str, Any] | None = None
    """A JSON Schema that each run's input must match."""
    deadline: Duration | None = None
    """The time from submission within which a run must end."""
    steps: Annotated[dict[Name, Step], Field(min_length=1)]
    """The steps, by name."""
    output: Any = None
    """The run's output. Default: `{step: output}` of the steps that nothing depends on."""


class Mesh(Section):
    """A Rolemesh mesh: roles, limits and workflows."""

    name: Name
    """The prefix of every key and queue."""
    limits: dict[Name, Limit] = Field(default_factory=dict)
    """Cluster-wide caps, by name."""
    roles: dict[Name, Role] = Field(default_factory=dict)
    """The roles, by name."""
    workflows: dict[Name, Workflow] = Field(default_factory=dict)
    """The workflows, by name."""
    retention: Duration = 7 * 86400
    """How long a finished run is kept."""
    max_backlog: Count = DEFAULT_BACKLOG
    """`submit` refuses new runs while this many are unfinished."""
