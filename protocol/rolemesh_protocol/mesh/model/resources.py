"""These sections of mesh.yaml define outside services: models, tools, MCP servers and webhooks."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rolemesh_protocol.duration import Duration
from rolemesh_protocol.mesh.model.base import Count, Effect, Name, Section, Variable
from rolemesh_protocol.mesh.model.limits import LimitedSection, TokenCounting

Thinking = Literal["off", "low", "medium", "high"]

_OTHER_KEY_VARIABLES = {
    "azure": ("AZURE_OPENAI_API_KEY",),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    "cohere": ("CO_API_KEY",),
    "huggingface": ("HF_TOKEN",),
}
"""Most providers' keys are in a variable like GROQ_API_KEY."""

_REASONS_BY_DEFAULT = re.compile(
    r"(^|[/.])(o[134](-|$)|gpt-(oss|[5-9])|claude-[a-z]+-([5-9]\b|preview)|grok-(3-mini|[4-9]))"
    r"|gemini-(?!1|2\.0)"
    r"|deepseek[-.](r1|flash|v[4-9])|qwen-?3|qwq|magistral|glm-(4\.[5-9]|[5-9])|kimi-k(2\.[5-9]|[3-9])|minimax-m"
    r"|thinking|reason",
    re.IGNORECASE,
)
_NEEDS_NO_ROOM = re.compile(
    r"gpt-5\.[1-4](?!\d|.*(pro|codex))|gpt-5-chat|flash-lite|non-reasoning|instruct|coder|embed",
    re.IGNORECASE,
)
"""These members of the families above reason only when asked to, or never."""


def _off_for_false(value: Any) -> Any:
    """Many YAML tools write `off` as `false`."""
    return "off" if value is False else value


class Price(Section):
    """A price is given in US dollars for a million tokens."""

    input: Annotated[float, Field(ge=0)]
    """For a million input tokens."""
    output: Annotated[float, Field(ge=0)]
    """For a million output tokens."""


class ModelSettings(Section):
    """These settings shape a model's reply. A model gives their defaults, and one call may replace them."""

    max_output_tokens: Count | None = None
    """The longest reply. This much is reserved from limits and budgets for each call."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """Default: the provider's."""
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Default: the provider's."""
    seed: int | None = None
    """Asks the provider for repeatable sampling."""
    thinking: Annotated[Thinking | None, BeforeValidator(_off_for_false)] = None
    """How much a reasoning model thinks before it answers. Default: the provider's."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields for the request's body, which are sent as written."""
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    """Further HTTP headers. Their values are treated as secrets."""


class Model(LimitedSection, ModelSettings):
    """This describes a language model or an embedding model, and how to reach it."""

    provider: Annotated[str, Field(min_length=1)] = "openai-compatible"
    """`openai-compatible` is any server that speaks Chat Completions. `onnx` gives embeddings in the worker.

    Any other is a provider of Pydantic AI: openai, anthropic, google, azure, bedrock, vertex, mistral, groq and more.
    """
    model: Annotated[str, Field(min_length=1)]
    """The provider's name for it. For `onnx`: a folder beside mesh.yaml, or a Hugging Face repository."""
    base_url: str | None = None
    """Required for `openai-compatible`."""
    api_key_env: Variable | None = None
    """The variable that holds the key. Default: the provider's usual one, but only without `base_url`."""
    max_output_tokens: Count = 4096
    """The longest reply, which each call reserves from limits and budgets. The default is higher with reasoning."""
    context_window: Count | None = None
    """In tokens. Default: the known one for a hosted model."""
    price: Price | None = None
    """Default: the known one for a hosted model."""
    timeout: Duration = 120
    """The time allowed for one call, from its start to its last byte."""
    schema_mode: bool | None = None
    """Whether the server can hold a reply to a JSON Schema. Default: try it, and stop if it refuses."""
    fallback: tuple[Name, ...] = ()
    """Other models to try, in order, when this one cannot answer."""
    token_counting: TokenCounting | None = None
    """Whose rule says what a call takes from the tokens of a minute. Default: the provider's, or else `usage`."""
    learn_quota: bool = True
    """Whether to keep under the quota that the provider's rate-limit headers report."""

    @property
    def key_variables(self) -> tuple[str, ...]:
        """The variables that may hold this model's key, so that their values can be scrubbed."""
        if self.api_key_env:
            return (self.api_key_env,)
        company = re.split("[-/]", self.provider)[0]
        return _OTHER_KEY_VARIABLES.get(company, (f"{company.upper()}_API_KEY",))

    def output_limit(self, thinking: Thinking | None = None) -> int:
        """The `max_output_tokens` of a call with this `thinking`. Reasoning counts as output, so it needs room."""
        thinking = thinking or self.thinking
        by_default = _REASONS_BY_DEFAULT.search(self.model) and not _NEEDS_NO_ROOM.search(self.model)
        if self.has("max_output_tokens") or thinking == "off" or not (thinking or by_default):
            return self.max_output_tokens
        room = 32_000 if thinking == "high" else 16_384
        if self.context_window:
            room = min(room, self.context_window // 4)
        return max(room, self.max_output_tokens)


class ApprovalRule(Section):
    """This rule says when a person must approve a call of a tool."""

    when: str | bool = True
    """An expression that sees `args`."""
    expires: Duration | None = None
    """An undecided request counts as rejected after this long."""


ASK_USER = "ask_user"
TODO = "todo"
BUILTIN_TOOLS = (ASK_USER, TODO)


class Tool(LimitedSection):
    """A tool is a function that roles may call. It has exactly one of `handler` and `mcp`."""

    handler: str | None = None
    """`module:name` of a function. Its type hints are its schema, and its docstring is its description."""
    mcp: Name | None = None
    """An entry of `mcp_servers`."""
    name: str | None = None
    """The tool's name on its MCP server. Default: its name here."""
    description: str | None = None
    """What the model is told. Default: the function's or the server's."""
    effect: Effect = "write"
    """What a call does. A `write` that was interrupted is not tried again without a person."""
    approval: Literal["required", "none"] | ApprovalRule | None = None
    """Default: `none` for a read, otherwise `required`."""
    timeout: Duration = 60
    """The time allowed for one call."""

    @property
    def approval_rule(self) -> ApprovalRule:
        if isinstance(self.approval, ApprovalRule):
            return self.approval
        if self.approval is None:
            return ApprovalRule(when=self.effect != "read")
        return ApprovalRule(when=self.approval == "required")


class McpServer(Section):
    """This describes a Model Context Protocol server. It has exactly one of `command` and `url`."""

    command: tuple[str, ...] = ()
    """A program and its arguments, started beside mesh.yaml and spoken to over stdio."""
    env: dict[Variable, str] = Field(default_factory=dict)
    """The command's environment variables. It inherits only a few of the worker's, such as PATH."""
    url: str | None = None
    """A Streamable HTTP endpoint."""
    api_key_env: Variable | None = None
    """The variable that holds a bearer token for `url`."""


class Webhook(Section):
    """A webhook is an address that the orchestrator notifies of approvals, dead letters, ended runs and caps."""

    url: str
    """The address. Write a secret one as `${NAME}`."""
    format: Literal["json", "slack", "wecom"] = "json"
    """The shape of the body."""
    secret_env: Variable | None = None
    """The variable that holds the signing secret. Required for `json`."""
    events: tuple[Literal["approval", "dead_letter", "run_ended", "tenant_cap"], ...] = (
        "approval",
        "dead_letter",
        "tenant_cap",
    )
    """What to announce."""
