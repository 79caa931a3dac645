"""These thresholds say when a task that may be killing its workers is isolated, and when it fails."""

ISOLATE_AFTER_LOSSES = 2
"""After this many lost workers, the task runs in a child process, where a crash harms no other task."""

ALONE_AFTER_LOSSES = 5
"""After this many lost workers, no other task of its role runs at the same time."""

MAX_CRASHES = 3
"""The task fails once this many processes have died while they held only this task."""

MAX_LOSSES = 20
"""The task fails once this many processes have died while they held it, alone or not."""
