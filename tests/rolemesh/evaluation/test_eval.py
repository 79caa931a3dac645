import json
import sys

import pytest
from typer.testing import CliRunner

from rolemesh import InvalidInput
from rolemesh.cli.app import build
from rolemesh.evaluation.scoring import LabelScorer
from rolemesh.testing import Harness
from tests.support.cluster import write_project
from tests.support.workbooks import workbook

MESH = """
    name: marks
    roles:
      sorter: {handler: "sorting:sort"}
      author: {handler: "sorting:author"}
      critic: {handler: "sorting:critic"}
    workflows:
      sort:
        input: {type: object, required: [text], properties: {text: {type: string}}}
        steps: {s: {role: sorter}}
        output: {intent: "{{ steps.s.output.intent }}", size: "{{ steps.s.output.size }}", seen: "{{ input }}"}
      write: {steps: {essay: {role: author, review: {role: critic}}}}
      wait: {steps: {q: {human: {question: Well?}}}}
"""
SORTING = """
    from rolemesh import PermanentError, Result, Usage

    def sort(ticket, ctx):
        text = ticket["text"]
        if text == "crash":
            raise PermanentError("no")
        if text == "card again" and ctx.attempt == 1:
            raise OSError
        intent = ctx.metadata["always"] if ctx.metadata else text.split()[0]
        return Result({"intent": intent, "size": len(text)}, usage=Usage(input_tokens=10))

    def author(topic, ctx):
        return "A wholly different second try" if ctx.revision else "first"

    def critic(draft):
        fault = {"location": "all", "kind": "thin", "severity": "major", "suggestion": "More"}
        return {"verdict": "revise", "findings": [fault]} if draft["round"] == 1 else {"verdict": "pass"}

    def judge(output, expected, input):
        return {"right": output["intent"] == expected["intent"], "brief": 1 / len(input["text"].split()[1:])}
"""
CASES = "text,Category\ncard lost,card\ncard again,card\nfee high,card\ncrash,card\nfee,too,wide\nfee low,\n"


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    file = write_project(tmp_path_factory.mktemp("marks"), MESH, sorting=SORTING)
    with Harness(file) as harness:
        yield harness, file


