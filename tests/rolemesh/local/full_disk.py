"""Fill the disk under a running mesh. test_store_faults.py runs this with a small file system of its own at argv[1]."""

import errno
import sys
from pathlib import Path

from rolemesh import Client
from rolemesh.local import attach
from tests.support.cluster import rolemesh, write_project
from tests.support.processes import until

MESH = """
name: full
roles:
  echo: {handler: roles:echo}
workflows:
  echo: {steps: {s: {role: echo}}, output: "{{ steps.s.output }}"}
"""

ROLES = """
import time
from pathlib import Path

def echo(value, ctx):
    while Path(__file__).with_name("hold").exists():
        time.sleep(0.01)
    for _ in range(50):
        ctx.log.info("more than the log's last block has room for")
    return "x" * 3_000_000 if value == "large" else [value, ctx.attempt]
"""


def fill(filler, *, leaving=0):
    with filler.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 16))
        except OSError as error:
            assert error.errno == errno.ENOSPC
        file.truncate(file.tell() - leaving)


def assert_commands_name_the_disk(disk, *commands):
    for words in commands:
        done = rolemesh(*words, cwd=disk, timeout=60)
        assert done.returncode == 2 and f"is full (it is mounted at {disk})" in done.stderr, done.stderr


def main(disk):
    mesh_file, filler, hold = write_project(disk, MESH, roles=ROLES), disk / "filler", disk / "hold"
    fill(filler)
    assert_commands_name_the_disk(disk, ["status"])
    filler.unlink()
    with attach(mesh_file, orchestrator=True, workers={"echo": 1}) as stack, Client("full", stack.url) as client:

        def store_waits():
            stack.check()
            return stack.disk_full

        hold.touch()
        runs = client.submit_many("echo", range(5))
        until(lambda: client.status(["echo"]).roles["echo"].running == 5)
        before = stack.pids()
        fill(filler)
        hold.unlink()
        assert str(disk) in until(store_waits)
        assert_commands_name_the_disk(disk, ["submit", "echo", "--input", "1"], ["status"])
        filler.unlink()
        until(lambda: not store_waits())
        assert [run.result(60) for run in runs] == [[number, 1] for number in range(5)]
        assert [line.text for line in stack.follow() if "disk" in line.text][-1] == "The disk has room again"

        # There is room for small writes now, but not for this run's answer.
        fill(filler, leaving=1 << 20)
        large = client.submit("echo", "large")
        until(store_waits)
        assert_commands_name_the_disk(disk, ["status"])
        filler.unlink()
        until(lambda: not store_waits())
        assert len(large.result(60)) == 3_000_000
        assert rolemesh("submit", "echo", "--input", "1", cwd=disk).returncode == 0
        assert all(stack.pids()[name] == before[name] for name in ("orchestrator", "echo.1"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
