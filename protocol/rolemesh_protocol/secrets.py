"""Keep a process's secrets out of the text that it stores and logs."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/@:\s]*:([^/\s]+)@")
_SHORTEST = 8
"""A shorter value is more likely a setting than a secret, and would blot out ordinary words."""


class Scrubber:
    """Knows the values of variables with secret-like names, of those in `also`, and passwords inside URLs."""

    def __init__(self, environ: Mapping[str, str], also: Iterable[str] = ()) -> None:
        named = set(also)
        found = {value.strip() for name, value in environ.items() if name in named or _SECRET_NAME.search(name)}
        for value in environ.values():
            for password in _URL_PASSWORD.findall(value):
                found |= {password, unquote(password)}
        self._secrets = sorted((secret for secret in found if len(secret) >= _SHORTEST), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text
