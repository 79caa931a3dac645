"""`rolemesh check` finds a model role's mistakes before anything runs."""

from tests.support.cluster import rolemesh, write_project

MESH = """
    name: checked
    models:
      local: {model: home-made, base_url: "http://127.0.0.1/v1"}
    roles:
      writer: {model: local, prompt_file: writer.md}
    workflows:
      write:
        budget: {usd: 1}
        steps:
          only: {role: writer}
"""


def test_an_unknown_price_and_a_missing_prompt_file_are_named(tmp_path):
    write_project(tmp_path, MESH)
    checked = rolemesh("check", cwd=tmp_path)
    assert checked.returncode == 2
    assert "prompt_file writer.md cannot be read" in checked.stderr
    assert "model local has no known price" in checked.stderr

    write_project(tmp_path, MESH.replace("home-made", "home-made, price: {input: 0, output: 0}"))
    (tmp_path / "writer.md").write_text("Write.")
    assert rolemesh("check", cwd=tmp_path).returncode == 0
