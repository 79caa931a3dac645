"""benchmarks/interfaces at a tiny size. It checks each answer itself, and its times are not judged here."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.slow
def test_every_interface_gets_a_row_in_both_tables():
    sizes = ["--kilobytes", "10", "--steps", "20", "--turns", "3", "--seconds", "0"]
    command = [sys.executable, "-m", "benchmarks.interfaces", *sizes]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names = [
        "Python client",
        "Client over HTTP",
        "Command line",
        "HTTP API",
        "Console",
        "Chat Completions",
        "MCP",
        "A2A",
    ]
    assert [done.stdout.count(f"| {name} |") for name in names] == [2] * len(names)
