"""These constants bound the size of a run and of what the store keeps. docs/guarantees.md lists them for users."""

KIB = 1024
MIB = 1024 * KIB

MAX_PAYLOAD_BYTES = 16 * MIB
"""The largest input or output, measured as JSON."""

MAX_RUNS_PER_BATCH = 500
MAX_RUNS_PER_WAIT = 5_000
"""The most runs that one request submits, and that one waits for. The client splits larger numbers."""

INLINE_BYTES = 64 * KIB
"""A larger payload is stored once and passed by reference."""

MAX_METADATA_BYTES = 16 * KIB
"""The largest metadata of a run, and its largest pinned constraints. Every envelope of the run carries both."""

MAX_RUN_BYTES = 512 * MIB
"""The total size of all distinct inputs and outputs of one run."""

MAX_FILE_BYTES = 1024 * MIB
FILE_CHUNK_BYTES = MIB
"""The largest file, and the chunks in which a file is sent and stored."""

MAX_ATTACHED_BYTES = 20 * MIB
"""The total size of the files that are attached to one message to a model."""

MAX_MCP_FILE_BYTES = 4 * MIB
"""The total size of the files whose bytes one MCP result includes."""

MAX_A2A_REPLY_BYTES = 32 * MIB
"""The largest reply of a remote agent, with its files."""

UNUSED_FILE_SECONDS = 86400
"""A file is removed once nothing has referred to it for this long."""

SLICE_SECONDS = 0.02
SLICE_BYTES = 4 * MIB
"""The leader turns to other runs once it has spent this time, or written these bytes, on a run and its children."""

MAX_NESTING = 100
"""How deeply lists and objects may be nested in a value."""

MAX_TASKS = 100_000
"""The most tasks, child runs, waits and rounds in one run, and the most items in one `for_each`."""

MAX_CHILD_RUNS = 100_000
"""The most child runs under one submitted run, at all depths together."""

MAX_DEPTH = 10
"""How deeply child runs may be nested."""

DEFAULT_BACKLOG = 100_000
"""The most unfinished runs, unless mesh.yaml sets `max_backlog`."""

DEFAULT_TASK_TOKENS = 1_000_000
"""The token budget of each task together with its delegates, if the run has no budget."""

MAX_JOURNAL_ENTRIES = 25_000
MAX_JOURNAL_BYTES = 128 * MIB
"""The number and total size of the calls in one task's journal, over all of its attempts."""

MAX_PARALLEL_DELEGATIONS = 500
"""The most delegates and child runs that one task starts at a time. Its others start when those have ended."""

MAX_WARM_HANDLERS = 1_000
MAX_WARM_BYTES = 256 * MIB
"""The most warm handlers in one worker, and how far its memory may grow for those beyond its `concurrency`."""

MAX_STREAMED_CHARS = 1_000_000
"""The most text that one attempt streams. Beyond it, readers get the task's output when the task has succeeded."""

MAX_TEXT_UPDATES = 10_000
TEXT_LOG_SECONDS = 120
"""The store keeps about this many updates of one submitted run's streamed text, for this long after the last one."""

MAX_EVENTS = 100
"""The most events that one task may emit."""

MAX_SIGNAL_BYTES = MIB
MAX_UNREAD_SIGNALS = 100
"""The largest value of a signal, and the most signals that one run keeps for waits that have yet to begin."""

MAX_ROUNDS = 10_000
"""The largest `max` of a `repeat`."""

MAX_TRIGGERED_RUNS = 10_000
"""The most runs that the events of one submitted run may trigger, directly or through other runs."""

MAX_ERROR_CHARS = 2_000
MAX_TRACEBACK_CHARS = 16_000

MAX_INVALID_MESSAGES = 10_000
"""The most dead letters that hold an invalid message rather than a task. Beyond it, the oldest are dropped."""

MAX_USAGE_TOTALS = 100_000
"""The most totals of usage that wait in Redis for the database, apart from one more for each day."""

MAX_USAGE_ROWS = 200_000
"""The most rows that the database returns for one question about usage."""

MAX_WEBHOOK_EVENTS = 10_000
"""The most events that may wait for one webhook. Beyond it, the oldest are dropped."""

MAX_USER_QUESTION_CHARS = 4000
USER_QUESTION_SECONDS = 86400
"""How long a question for the run's user stays open, unless the handler gives another time."""

MAX_API_KEYS = 100_000
"""The most API keys of one mesh."""

MAX_AUDIT_ENTRIES_IN_REDIS = 100_000
"""The most audit entries that Redis keeps while no database takes them. Beyond it, the oldest are dropped."""
