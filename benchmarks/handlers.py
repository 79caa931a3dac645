"""The roles of the benchmarks. This file is copied beside each one's mesh.yaml."""

import asyncio
import os
import time
from pathlib import Path


async def echo(value):
    return value


async def first(values):
    return values[0]


async def nap(seconds):
    """Returns when it began."""
    began = time.time()
    await asyncio.sleep(seconds)
    return began


async def queue_up(job):
    """Note when the attempt began, then wait. Returns that time."""
    began = time.time()
    with Path(job["diary"]).open("a") as diary:  # noqa: ASYNC230 - one short line
        diary.write(f"{began}\n")
    await asyncio.sleep(job["seconds"])
    return began


def sleep(job):
    """Note when and where the attempt began, then block."""
    with Path(job["diary"]).open("a") as diary:
        diary.write(f"{time.time()} {os.getpid()}\n")
    time.sleep(job["seconds"])
    return job["seconds"]


async def call(job):
    """One request to a server on loopback."""
    reader, writer = await asyncio.open_connection("127.0.0.1", job["port"])
    try:
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        return int((await reader.read()).split()[1])
    finally:
        writer.close()


async def pad(job):
    """A distinct value of about this many bytes, with a field to redact."""
    number, size = job
    return {"email": f"user{number}@example.com", "text": "lorem ipsum " * (size // 12)}
