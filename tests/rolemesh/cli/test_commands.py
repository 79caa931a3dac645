"""The commands that talk to a running mesh: what they print, and their exit status."""

import json
import socket

import pytest
import structlog

from rolemesh.testing import Harness
from tests.support.cluster import Cluster, write_project
from tests.support.processes import until
from tests.support.workbooks import workbook

MESH = """
    name: commands
    max_backlog: 40
    limits:
      lock: {concurrency: 1}
      rate: {requests_per_minute: 600}
      tokens: {tokens_per_minute: 6000}
    roles:
      echo: {handler: "roles:echo"}
      narrow: {handler: "roles:slow", concurrency: 2}
      locked: {handler: "roles:slow", limits: [lock]}
      rated: {handler: "roles:echo", limits: [rate]}
      metered: {handler: "roles:echo", limits: [{name: tokens, tokens: "{{ input.n * 0 + 10 }}"}]}
    workflows:
      echo:
        input: {type: object, required: [n], properties: {n: {type: integer}}}
        steps:
          only: {role: echo}
        output: "{{ steps.only.output }}"
      number: {steps: {only: {role: echo, input: {n: "{{ input.n }}"}}}}
      narrow: {steps: {only: {role: narrow, queue_timeout: 1s}}}
      locked: {deadline: 1500ms, steps: {only: {role: locked}}}
      rated: {deadline: 1500ms, steps: {only: {role: rated}}}
      metered: {deadline: 1500ms, steps: {only: {role: metered}}}
      fanned:
        deadline: 1500ms
        steps:
          first: {role: echo}
          each: {role: narrow, needs: [first], for_each: [1, 2]}
"""
ROLES = """
    import asyncio
    from rolemesh import PermanentError

    async def echo(value):
        if value["n"] < 0:
            raise PermanentError("below \\x1b[2Jzero")
        await asyncio.sleep(value.get("seconds", 0))
        return value

    async def slow(value):
        await asyncio.sleep(0.1)
"""


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    mesh_file = write_project(tmp_path_factory.mktemp("commands"), MESH, roles=ROLES)
    with structlog.testing.capture_logs(), Harness(mesh_file) as harness, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLEMESH_REDIS_URL", harness.redis_url)
        patch.setenv("ROLEMESH_MESH_FILE", str(mesh_file))
        until(lambda: harness.client.status().leader)
        yield harness.client


@pytest.fixture(autouse=True)
def unpaused(mesh):
    yield
    mesh.unpause("echo")


@pytest.fixture
def rows(tmp_path):
    def write(*values):
        (tmp_path / "rows.jsonl").write_text("\n".join(v if isinstance(v, str) else json.dumps(v) for v in values))
        return tmp_path / "rows.jsonl"

    return write


@pytest.fixture
def letter(mesh):
    run = mesh.submit("echo", {"n": -1})
    run.wait(60)
    return mesh.dead_letter(run.steps()[0].task_id)


def test_run_prints_the_output_or_with_json_the_whole_run(cli):
    done = cli("run", "echo", "--input", '{"n": 1}')
    assert (done.status, json.loads(done.out), done.err) == (0, {"n": 1}, "")
    assert cli("run", "echo", "--input", '{"n": 1}', "--id", "mine", "--json").lines == [
        {
            "id": "mine",
            "workflow": "echo",
            "status": "succeeded",
            "output": {"n": 1},
            "error": None,
            "usage": {"input_tokens": 0, "output_tokens": 0, "usd": None},
        }
    ]


def test_a_failed_run_exits_with_1_and_cannot_drive_the_terminal(cli):
    done = cli("run", "echo", "--input", '{"n": -1}')
    assert (done.status, done.out) == (1, "")
    assert r"handler_error at step only: below \u001b[2Jzero" in done.err
    done = cli("run", "echo", "--input", '{"n": -1}', "--json")
    assert (done.status, done.lines[0]["error"]["step"]) == (1, "only")


def test_each_bad_row_fails_alone_and_rows_keep_their_order(cli, rows):
    file = rows({"n": 1, "seconds": 0.2}, "", {"n": "x"}, "{oops", {"n": -1}, {"n": 5})
    done = cli("run", "echo", "--inputs", file, "--json")
    codes = [line["error"]["code"] if line["error"] else line["output"]["n"] for line in done.lines]
    assert (done.status, codes) == (1, [1, "invalid_input", "invalid_input", "handler_error", 5])
    assert "2 succeeded, 3 failed (" in done.err
    printed = cli("run", "echo", "--inputs", file).out.splitlines()
    assert all(f"line {number}: " in line for number, line in zip((3, 4, 5), printed[1:4], strict=True))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("n;text\r\n\r\n1;我的卡丢了\r\n2;b\r\n".encode("utf-8-sig"), []),
        ("n\ttext\r\n1\t我的卡丢了\r\n2\tb\r\n".encode("utf-16"), []),
        ("n;text\r\n1,0;我的卡丢了\r\n2,0;b\r\n".encode("gb18030"), ["--encoding", "gb18030"]),
        (workbook(Old=[["n"], [9]], New=[["n", "text"], [1, "我的卡丢了"], [2, "b"]]), ["--sheet", "New"]),
    ],
    ids=["utf-8", "utf-16", "gb18030", "xlsx"],
)
def test_a_table_as_a_spreadsheet_saves_it_is_read(cli, tmp_path, content, options):
    (tmp_path / "rows").write_bytes(content)
    done = cli("run", "echo", "--inputs", tmp_path / "rows", *options, "--json")
    assert [line["output"] for line in done.lines] == [{"n": 1, "text": "我的卡丢了"}, {"n": 2, "text": "b"}]