@pytest.fixture
def evaluate(mesh, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLEMESH_REDIS_URL", mesh[0].redis_url)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def evaluate(cases, *options, workflow="sort"):
        (tmp_path / "cases").write_bytes(cases.encode() if isinstance(cases, str) else cases)
        words = ["eval", workflow, "--cases", "cases", "--mesh", str(mesh[1]), *options]
        done = CliRunner().invoke(build(), words, catch_exceptions=False)
        reports = [line for line in done.stdout.splitlines() if line.startswith("{")]  # The Harness logs here too.
        return done.exit_code, json.loads(*reports) if "--json" in options else done.output

    return evaluate


def test_failed_unreadable_and_unlabelled_cases_count_as_wrong(evaluate, mesh):
    status, report = evaluate(CASES, "--expect", "intent=category", "--json")
    assert (status, report["total"], report["failed"]) == (0, 6, 3)
    assert report["fields"] == {"intent": {"score": 2 / 6, "cases": 6}}
    assert [case["score"] for case in report["cases"]] == [1, 1, 0, 0, 0, 0]
    role = report["roles"]["sorter"]
    assert (role["tasks"], role["succeeded"], role["retries"], role["usage"]["input_tokens"]) == (4, 3, 1, 30)
    assert mesh[0].client.get(report["cases"][0]["run"]).input() == {"text": "card lost"}


def test_the_report_lists_the_worst_cases_and_a_threshold_sets_the_status(evaluate):
    status, text = evaluate(CASES, "--expect", "intent=category", "--min-score", "0.5")
    assert status == 1
    assert "sort: 33.33% on 6 cases, of which 3 failed and count as wrong" in text
    assert 'intent: expected "card", got "fee"' in text
    assert "below --min-score 0.5" in text


@pytest.mark.parametrize(
    "cases",
    [
        "text;Intent;size\ncard lost;card;8\n",
        '{"text": "card lost", "Intent": "card", "size": 8}',
        '{"text": "card lost", "expected": {"intent": "card", "size": 8}}',
        '{"input": {"text": "card lost"}, "expected": {"intent": "card", "size": 8}, "note": "mine"}',
        'input,expected\n"{""text"": ""card lost""}","{""intent"": ""card"", ""size"": 8}"\n',
    ],
)
def test_labels_are_found_without_an_option_and_kept_from_the_workflow(evaluate, mesh, cases):
    _, report = evaluate(cases, "--json")
    assert report["cases"][0]["scores"] == {"intent": 1, "size": 0}
    assert mesh[0].client.get(report["cases"][0]["run"]).result()["seen"] == {"text": "card lost"}


@pytest.mark.parametrize(
    ("cases", "options"),
    [
        ("text;intent;size\n7 été;7;5,0\n".encode("windows-1252"), ["--encoding", "windows-1252"]),
        (workbook(Old=[["text"], ["x"]], New=[["text", "intent", "size"], ["7 été", 7, 5]]), ["--sheet", "New"]),
    ],
    ids=["encoding", "sheet"],
)
def test_cases_come_in_any_encoding_or_from_a_sheet(evaluate, cases, options):
    (case,) = evaluate(cases, *options, "--json")[1]["cases"]
    assert (case["input"], case["scores"]) == ({"text": "7 été"}, {"intent": 1, "size": 1})


def test_a_label_with_two_readings_is_settled_by_the_others_or_named(evaluate):
    cases = f"text;size\n{'x' * 1500};1.500\n"
    (case,) = evaluate(cases, "--json")[1]["cases"]
    assert case["error"]["message"].startswith("line 2: column 'size' holds '1.500'")
    assert evaluate(cases + "ab;2,0\n", "--json")[1]["score"] == 1


def test_a_label_that_may_be_mistyped_is_wrong_and_pointed_out(evaluate):
    _, text = evaluate("text,intent\ncard a,card\ncard b,Card.\ncard c,fee\n")
    assert "33.33%" in text
    assert "note: 1 case, from line 3 on, went wrong by case" in text


def test_a_baseline_finds_its_cases_in_any_order(evaluate):
    evaluate("text,intent\ncard a,card\ncard b,card\ncard c,fee\ngone,gone\n", "--save", "base.json")
    later = ("text,intent\nnew,fee\ncard c,fee\ncard b,card\ncard a,card\n", "--baseline", "base.json")
    status, report = evaluate(*later, "--metadata", '{"always": "fee"}', "--json")
    against = report["comparison"]
    assert (status, report["passed"], against["shared"], against["added"], against["removed"]) == (1, False, 3, 1, 1)
    assert [[case["line"] for case in against[which]] for which in ("better", "worse")] == [[3], [4, 5]]
    status, text = evaluate(*later, "--metadata", '{"always": "fee"}', "--max-drop", "0.4")
    assert (status, "66.67% became 33.33% on 3 shared cases: 1 better, 2 worse" in text) == (0, True)


def test_a_function_scores_and_its_failure_counts_as_wrong(evaluate):
    _, report = evaluate("text,intent\ncard was lost,card\nfee,fee\n", "--scorer", "sorting:judge", "--json")
    assert {name: field["score"] for name, field in report["fields"].items()} == {"right": 0.5, "brief": 0.25}
    assert "ZeroDivisionError" in report["cases"][1]["error"]["message"]


def test_revisions_are_counted_for_the_author(evaluate):
    _, report = evaluate("topic,essay\nbees,A wholly different second try\n", "--json", workflow="write")
    assert report["score"] == 1, report["cases"]
    assert {name: role["revisions"] for name, role in report["roles"].items()} == {"author": 1, "critic": 0}


def test_a_run_that_outlasts_the_timeout_is_wrong(evaluate):
    status, report = evaluate('{"input": 1, "expected": 2}', "--timeout", "300ms", "--json", workflow="wait")
    assert (status, report["score"], report["cases"][0]["error"]["code"]) == (1, 0, "unfinished")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "has no labels. Its columns are .*Category.*--expect"),
        (["--expect", "intnet=category"], "no field 'intnet'.*intent"),
        (["--expect", "intent=label"], "no labels in a column 'label'"),
        (["--expect", "intent=text"], "needs 'text' as input"),
        (["--scorer", "sorting:sort"], "must take `output`"),
        (["--expect", "intent=category", "--baseline", "cases"], "not what `rolemesh eval --save` writes"),
        (["--expect", "intent=category", "--save", "cases"], "would overwrite the cases"),
        (["--expect", "intent=category", "--save", "no/where"], "cannot write"),
    ],
)
def test_a_mistake_is_refused_before_any_run(evaluate, mesh, options, message):
    before = len(list(mesh[0].client.runs()))
    with pytest.raises(InvalidInput, match=message):
        evaluate(CASES, *options)
    assert len(list(mesh[0].client.runs())) == before


@pytest.mark.parametrize(
    ("label", "actual", "same"),
    [
        ("TRUE", True, True),
        ("2.0", 2, True),
        ('["a"]', ["a"], True),
        (" a ", "a", True),
        ("007", "7", False),
        (1, True, False),
        ("A", "a", False),
        ("a", None, False),
        ("1250,50", 1250.5, True),
        ("1.250", 1.25, True),
        ("31.12.2026", "2026-12-31", True),
        ("30.12.2026", "2026-12-31", False),
        ("cafe\u0301", "café", True),
    ],
)
def test_a_label_is_read_as_the_type_of_the_output(label, actual, same):
    assert LabelScorer().matches("field", label, actual) is same
