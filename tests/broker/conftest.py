import pytest

from tests.support.servers import Certificates


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))
