"""This module finds the programs from outside PyPI that .ci/install installs."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("TEST_TOOLS", Path.home() / ".cache" / "rolemesh-test-tools"))


def program(name):
    """Return the program's path. A missing program fails the test, so that nothing is skipped in CI."""
    folders = [*map(str, sorted(TOOLS.glob("*/bin"))), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.fail(f"{name} is missing: run .ci/install")
