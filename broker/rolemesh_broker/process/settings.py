"""The ROLEMESH_* environment variables."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, urlsplit

from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from rolemesh_protocol.errors import Misconfigured
from rolemesh_protocol.mesh.duration import Duration


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ROLEMESH_", env_ignore_empty=True, frozen=True)

    redis_url: SecretStr | None = None
    redis_password: SecretStr | None = None
    broker_url: SecretStr | None = None
    lease: Annotated[Duration, Field(ge=1)] = 8
    """How long a silent worker keeps its tasks. The other recovery times follow from it."""
    drain: Duration = 25
    """How long a worker lets its tasks finish after SIGTERM."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        try:
            return cls(**overrides)
        except ValidationError as error:
            first = error.errors()[0]
            raise Misconfigured(f"ROLEMESH_{str(first['loc'][0]).upper()}: {first['msg']}") from None

    @property
    def store_url(self) -> str:
        """The store's URL, password included. Show it only through `redact`."""
        if self.redis_url is None:
            raise Misconfigured(
                "ROLEMESH_REDIS_URL is not set. Set it to the mesh's Redis, such as redis://host:6379/0, "
                "or use `rolemesh up` to run everything on this machine"
            )
        url = _checked("ROLEMESH_REDIS_URL", self.redis_url.get_secret_value())
        parts = urlsplit(url)
        if self.redis_password is None or parts.password:
            return url
        password = quote(self.redis_password.get_secret_value(), safe="")
        host = parts.netloc.rpartition("@")[2]
        return parts._replace(netloc=f"{parts.username or ''}:{password}@{host}").geturl()

    @property
    def queue_url(self) -> str:
        if self.broker_url is None:
            return self.store_url
        return _checked("ROLEMESH_BROKER_URL", self.broker_url.get_secret_value())

    @property
    def beat(self) -> float:
        """Seconds between renewals of a lease."""
        return min(1.0, self.lease / 8)

    @property
    def patience(self) -> float:
        """Seconds before a silent leader is replaced, or an unclaimed envelope is sent again."""
        return self.lease * 5 / 8


def _checked(variable: str, url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise Misconfigured(
            f"{variable} must look like redis://host:6379/0, or rediss://... for TLS. "
            "Percent-encode a password in it, or use ROLEMESH_REDIS_PASSWORD"
        )
    return url.strip()


def redact(url: str) -> str:
    """The URL without its credentials and options."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
