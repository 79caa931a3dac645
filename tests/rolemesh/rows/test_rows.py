"""Input files as people save them give the clean file's rows, or a message that names the cause."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from rolemesh.rows import MAX_FILE_BYTES, MAX_ROWS, Row, read_rows
from rolemesh.rows.file import within_row_limit
from rolemesh_protocol.bounds import MAX_PAYLOAD_BYTES
from rolemesh_protocol.errors import InvalidInput

Read = Callable[..., list[Row]]

TICKET = {
    "type": "object",
    "required": ["text"],
    "properties": {"text": {"type": "string"}, "order_id": {"type": "integer"}},
}
CLEAN = [{"text": "lost card", "order_id": 1}, {"text": "我的卡丢了", "order_id": 2}]
A, B = (json.dumps(value, ensure_ascii=False) for value in CLEAN)


@pytest.fixture
def read(tmp_path: Path) -> Read:
    def write_and_read(name: str, content: str | bytes, schema: Any = TICKET, **options: str) -> list[Row]:
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(path, schema, **options)

    return write_and_read


def values(rows: list[Row]) -> list[Any]:
    assert [row.error for row in rows if row.error] == []
    return [row.value for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,order_id\nlost card,1\n我的卡丢了,2"),
        ("a.csv", "\ufefftext,order_id\r\nlost card,1\r\n我的卡丢了,2\r\n"),
        ("a.csv", "text,order_id\rlost card,1\r我的卡丢了,2\r"),
        ("a.csv", "text;order_id\nlost card;1\n我的卡丢了;2\n"),
        ("a.tsv", "text\torder_id\nlost card\t1\n我的卡丢了\t2\n"),
        ("a.csv", "sep=;\ntext;order_id\nlost card;1\n我的卡丢了;2\n"),
        ("a.csv", "\n,\ntext,order_id\n\nlost card,1\n , \n我的卡丢了,2\n,\n\n"),
        ("a.csv", "text,order_id,,\nlost card,1,,\n我的卡丢了,2,,\n"),
        ("a.csv", ' TEXT , Order ID \n"lost card", "1"\n我的卡丢了, 2\n'),
        ("a.csv", "Tickets\ntext,order_id\nlost card,1\n我的卡丢了,2\n"),
        ("a.csv", "Tickets, March;\n;\ntext;order_id\nlost card;1\n我的卡丢了;2\n"),
        ("a.csv", "text,order_id\nlost card,1\n\ufefftext,order_id\n我的卡丢了,2\n"),
        ("a.csv", "text,order_id\n lost card ,1\n我的卡丢了 ,2\n"),
        ("a.csv", ",text,,order_id\n,lost card,,1\n,我的卡丢了,,2\n"),
        ("a.txt", "\ufefftext\torder_id\r\nlost card\t1\r\n我的卡丢了\t2\r\n".encode("utf-16-le")),
        ("a.jsonl", f"\ufeff{A}\r\n{B}\r\n".encode("utf-16-be")),
        ("a.jsonl", f"// exported today\n{A}\n{B[:-1]},}}\n"),
        ("a.jsonl", '{"text": "lost card", "order_id": "1"}\n{"text": "我的卡丢了", "order_id": 2.0}'),
        ("a.txt", '"text","order_id"\n"lost card","1"\n"我的卡丢了","2"\n'),
        ("a.jsonl", f"\ufeff{A}\r\n\r\n{B}\r\n"),
        ("a.json", f"{A}\n{B}\n"),
        ("a.json", f"```json\n[{A},{B}]\n```\n"),
        ("a.csv", "Text\ntext,order_id\nlost card,1\n我的卡丢了,2\n"),
        ("a.csv", f"{A}\n{B}\n"),
        ("a.jsonl", f"[{A},{B}]"),
        ("a.jsonl", json.dumps(CLEAN, indent=2)),
        ("a.json", f"[{A},\n{B}\n]"),
        ("a.json", "\n".join(json.dumps(value, indent=2) for value in CLEAN)),
    ],
)
def test_saved_forms_give_the_clean_rows(read: Read, name: str, content: str) -> None:
    assert values(read(name, content)) == CLEAN


@pytest.mark.parametrize(("encoding", "text"), [("windows-1252", "5 €"), ("gb18030", "卡"), ("cp850", "ü")])
def test_any_other_encoding_is_named(read: Read, encoding: str, text: str) -> None:
    content = f"text\n{text}\n"
    assert values(read("a.csv", content.encode(encoding), encoding=encoding)) == [{"text": text}]
    assert values(read("a.csv", content.encode("utf-16"), encoding=encoding)) == [{"text": text}]
    with pytest.raises(InvalidInput, match=r"line 2: the text is not valid UTF-8.*--encoding"):
        read("a.csv", content.encode(encoding))


@pytest.mark.parametrize("encoding", ["klingon", "hex", ""])
def test_an_unknown_encoding_is_refused(read: Read, encoding: str) -> None:
    with pytest.raises(InvalidInput, match="no such encoding"):
        read("a.csv", "text\nhi\n", encoding=encoding)


def test_quoted_text_arrives_exactly(read: Read) -> None:
    text = ' say "a,]" \n// b '
    for gap in (",", ", "):
        rows = read("a.csv", gap.join(["text", "a", 'b\n" say ""a,]"" \n// b "', " c ", '" d "']))
        assert values(rows) == [{"text": text, "a": "c", "b": " d "}]
    assert values(read("a.jsonl", json.dumps({"text": text}))) == [{"text": text}]


@pytest.mark.parametrize("top", ["Report,,\n,,\n", "# Exported today\n# Source: shop\n"])
def test_a_plain_title_is_skipped_without_a_schema(read: Read, top: str) -> None:
    assert values(read("a.csv", f"{top}a,b,c\n1,2,3\n", None)) == [{"a": "1", "b": "2", "c": "3"}]


def test_rows_that_may_hold_units_or_totals_are_refused(read: Read) -> None:
    units, first, second, totals = read("a.csv", "name,weight\n,kg\nflour,2\nsalt,1\nTotal,4\n", None)
    assert str(units.error).startswith("line 2: this may be a row of units")
    assert str(totals.error).startswith("line 5: this may be a row of totals")
    assert [row["name"] for row in values([first, second])] == ["flour", "salt"]


def test_a_last_row_named_total_is_not_dropped_even_if_it_holds_the_sums(read: Read) -> None:
    _, _, last = read("a.csv", "supplier,rank\nShell,1\nBP,2\nTotal,3\n", None)
    assert str(last.error).startswith("line 4: this may be a row of totals")


def test_rows_know_their_number_and_line(read: Read) -> None:
    table = read("a.csv", 'text\r\n\r\n"two\r\nlines"\r\nlast\r\n')
    assert table == [Row(1, 3, {"text": "two\nlines"}), Row(2, 5, {"text": "last"})]
    assert [row.line for row in read("a.json", json.dumps(CLEAN, indent=2))] == [2, 6]


@pytest.mark.parametrize("schema", [TICKET, None])
def test_one_column_keeps_commas_and_semicolons(read: Read, schema: Any) -> None:
    rows = read("a.csv", 'text\nwell, no\na;b;c\n"yes, ""sir"""\n', schema)
    assert values(rows) == [{"text": "well, no"}, {"text": "a;b;c"}, {"text": 'yes, "sir"'}]


