import sys
from dataclasses import dataclass

import pytest

from rolemesh.cli.app import main
from tests.support.cluster import json_lines


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return json_lines(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """The real command in this process, which saves starting Python."""

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rolemesh", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return CommandResult(ended.value.code, *capsys.readouterr())

    return run
