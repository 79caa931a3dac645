"""Programs from outside PyPI, as .ci/install lays them out."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("TEST_TOOLS", Path.home() / ".cache" / "rolemesh-test-tools"))


def program(name):
    """Its path. With --external a missing program fails the test, so that nothing is skipped in CI."""
    folders = [*map(str, sorted(TOOLS.glob("*/bin"))), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.fail(f"{name} is missing: run .ci/install")
