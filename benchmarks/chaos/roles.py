"""Handlers that add numbers. Every attempt gives another nonce, and notes in a diary the nonces that it was given."""

import asyncio
import json
import os
import random
import time
from pathlib import Path

from rolemesh import PermanentError, RetryableError


def _begin(job, ctx):
    """Returns how long to work."""
    saw = {given["task"]: given["nonce"] for given in job.get("to", ())}
    entry = {"run": ctx.run_id, "step": ctx.step, "saw": saw, "undo": job.get("undo", False)}
    with Path(__file__).with_name("diary.jsonl").open("a") as diary:
        diary.write(json.dumps(entry) + "\n")
    return job.get("seconds", random.uniform(0, 0.15))


def _finish(job, ctx, role):
    if job.get("refused_by") == role:
        raise PermanentError("refused, as planned")
    if ctx.attempt <= job.get("stumbles", 0):
        raise RetryableError("not yet, as planned")
    total = job.get("n", 0) + sum(given["n"] for given in job.get("to", ()))
    return {"n": total, "task": ctx.task_id, "nonce": os.urandom(8).hex(), "padding": "x" * job.get("padding", 0)}


async def add(job, ctx):
    await asyncio.sleep(_begin(job, ctx))
    return _finish(job, ctx, "front")


def add_blocking(job, ctx):
    time.sleep(_begin(job, ctx))
    return _finish(job, ctx, "back")
