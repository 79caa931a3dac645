import pytest

from tests.support.controlled_handlers import JobControl


@pytest.fixture
def strings(mesh):
    return JobControl(mesh.folder)
