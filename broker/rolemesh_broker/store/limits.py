"""This module encodes what a task or call needs from a limit, with that limit's caps, for lua/lib/limits.lua."""

from typing import Any

from rolemesh_protocol.dispatch.tickets import LimitNeed
from rolemesh_protocol.mesh.model import Limit

EncodedNeed = dict[str, Any]

_MINUTE = 61
"""A rate per minute is spread over 61 seconds, so that no minute exceeds it even with the default burst."""


def encode_need(need: LimitNeed, limit: Limit, *, insist: bool = False) -> EncodedNeed:
    """With `insist`, the need keeps its place in line while another need of the same request is refused."""
    requests, tokens = limit.requests_per_minute, limit.tokens_per_minute
    fields = {
        "bucket": need.bucket,
        "tokens": need.tokens,
        "request_rate": requests and requests / _MINUTE / 1000,
        "request_burst": requests and max(1, requests / _MINUTE * limit.burst),
        "token_rate": tokens and tokens / _MINUTE / 1000,
        "token_burst": tokens and tokens / _MINUTE * limit.burst,
        "minute_tokens": tokens,
        "day_requests": limit.requests_per_day,
        "day_tokens": limit.tokens_per_day,
        "day_usd": limit.usd_per_day,
        "concurrency": limit.concurrency,
        "insist": insist or None,
    }
    return {name: value for name, value in fields.items() if value is not None}
