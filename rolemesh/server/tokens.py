"""This module checks the API's access tokens, and uses them as keys to sign cookies and sign-in links."""

import hmac
import os
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal, Self
from urllib.parse import quote, unquote

from rolemesh_protocol.errors import Misconfigured

Purpose = Literal["cookie", "link"]
LIFETIMES: dict[Purpose, int] = {"cookie": 12 * 3600, "link": 15 * 60}

_MIN_CHARS = 24
_MIN_DISTINCT = 8
_ADVICE = 'Make one with: python -c "import secrets; print(secrets.token_hex())"'


@dataclass(frozen=True)
class Caller:
    """The sender of a request."""

    name: str
    """The name that they typed at sign-in, if any. It is not verified; only the token is."""
    can_write: bool
    by_cookie: bool = False

    @property
    def by(self) -> str:
        """The caller's name as a decision records it, such as `Ann (console)`."""
        way = "console" if self.by_cookie else "API"
        return f"{self.name} ({way})" if self.name else way


def _sign(token: str, text: str) -> str:
    return hmac.new(token.encode(), text.encode(errors="replace"), "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


@dataclass(frozen=True)
class Tokens:
    """The token that may write, and the optional token that may only read."""

    write: str = field(repr=False)
    read: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.write:
            raise Misconfigured(f"ROLEMESH_API_TOKEN is not set, and the API always needs a token. {_ADVICE}")
        for variable, token in (("ROLEMESH_API_TOKEN", self.write), ("ROLEMESH_API_READ_TOKEN", self.read)):
            if token and not (re.fullmatch(f"[!-~]{{{_MIN_CHARS},}}", token) and len(set(token)) >= _MIN_DISTINCT):
                raise Misconfigured(
                    f"{variable} must be at least {_MIN_CHARS} random ASCII characters, with no space. {_ADVICE}"
                )
        if self.write == self.read:
            raise Misconfigured("ROLEMESH_API_READ_TOKEN must differ from ROLEMESH_API_TOKEN")

    @classmethod
    def from_environment(cls, otherwise: str = "") -> Self:
        write, read = (os.environ.get(name, "").strip() for name in ("ROLEMESH_API_TOKEN", "ROLEMESH_API_READ_TOKEN"))
        return cls(write or otherwise, read or None)

    def _each(self) -> list[tuple[str, bool]]:
        return [(token, can_write) for token, can_write in ((self.write, True), (self.read, False)) if token]

    def cookie_name(self, mesh: str) -> str:
        """The name depends on the token, because a host's ports share cookies and two meshes may have one name."""
        return f"rolemesh_{mesh}_{_sign(self.write, 'cookie name')[:6]}"

    def holder(self, given: str, name: str = "") -> Caller | None:
        """Return the caller who gave this token, or None if it is wrong."""
        return next((Caller(name, can_write) for token, can_write in self._each() if _same(given, token)), None)

    def issue(self, purpose: Purpose, caller: Caller) -> str:
        """Return a signed value for a cookie or a link. It expires after its purpose's lifetime."""
        token = next(token for token, can_write in self._each() if can_write == caller.can_write)
        text = f"{int(time.time()) + LIFETIMES[purpose]}.{secrets.token_hex(4)}.{quote(caller.name, safe='')}"
        return f"{text}.{_sign(token, f'{purpose} {text}')}"

    def redeem(self, purpose: Purpose, issued: str, *, since: int = 0) -> Caller | None:
        """Return the caller that a signed value stands for, or None if it is forged, expired or older than `since`."""
        text, _, signature = issued.rpartition(".")
        for token, can_write in self._each():
            if _same(signature, _sign(token, f"{purpose} {text}")):
                until, _, name = text.split(".", 2)
                if time.time() < int(until) and int(until) - LIFETIMES[purpose] >= since:
                    return Caller(unquote(name), can_write, by_cookie=True)
        return None

    def link(self, url: str, name: str = "") -> str:
        """Return a sign-in link. It works only once, so a copy in a log or a browser's history is of no use."""
        return f"{url}/sign-in?once={quote(self.issue('link', Caller(name, can_write=True)))}"