def test_a_file_longer_than_the_backlog_runs_each_row_once(cli, mesh, rows):
    padding = "x" * 500_000  # The client sends 16 MiB at a time, so the store accepts a batch of these rows in part.
    before = len(list(mesh.runs()))
    done = cli("run", "number", "--inputs", rows(*({"n": n, "padding": padding} for n in range(50))), "--json")
    assert [line["output"] for line in done.lines] == [{"only": {"n": n}} for n in range(50)]
    assert len(list(mesh.runs())) == before + 50


@pytest.mark.parametrize(
    ("workflow", "total"), [("narrow", 28), ("locked", 18), ("rated", 30), ("metered", 30), ("fanned", 18)]
)
@pytest.mark.slow
def test_no_row_expires_in_the_queue_though_the_file_takes_longer_than_its_clock(cli, rows, workflow, total):
    done = cli("run", workflow, "--inputs", rows(*({"n": n} for n in range(total))), "--json")
    assert [line["error"] for line in done.lines] == [None] * total


def test_a_timeout_says_what_holds_the_runs_and_which_rows_were_not_submitted(cli, rows):
    assert cli("roles", "pause", "echo").status == 0
    file = rows(*({"n": n} for n in range(5)))
    done = cli("run", "echo", "--inputs", file, "--max-in-flight", 2, "--timeout", "6s", "--id", "held", "--json")
    assert (done.status, [line["id"] for line in done.lines]) == (1, ["held-1", "held-2"])
    assert "rolemesh roles resume echo" in done.err
    assert "Not submitted: 3 rows, from line 3 on." in done.err
    assert "paused" in cli("status").out
    assert cli("roles", "resume", "echo").status == 0
    again = cli("run", "echo", "--inputs", file, "--id", "held", "--json")
    assert (again.status, [line["id"] for line in again.lines]) == (0, [f"held-{n}" for n in range(1, 6)])


def test_submit_prints_ids_for_wait(cli, rows):
    done = cli("submit", "echo", "--inputs", rows({"n": 1}, "{oops", {"n": 3}))
    assert done.status == 1
    assert "Row 2 was not submitted" in done.err
    waited = cli("wait", *reversed(done.out.split()), "--json")
    assert (waited.status, [line["output"] for line in waited.lines]) == (0, [{"n": 3}, {"n": 1}])
    (line,) = cli("submit", "echo", "--input", '{"n": -1}', "--json").lines
    assert cli("wait", line["id"]).status == 1


def test_runs_are_listed_and_shown(cli, letter):
    assert cli("runs", "list", "--status", "failed", "--limit", 1, "--json").lines[0]["id"] == letter.run_id
    assert letter.run_id in cli("runs", "list", "--workflow", "echo").out
    shown = cli("runs", "show", letter.run_id, "--history").out
    assert all(part in shown for part in ("handler_error at step only", '{"n": -1}', "run_failed"))
    (line,) = cli("runs", "show", letter.run_id, "--json", "--history").lines
    assert (line["input"], line["steps"][0]["role"], line["history"][-1]["type"]) == ({"n": -1}, "echo", "run_failed")


def test_runs_are_cancelled_and_resumed(cli, mesh):
    mesh.pause("echo")
    one, other = mesh.submit_many("echo", [{"n": 1}, {"n": 2}])
    assert cli("runs", "cancel", one.id).out == f"{one.id}  cancelled\n"
    assert [(x["id"], x["status"]) for x in cli("runs", "cancel", "--all", "--json").lines] == [(other.id, "cancelled")]
    assert "no unfinished runs" in cli("runs", "cancel", "--all").err
    mesh.unpause("echo")
    assert cli("runs", "resume", one.id).status == 0
    assert cli("runs", "resume", other.id, "--json").lines[0]["id"] == other.id
    assert cli("wait", one.id, other.id).status == 0
    assert json.loads(cli("runs", "show", one.id, "--step", "only").out) == {"n": 1}


