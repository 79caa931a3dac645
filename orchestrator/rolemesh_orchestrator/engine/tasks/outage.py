"""These rules say which errors are a provider's outage, and which tasks need not wait for the outage to end."""

from typing import Any

from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol.errors import Code
from rolemesh_protocol.messages.result import AttemptError
from rolemesh_protocol.runs.states import OnErrorState


def is_outage(error: AttemptError) -> bool:
    """Whether a model and all its fallbacks failed in a way that may pass: a 5xx, no connection, a timeout or 429s."""
    return error.retryable and error.code == Code.PROVIDER_ERROR


def has_fallback(node: Node[Any]) -> bool:
    """Whether an `on_error` above the node has another way to get the output. `continue` has none."""
    while parent := node.parent:
        if isinstance(parent.state, OnErrorState) and parent.handles(node):
            return True
        node = parent
    return node.run.head.has_fallback
