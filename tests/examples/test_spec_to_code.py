"""The spec_to_code example, on a scripted model."""

from pathlib import Path

import pytest

from rolemesh import RunFailed
from tests.examples.scripted import PASS, Example, revise


def files(path, content):
    return {"files": [{"path": path, "content": content}]}


def tool(**types):
    return [{"name": "Tool", "fields": [{"name": name, "type": type} for name, type in types.items()]}]


BORROW = {"method": "POST", "path": "/loans", "does": "Borrows a tool."}
ON_LOAN = {"code": "on_loan", "status": 409, "when": "The tool is on loan."}
CODE = files("app.py", "raise SystemExit('it was run')\n")
USUAL = {
    "analyst": [{"requirements": ["A member can borrow a tool."]}],
    "product_owner": [{"features": [{"name": "Loans", "behaviour": "A borrowed tool is on loan."}]}],
    "data_designer": [{"entities": tool(id="integer")}],
    "api_designer": [
        {
            "endpoints": [BORROW],
            "entities": tool(id="string", name="string"),
            "errors": [{"code": "on_loan", "status": 400}],
        }
    ],
    "error_designer": [{"errors": [ON_LOAN]}],
    "programmer": [CODE],
    "tester": [files("test_app.py", "import app\n")],
    "reviewer": [PASS],
}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    example = Example("spec_to_code", tmp_path_factory.mktemp("spec"), **USUAL)
    with example.harness:
        yield example


def test_the_designs_are_merged_and_the_reviewed_code_is_saved_without_being_run(example):
    drafts, reviews = [files("app.py", "app = None\n"), CODE], [revise("Add the loans."), PASS]
    output = example.run("spec_to_code", programmer=drafts, reviewer=reviews)
    merged = {"entities": tool(id="integer", name="string"), "errors": [ON_LOAN], "endpoints": [BORROW]}
    assert output["design"] == merged
    assert {clash["path"] for clash in output["clashes"]} == {
        "entities[Tool].fields[id].type",
        "errors[on_loan].status",
    }
    assert output["files"] == ["src/app.py", "tests/test_app.py"]
    assert Path(output["folder"]).parent == example.folder / "build"
    assert Path(output["folder"], "src/app.py").read_text() == CODE["files"][0]["content"]
    assert "it was run" in example.chats["tester"][0].turns[0].text


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (files("../../saver.py", "x = 1"), "pattern"),
        (files("/app.py", "x = 1"), "pattern"),
        (files("app.py", "def app(:"), "app.py does not compile"),
        (files("app.py", " "), "every file is empty"),
        ({"files": CODE["files"] * 2}, "the same path"),
    ],
)
def test_files_that_cannot_be_used_go_back_to_the_programmer(example, answer, complaint):
    assert example.run("spec_to_code", programmer=[answer, CODE])["files"] == ["src/app.py", "tests/test_app.py"]
    assert complaint in example.chats["programmer"][1].turns[-1].text


def test_code_that_fails_its_review_is_not_saved(example):
    with pytest.raises(RunFailed, match="review_failed"):
        example.run("spec_to_code", id="refused", reviewer=[revise("Add the loans.")])
    assert not (example.folder / "build/run-refused").exists()
