"""Tests marked `external` need programs or models from outside PyPI. They run only with --external."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--external", action="store_true", help="run the tests that need what .ci/install installs")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--external"):
        for item in items:
            if marker := item.get_closest_marker("external"):
                item.add_marker(
                    pytest.mark.skip(reason=f"needs {marker.args[0]}: run .ci/install, then pass --external")
                )
