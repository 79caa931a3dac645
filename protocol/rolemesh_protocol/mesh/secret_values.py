"""The places in mesh.yaml where a secret may have been written, so that no message repeats it."""

import re

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path

VARIABLE_KEYS = ("api_key_env", "secret_env")
"""Keys that take the name of a variable that holds a secret."""

_PRIVATE_KEYS = {*VARIABLE_KEYS, "url", "base_url", "env", "command"}


def may_hold_secret(path: KeyPath) -> bool:
    if not path or path[0] not in ("models", "mcp_servers", "webhooks"):
        return False
    # An address may stand where its whole entry should.
    return len(path) <= 2 or path[2] in _PRIVATE_KEYS


def without_addresses(text: str) -> str:
    return re.sub(r"(?i)https?://[^\s'\"]*", "(an address)", text)


def looks_like_key(name: str) -> bool:
    """Names are made of words. Keys have a long stretch with digits in it, or of mixed case."""
    if name.startswith("AIza"):
        return True
    stretches = [part for part in name.split("_") if len(part) >= 16]
    return any(len(re.findall(r"\d|[a-z][A-Z]", part)) >= 4 for part in stretches)


def not_a_variable(path: KeyPath) -> Mistake:
    fix = "Put the secret in an environment variable, and write only that variable's name here, with no ${ }"
    return Mistake(path, f"{format_path(path)} looks like a secret, not the name of a variable", fix)
