"""docs/guarantees.md keeps up with the code."""

import re
from pathlib import Path

from rolemesh.rows import file
from rolemesh_protocol import bounds
from rolemesh_protocol.expressions import cost as meter
from rolemesh_protocol.mesh.parsing import yaml_reader as source

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs/guarantees.md").read_text("utf-8")


def test_every_test_that_the_page_names_exists():
    sources = "\n".join(path.read_text("utf-8") for path in TESTS.rglob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGE))
    assert named
    assert not named - set(re.findall(r"def (test_\w+)", sources))


def test_the_page_states_the_value_of_every_bound():
    stated = set(re.findall(r"\d+(?:,\d{3})*(?: [KM]iB)?", PAGE.partition("## Bounds")[2]))
    for module in (bounds, meter, source, file):
        for name, value in vars(module).items():
            if name.startswith("MAX_"):
                assert stated & {f"{value:,}", f"{value / bounds.KIB:g} KiB", f"{value / bounds.MIB:g} MiB"}, name