def test_the_header_alone_decides_the_delimiter(read: Read) -> None:
    assert values(read("a.csv", "a;b\n1,2,3;4,5\n", None)) == [{"a": "1,2,3", "b": "4,5"}]


def test_a_long_cell_is_read(read: Read) -> None:
    assert values(read("a.csv", "text\n" + "x" * 200_000)) == [{"text": "x" * 200_000}]


def test_a_line_separator_inside_a_string_ends_no_row(read: Read) -> None:
    assert values(read("a.jsonl", '{"text": "a\u2028b"}\n' * 2)) == [{"text": "a\u2028b"}] * 2


@pytest.mark.parametrize(
    ("name", "content", "schema", "expected"),
    [
        ("a.json", '{\n  "text": "hi"\n}', TICKET, [{"text": "hi"}]),
        ("a.jsonl", "[1, 2]\n[3]\n", None, [[1, 2], [3]]),
        ("a.jsonl", "[1, 2]\n", None, [[1, 2]]),
        ("a.json", "[1, 2]\n", None, [1, 2]),
        ("a.jsonl", "[1, 2]\n", {"type": "integer"}, [1, 2]),
        ("a.json", "[1, 2]\n", {"type": "array"}, [[1, 2]]),
        ("a.json", "[[1, 2], [3]]\n", {"type": "array"}, [[1, 2], [3]]),
        ("a", '"one"\n"two"\nnull\n', None, ["one", "two", None]),
        ("a", '"text"\n"two"\n', TICKET, [{"text": "two"}]),
    ],
)
def test_what_counts_as_a_row(read: Read, name: str, content: str, schema: Any, expected: Any) -> None:
    assert values(read(name, content, schema)) == expected


