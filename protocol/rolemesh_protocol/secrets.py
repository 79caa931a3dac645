"""Keep a process's secrets out of the text that it stores and logs."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from rolemesh_protocol import jsonvalue

_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/@:\s]*:([^/\s]+)@")
_SHORTEST = 8
"""A shorter value is more likely a setting than a secret, and would blot out ordinary words."""

_SHORTEST_KEY = 12
_PROVIDER_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY", "GEMINI_API_KEY")


class Scrubber:
    """Knows the values of variables with secret-like names, of those in `also`, and passwords inside URLs."""

    def __init__(self, environ: Mapping[str, str], also: Iterable[str] = ()) -> None:
        named = set(also)
        found = {value.strip() for name, value in environ.items() if name in named or _SECRET_NAME.search(name)}
        for value in environ.values():
            for password in _URL_PASSWORD.findall(value):
                found |= {password, unquote(password)}
        self._secrets = sorted((secret for secret in found if len(secret) >= _SHORTEST), key=len, reverse=True)
        keys = (environ.get(name, "").strip() for name in (*named, *_PROVIDER_KEYS))
        self._keys = [key for key in keys if len(key) >= _SHORTEST_KEY]

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def data(self, value: Any) -> Any:
        """A JSON value without the keys that were named. A guess from a variable's name must not alter data."""
        if not self._keys:
            return value
        clean = data = jsonvalue.dumps(value)
        for key in self._keys:
            clean = clean.replace(jsonvalue.dumps(key)[1:-1], b"[secret]")
        return value if clean == data else jsonvalue.loads(clean)
