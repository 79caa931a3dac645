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


def _secrets_in(environ: Mapping[str, str]) -> set[str]:
    found = {value.strip() for name, value in environ.items() if _SECRET_NAME.search(name)}
    for value in environ.values():
        for password in _URL_PASSWORD.findall(value):
            found |= {password, unquote(password)}
    return found


def _longest_first(secrets: set[str], shortest: int) -> list[str]:
    return sorted((secret for secret in secrets if len(secret) >= shortest), key=len, reverse=True)


class Scrubber:
    """Knows the values of variables with secret-like names, of those in `also`, and passwords inside URLs.

    `handed` are the variables that mesh.yaml gives to other programs. Their secrets count as named keys.
    """

    def __init__(
        self, environ: Mapping[str, str], also: Iterable[str] = (), handed: Iterable[Mapping[str, str]] = ()
    ) -> None:
        keys = {environ.get(name, "").strip() for name in (*also, *_PROVIDER_KEYS)}.union(*map(_secrets_in, handed))
        self._secrets = _longest_first(keys | _secrets_in(environ), _SHORTEST)
        self._keys = _longest_first(keys, _SHORTEST_KEY)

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
