import pytest

from tests.recovery.puppet import Strings


@pytest.fixture
def strings(mesh):
    return Strings(mesh.folder)