def typed(schema: dict[str, Any]) -> dict[str, Any]:
    return {"properties": {"id": {}, "x": schema}, "$defs": {"Level": {"enum": [1, 2]}}}


@pytest.mark.parametrize(
    ("schema", "cell", "expected"),
    [
        ({}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", "7"),
        ({"type": "integer"}, " -12 ", -12),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "number"}, "1.5e3", 1500.0),
        ({"type": "number"}, "9007199254740993", 9007199254740993),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "array"}, "[1, 2]", [1, 2]),
        ({"type": "object"}, '{"a": 1}', {"a": 1}),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}, "2", 2),
    ],
)
def test_cells_take_the_schemas_type(read: Read, schema: Any, cell: str, expected: Any) -> None:
    [value] = values(read("a.csv", f"id;x\n1;{cell}\n", typed(schema)))
    assert (value["x"], type(value["x"])) == (expected, type(expected))


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        ("integer", "1,234"),
        ("integer", "1.000"),
        ("integer", "1_000"),
        ("integer", "1.2E+15"),
        ("number", "1,500"),
        ("number", "1.234"),
        ("number", "NaN"),
        ("number", "1e999"),
        ("boolean", "maybe"),
        ("array", "{}"),
        ("object", "{a}"),
    ],
)
def test_a_doubtful_cell_is_not_guessed(read: Read, kind: str, cell: str) -> None:
    [row] = read("a.csv", f"id;x\n1;{cell}\n", typed({"type": kind}))
    assert str(row.error).startswith(f"line 2: column 'x' holds {cell!r}")


def test_an_empty_typed_cell_is_left_out(read: Read) -> None:
    assert values(read("a.csv", "text,order_id,note\nhi,,\nho\n")) == [
        {"text": "hi", "note": ""},
        {"text": "ho", "note": ""},
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", f'{A}\n{{"text": "cut\n{B}', "line 2: not valid JSON: Unterminated string"),
        ("a.jsonl", f'{{"text": \n{A}\n{B}', "line 1: not valid JSON"),
        ("a.jsonl", f'{A}\n{{"text": NaN}}\n{B}', "line 2: not valid JSON: NaN"),
        ("a.json", f'[{A},\n{{"text": NaN}},\n{B}]', "line 2: JSON cannot hold"),
        ("a.json", f"[{A},\n{'[' * 101}{']' * 101},\n{B}]", "line 2: the value is nested"),
        ("a.jsonl", f"{A}\n{'[' * 5000}{']' * 5000}\n{B}", "line 2: the value is nested"),
        ("a.csv", "text,order_id\nlost card,1\na, b,3\n我的卡丢了,2", "line 3: the row has 3 cells"),
        ("a.csv", 'text,order_id\nlost card,1\n"a" b,3\n我的卡丢了,2', "line 3: a quote"),
        ("a.csv", 'text,order_id\nlost card,1\n我的卡丢了,2\n"a,3\n', "line 4: a quote"),
        ("a.csv", "order_id,text\n1,lost card\n3;a\n2,我的卡丢了", "line 3: the row ends before"),
    ],
    ids=range(10),
)
def test_a_bad_row_fails_alone(read: Read, name: str, content: str, cause: str) -> None:
    rows = read(name, content)
    [bad] = [row for row in rows if row.error]
    assert str(bad.error).startswith(cause)
    assert [row.value for row in rows if row is not bad] == CLEAN
    assert [row.number for row in rows] == [1, 2, 3]


