"""A need with its limit's caps, in the form that lua/limits.lua reads."""

from typing import Any

from rolemesh_protocol.dispatch.tickets import LimitNeed
from rolemesh_protocol.mesh.model import Limit

EncodedNeed = dict[str, Any]

_MINUTE = 61
"""A minute's rate is spread over a second more, so that no minute holds more than it even with the default burst."""


def encode_need(need: LimitNeed, limit: Limit, *, insist: bool = False) -> EncodedNeed:
    """`insist` keeps the need's place in line while another need of the same request is refused."""
    requests, tokens = limit.requests_per_minute, limit.tokens_per_minute
    terms = {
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
    return {name: value for name, value in terms.items() if value is not None}
