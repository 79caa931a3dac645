import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with a mesh.yaml."""
    (tmp_path / "mesh.yaml").write_text("name: demo\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLEMESH_DRAIN", raising=False)
    return tmp_path
