"""This module finds the proxy for a model's address."""

from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

from yarl import URL


def proxy_for(address: URL) -> URL | None:
    """Return the proxy that the environment names. aiohttp's own search would also send passwords from .netrc."""
    proxies = getproxies()
    written = proxies.get(address.scheme) or proxies.get("all")
    if not written or proxy_bypass(address.raw_authority):
        return None
    if any(_is_named_by(entry, address) for entry in proxies.get("no", "").split(",")):
        return None
    proxy = URL(written if "://" in written else f"http://{written}")
    if proxy.scheme not in ("http", "https"):
        raise ValueError(f"a {proxy.scheme} proxy is not supported. Name an HTTP proxy in {address.scheme}_proxy")
    if proxy.user and proxy.password:  # aiohttp encodes these as Latin-1, and other clients send UTF-8.
        user, password = (text.encode().decode("latin-1") for text in (proxy.user, proxy.password))
        return proxy.with_user(user).with_password(password)
    return proxy


def _is_named_by(entry: str, address: URL) -> bool:
    """Match the entries of `no_proxy` that urllib ignores: 10.0.0.0/8, *.example.com and http://example.com."""
    scheme, _, pattern = entry.strip().lower().rpartition("://")
    if scheme not in ("", "all", address.scheme):
        return False
    with suppress(ValueError):
        return ip_address(address.host or "") in ip_network(pattern, strict=False)
    return any(fnmatchcase(name, pattern.rstrip("/")) for name in (address.raw_host or "", address.raw_authority))