def test_a_row_past_the_payload_limit_fails_alone(read: Read) -> None:
    huge, small = read("a.csv", f"text\n{'x' * MAX_PAYLOAD_BYTES}\nhi\n")
    assert huge.error is not None and huge.error.code == "too_large"
    assert small.value == {"text": "hi"}


@pytest.mark.parametrize(
    ("name", "content", "schema", "message"),
    [
        ("a.csv", "\ufeff \n", TICKET, "a.csv: the file is empty"),
        ("a.csv", "text\n", TICKET, "no rows"),
        ("a.csv", ",,\n,,\n", TICKET, "only empty cells"),
        ("a.csv", b"\xef\xbb\xbftext\rok\r\xe9\r", TICKET, "line 3: .*--encoding"),
        ("a.csv", "text\nhi".encode("utf-16-le"), None, "line 1: .*--encoding"),
        ("a.xlsx", b"PK\x03\x04", TICKET, "cannot be read as .xlsx"),
        ("a.xls", b"\xd0\xcf\x11\xe0", TICKET, "not .xlsx, or has a password"),
        ("a.jsonl", "// nothing yet\n", TICKET, "no rows"),
        ("a.csv", "text,Text\na,b\n", TICKET, "line 1: 2 columns are named 'text'"),
        ("a.csv", ",text\n0,a\n", TICKET, "line 1: column 1 has no name"),
        ("a.csv", "body,kind\nhi,text\nho,text\n", TICKET, "line 1: no column is named 'text'.*'body'"),
        ("a.csv", 'text,n\na,1\n"b,2\nc,3\n', TICKET, "line 3: a quote .* line 4"),
        ("a.csv", 'text,n\n"a,1\nb,2\n"c",3\n', TICKET, "line 2: a quote .* line 4"),
        ("a.csv", 'text,"n\na,1\n"b",2\nc,3\n', TICKET, "line 1: a quote"),
        ("a.csv", "Tickets\na,b\n1,2\n", None, "line 1: this looks like a title"),
        ("a.csv", "a,b;c\n1,2;3\n", None, "line 1: .*sep=;"),
        ("a.json", f"[\n{A}\n{B}\n]", TICKET, "line 3: not valid JSON: expected ','"),
        ("a.json", f"[\n{A},\n{B}", TICKET, "line 3: .*never closed"),
        ("a.json", "{\n\"text\": 'a'\n}", TICKET, "line 2: not valid JSON"),
        ("a.json", "text,n\na,1\n", TICKET, r"line 1: .*\.csv"),
    ],
)
def test_an_unusable_file_is_refused(read: Read, name: str, content: Any, schema: Any, message: str) -> None:
    with pytest.raises(InvalidInput, match=message) as caught:
        read(name, content, schema)
    assert name in str(caught.value)


def test_a_missing_file_is_named(tmp_path: Path) -> None:
    with pytest.raises(InvalidInput, match=r"gone\.csv: cannot read"):
        read_rows(tmp_path / "gone.csv", None)


def test_a_file_past_the_size_limit_is_refused(tmp_path: Path) -> None:
    path = tmp_path / "big.jsonl"
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InvalidInput, match="256 MiB") as caught:
        read_rows(path, None)
    assert caught.value.code == "too_large"


def test_a_file_past_the_row_limit_is_refused(read: Read) -> None:
    assert len(within_row_limit(range(MAX_ROWS))) == MAX_ROWS
    with pytest.raises(InvalidInput, match="limit of 1,000,000 rows"):
        read("a.jsonl", "1\n" * (MAX_ROWS + 1), None)


@pytest.mark.parametrize("content", [f"{A}\n{B}\n", "text;order_id\nlost card;1\n我的卡丢了;2\n"])
def test_a_dash_is_standard_input(content: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert values(read_rows(Path("-"), TICKET)) == CLEAN
