import pytest

from tests.support.controlled_handlers import JobControl


@pytest.fixture
def control(mesh):
    return JobControl(mesh.folder)
