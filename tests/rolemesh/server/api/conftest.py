import pytest

from tests.rolemesh.server.api.served_api import served


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with served(tmp_path_factory.mktemp("mesh")) as running:
        yield running
