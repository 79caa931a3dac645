import pytest

from tests.rolemesh.server.console.served_console import serve_console


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    with serve_console(tmp_path_factory.mktemp("shop")) as opened:
        yield opened
