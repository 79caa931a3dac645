"""The fixed bounds on a run's size, and on what the store keeps. docs/guarantees.md lists them for users."""

KIB = 1024
MIB = 1024 * KIB

MAX_PAYLOAD_BYTES = 16 * MIB
"""One input or output, as JSON."""

INLINE_BYTES = 64 * KIB
"""A larger payload is stored once and passed by reference."""

MAX_METADATA_BYTES = 16 * KIB
"""A run's metadata, and likewise its pinned constraints, which travel in each of its envelopes."""

MAX_RUN_BYTES = 512 * MIB
"""All distinct inputs and outputs of one run together."""

SLICE_SECONDS = 0.02
SLICE_BYTES = 4 * MIB
"""What the leader spends on one run with its child runs, and writes for it, before other runs get a turn."""

MAX_NESTING = 100
"""Lists and objects inside one another."""

MAX_TASKS = 100_000
"""Tasks and child runs of one run; also the items of one for_each."""

MAX_CHILD_RUNS = 100_000
"""Child runs at all depths under one submitted run."""

MAX_DEPTH = 10
"""Child runs inside one another."""

DEFAULT_BACKLOG = 100_000
"""Unfinished runs, unless mesh.yaml sets `max_backlog`."""

DEFAULT_TASK_TOKENS = 1_000_000
"""For each task with its delegates, in a run with no budget."""

MAX_JOURNAL_ENTRIES = 2_000
MAX_JOURNAL_BYTES = 128 * MIB
"""One task's recorded calls, over all of its attempts."""

MAX_EVENTS = 100
"""That one task emits."""

MAX_TRIGGERED_RUNS = 10_000
"""That the events of one submitted run set off, directly or not."""

MAX_ERROR_CHARS = 2_000
MAX_TRACEBACK_CHARS = 16_000

MAX_INVALID_MESSAGES = 10_000
"""Dead letters that hold a stray message rather than a task. The oldest make way."""

MAX_WEBHOOK_EVENTS = 10_000
"""Waiting for one webhook. The oldest make way."""
