"""This module classifies a provider's HTTP errors by their codes, and by their wording only where there is no code."""

import math
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from rolemesh_agents.models.chat import FailureKind

_NO_QUOTA = {
    "insufficient_quota",
    "billing_hard_limit_reached",
    "billing_not_active",
    "billing_error",
    "exceeded_current_quota_error",
}
_TOO_LONG = {"context_length_exceeded", "exceed_context_size_error", "string_above_max_length", "request_too_large"}
# vLLM, DeepSeek, Anthropic, Gemini and older llama.cpp give these the code of any bad request.
_TOO_LONG_WORDING = re.compile(
    r"maximum context length|context length is only|maximum model length|prompt is too long|range of input length"
    r"|exceeds? (the )?(available |model's )?context|input token count.{0,40}exceeds",
    re.IGNORECASE,
)


def error_in(body: Any) -> dict[str, Any]:
    """The error object, wherever this server puts it."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return {}
    error = body.get("error") or body
    return error if isinstance(error, dict) else {"message": error}


def classify(status: int, error: Mapping[str, Any]) -> FailureKind:
    codes = {str(error.get(field)) for field in ("code", "type")}
    if codes & _NO_QUOTA:
        return "unusable"
    if codes & _TOO_LONG or status == 413:
        return "too_long"
    if status == 429:
        return "rate_limited"
    if status in (200, 400, 422, 500) and _TOO_LONG_WORDING.search(str(error.get("message"))):
        return "too_long"
    return "transient" if status < 300 or status in (408, 409, 425) or status >= 500 else "unusable"


def retry_after(headers: Mapping[str, str], error: Mapping[str, Any]) -> float | None:
    details = error.get("details")
    delays = [part.get("retryDelay") for part in details if isinstance(part, dict)] if isinstance(details, list) else []
    waits = [
        _number(headers.get("retry-after-ms", "")) / 1000,
        _number(headers.get("retry-after", "")),
        _until(headers.get("retry-after", "")),
        *(_number(str(delay).removesuffix("s")) for delay in delays),  # Gemini's RetryInfo
    ]
    return next((wait for wait in waits if 0 <= wait < math.inf), None)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _until(text: str) -> float:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return math.nan
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