def test_going_on_with_a_run_says_when_a_change_of_the_file_will_not_reach_it(cli, tmp_path, monkeypatch):
    file = write_project(tmp_path, MESH, roles=ROLES)
    with Cluster(file) as cluster:
        monkeypatch.setenv("ROLEMESH_REDIS_URL", cluster.store.url)
        cluster.orchestrator()
        run, original = cluster.client.submit("narrow"), file.read_text()
        run.wait(60)

        def said(old, new, *words):
            file.write_text(original.replace(old, new))
            done = cli(*words, "--mesh", file)
            assert (done.status, run.wait(60).error.code) == (0, "queue_timeout")
            return f"runs fork {run.id} --from STEP --current" in done.err

        assert not said("1500ms", "1m", "runs", "resume", run.id)
        assert said("queue_timeout: 1s", "queue_timeout: 1m", "runs", "resume", run.id)
        assert said("concurrency: 2", "retries: 7", "dead-letters", "redrive", "--all")


def test_a_dead_letter_is_shown_and_redriven_with_a_corrected_input(cli, mesh, letter):
    assert letter.id in cli("dead-letters", "list").out
    assert cli("dead-letters", "list", "--role", "echo", "--json").lines[0]["id"] == letter.id
    assert "raise PermanentError" in cli("dead-letters", "show", letter.id).out
    assert cli("dead-letters", "show", letter.id, "--json").lines[0]["envelope"]["payload"] == {"n": -1}
    assert cli("dead-letters", "redrive", letter.id, "--input", '{"n": 9}').out == f"{letter.run_id}\n"
    assert mesh.get(letter.run_id).result(60) == {"n": 9}
    assert cli("dead-letters", "redrive", letter.id).status == 2


def test_dead_letters_are_counted_redriven_and_discarded_together(cli, mesh, letter):
    roles = {line["id"]: line for line in cli("status", "--json").lines}
    assert (roles["echo"]["workers"], roles["echo"]["dead_letters"]) == (1, len(list(mesh.dead_letters(role="echo"))))
    redriven = [line["id"] for line in cli("dead-letters", "redrive", "--role", "echo", "--json").lines]
    assert letter.run_id in redriven
    assert cli("wait", *redriven).status == 1
    assert cli("dead-letters", "discard", letter.id, "--json").lines == [{"id": letter.id}]
    assert cli("dead-letters", "discard", "--all").status == 0
    assert cli("dead-letters", "list", "--json").out == ""


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run ehco", "Did you mean 'echo'"),
        ("run echo --input {n:1}", "--input: not valid JSON"),
        ("run echo --input hello", """'"hello"' for plain text"""),
        ("run echo --input {}", "'n' is a required"),
        ("approvals approve a-run", "an id of its own"),
        ("files get report.md", "found by its id"),
        ("run echo --input {} --inputs x", "not both"),
        ("run echo --inputs missing.csv", "missing.csv: cannot read"),
        ("run narrow --timeout soon", "not a duration"),
        ("run narrow --priority 10", "--priority"),
        ("run narrow --metadata [1]", "must be a JSON object"),
        ("submit narrow --id a~b", "cannot be a run id"),
        ("wait nothing", "no run nothing"),
        ("runs show nothing", "no run nothing"),
        ("runs list --status done", "not a status"),
        ("runs cancel", "--all"),
        ("runs resume nothing", "no run nothing"),
        ("dead-letters show nothing", "no open dead letter"),
        ("dead-letters discard", "--all"),
        ("roles pause ehco", "Did you mean 'echo'"),
        ("up --scale echo", "ROLE=N"),
        ("up --scale ehco=2", "Did you mean 'echo'"),
        ("url", "ROLEMESH_REDIS_URL is set"),
        ("status --mesh missing.yaml", "missing.yaml"),
    ],
)
def test_bad_usage_exits_with_2_and_says_why(cli, words, said):
    done = cli(*words.split())
    assert (done.status, done.out) == (2, "")
    assert said in done.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("runs cancel", "--all"),
        ("runs fork x --from a --input {", "not valid JSON"),
        ("dead-letters redrive x --input {", "not valid JSON"),
        ("approvals answer x", "give the answer once"),
    ],
)
def test_bad_options_are_refused_before_the_mesh_is_opened(cli, words, said):
    done = cli(*words.split(), "--mesh", "missing.yaml")
    assert done.status == 2
    assert said in done.err


@pytest.mark.parametrize("words", ["run narrow", "submit narrow", "wait x", "status", "runs list", "roles pause echo"])
def test_an_unreachable_store_is_said_plainly(cli, monkeypatch, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ROLEMESH_REDIS_URL", f"redis://127.0.0.1:{closed.getsockname()[1]}")
        done = cli(*words.split())
    assert (done.status, done.out) == (2, "")
    assert done.err.startswith("error: cannot reach Redis")


def test_a_bad_option_is_named_even_if_no_row_can_be_read(cli, rows):
    done = cli("submit", "echo", "--inputs", rows('[{"n": NaN}]'), "--at", "soon")
    assert (done.status, done.out) == (2, "")
    assert "start_at" in done.err
