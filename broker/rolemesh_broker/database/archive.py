"""This module reads and writes the archive's files, in a folder or in S3. Files have random names and never change."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rolemesh_broker.database.operation import DatabaseUnavailable
from rolemesh_protocol.errors import Misconfigured
from rolemesh_protocol.secrets import Scrubber

_S3 = "s3://"
_S3_TIMEOUTS = {"connect_timeout": 5, "read_timeout": 20, "retries": {"total_max_attempts": 2}}


class ArchiveError(DatabaseUnavailable):
    """The folder or bucket of `archive.url` cannot be used."""


def folder_for(url: str, mesh: str) -> str:
    """Return the folder for a mesh's bodies and files. The error does not quote the URL, which may contain a secret."""
    path = url.removeprefix("file://")
    if not (path.startswith("/") or re.fullmatch(r"s3://[\w.-]+(/[^@?*\[]*)?", url)):
        raise Misconfigured(
            "archive.url must be a folder's absolute path or s3://BUCKET/PREFIX, with no credentials or query. "
            "Give those in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
        )
    if url.startswith(_S3):
        _s3()  # Fail early if s3fs is not installed.
    return f"{path.rstrip('/')}/{mesh}"


def new_address(folder: str, suffix: str = ".zst") -> str:
    return f"{folder}/{os.urandom(16).hex()}{suffix}"


def write(address: str, data: bytes) -> None:
    """Write a file durably: once this returns, the file survives a crash."""
    with _translate_errors("write to", address):
        if address.startswith(_S3):
            _s3().pipe_file(address, data)
            if _s3().cat_file(address) != data:
                raise OSError("the file reads back differently")
            return
        path = Path(address)
        temporary = Path(f"{address}.part")
        created = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        for entry in (path, *created):
            descriptor = os.open(entry.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def read(address: str) -> bytes:
    with _translate_errors("read from", address):
        data: bytes = _s3().cat_file(address) if address.startswith(_S3) else Path(address).read_bytes()
        return data


def size(address: str) -> int:
    with _translate_errors("read from", address):
        return int(_s3().size(address) if address.startswith(_S3) else Path(address).stat().st_size)


def delete(address: str) -> None:
    """Delete a file, if it exists."""
    with _translate_errors("delete from", address):
        if address.startswith(_S3):
            with suppress(FileNotFoundError):
                _s3().rm_file(address)
        else:
            Path(f"{address}.part").unlink(missing_ok=True)
            Path(address).unlink(missing_ok=True)


def _s3() -> Any:
    try:
        from s3fs import S3FileSystem
    except ImportError:
        raise Misconfigured("the archive is in S3, which needs `pip install 'rolemesh[s3]'`") from None
    system = S3FileSystem(use_listings_cache=False, config_kwargs=_S3_TIMEOUTS)  # fsspec reuses the instance.
    system.retries = 1
    return system


@contextmanager
def _translate_errors(verb: str, address: str) -> Iterator[None]:
    try:
        yield
    except Misconfigured:
        raise
    except Exception as error:  # noqa: BLE001 - botocore's and aiohttp's errors share no base
        cause = Scrubber(os.environ)(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}")
        raise ArchiveError(f"cannot {verb} the archive at {address.rpartition('/')[0]}: {cause}") from None
