"""The cells of an .xlsx file arrive intact, or are refused with the cause."""

import io
from pathlib import Path

import pytest

from rolemesh.rows import MAX_FILE_BYTES, MAX_ROWS, read_rows
from rolemesh.rows.schema import RowSchema
from rolemesh.rows.tables.workbook import read_workbook
from rolemesh_protocol.errors import InvalidInput
from tests.support.workbooks import Cell, Sheet, workbook

TICKET = {"required": ["text"], "properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}
TABLE = [["Text", "Count"], ["lost card", 1], ["我的卡丢了", 2]]
CLEAN = [{"text": "lost card", "count": 1}, {"text": "我的卡丢了", "count": 2}]
TEXT, INTEGER, NUMBER = ({"type": name} for name in ("string", "integer", "number"))
DATE = {"type": "string", "format": "date"}
DAY = "dd.mm.yyyy"


@pytest.fixture
def read(tmp_path):
    def write_and_read(data, schema=TICKET, **options):
        (tmp_path / "a.xlsx").write_bytes(data)
        return read_rows(tmp_path / "a.xlsx", schema, **options)

    return write_and_read


@pytest.fixture
def read_cell(read):
    def read_cell(cell, schema, settings=""):
        (row,) = read(workbook(settings, Data=[["id", "x"], ["a", cell]]), {"properties": {"x": schema}})
        return row

    return read_cell


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": TABLE},
        {"Data": Sheet([["Tickets"], [], *TABLE], merged="A1:B1")},
        {"Data": [[], *([None, text, None, count] for text, count in TABLE)]},
        {"Notes": [["Exported today"]], "Data": TABLE, "Empty": []},
        {"Old": Sheet([["text"], ["old"]], state="hidden"), "Data": TABLE},
    ],
)
def test_a_workbook_gives_the_clean_rows(read, sheets):
    assert [row.value for row in read(workbook(**sheets))] == CLEAN


def test_a_workbook_may_come_on_standard_input_and_its_lines_are_the_sheets_rows(monkeypatch):
    data = workbook(Data={3: TABLE[0], 4: TABLE[1], 7: TABLE[2]})
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert [(row.line, row.value["Count"]) for row in read_rows(Path("-"), None)] == [(4, 1), (7, 2)]


@pytest.mark.parametrize(
    ("cell", "schema", "expected"),
    [
        (42, {}, 42),
        (42, TEXT, "42"),
        (123456789012345, TEXT, "123456789012345"),
        (1.234, NUMBER, 1.234),
        (0.1 + 0.2, TEXT, "0.3"),
        (3.0000000000000004, INTEGER, 3),
        ("007", {}, "007"),
        (" card ", TEXT, "card"),
        ("1250,50", NUMBER, 1250.5),
        (Cell(2134, "00000"), TEXT, "02134"),
        (Cell(2134, "00000"), {}, "02134"),
        (Cell(2134, "00000"), INTEGER, 2134),
        (Cell(0.15, "0.00%"), NUMBER, 0.15),
        (Cell(5, "#,##0.00"), TEXT, "5"),
        (False, {}, False),
        (True, TEXT, "TRUE"),
        (0, {"type": "boolean"}, False),
        (Cell(46387, DAY), DATE, "2026-12-31"),
        (Cell(46387.5, f"{DAY} hh:mm"), {}, "2026-12-31T12:00:00"),
        (Cell(0.375, "hh:mm"), {}, "09:00:00"),
        (Cell(46387.5, DAY), {"format": "date-time"}, "2026-12-31T12:00:00"),
        (Cell(46387, DAY), {"format": "date-time"}, "2026-12-31T00:00:00"),
        (Cell(1.5, "[h]:mm"), {}, "36:00:00"),
        (Cell(1.5, "[h]:mm"), {"format": "duration"}, "PT36H0M0S"),
        (Cell(0, formula="1-1"), {}, 0),
        (Cell("", type="str", formula='""'), TEXT, ""),
    ],
)
def test_a_sheets_cell_arrives_intact(read_cell, cell, schema, expected):
    value = read_cell(cell, schema).value["x"]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("cell", "schema", "cause"),
    [
        (Cell("#DIV/0!", type="e"), {}, "the error #DIV/0!"),
        (Cell(formula="1+1"), NUMBER, "a formula with no saved result"),
        (4111111111111110, TEXT, "keeps only 15 digits"),
        (1.234, INTEGER, "has a fraction"),
        (True, INTEGER, "Write a whole number"),
        ("1.234", NUMBER, "thousands or decimals"),
        (Cell(1234567, "000-00-0000"), TEXT, "in the format 000-00-0000"),
        (Cell(46387, DAY), NUMBER, "Write a number"),
        (46387, DATE, "count of days"),
        (Cell(46387.5, DAY), DATE, "its time would be lost"),
        (Cell(-3, DAY), {}, "before March 1900"),
        (Cell(1.5, "hh:mm"), {}, "before March 1900"),
    ],
)
def test_a_sheets_cell_that_would_change_is_refused(read_cell, cell, schema, cause):
    message = str(read_cell(cell, schema).error)
    assert message.startswith("line 2: column 'x' holds")
    assert cause in message


def test_the_workbooks_own_settings_apply(read_cell):
    assert read_cell(Cell(44925, DAY), DATE, '<workbookPr date1904="1"/>').value["x"] == "2026-12-31"
    placeholder = read_cell(Cell(0, formula="1+1"), NUMBER, '<calcPr fullCalcOnLoad="1"/>')
    assert "no saved result" in str(placeholder.error)


def test_a_cell_that_is_merged_with_the_one_above_is_not_taken_for_empty(read):
    first, second = read(workbook(Data=Sheet([["text", "count"], ["a", 5], ["b"]], merged="B2:B3")))
    assert first.value == {"text": "a", "count": 5}
    assert str(second.error).startswith("line 3: column 'count' is merged")


def test_one_of_several_sheets_with_rows_must_be_chosen(read):
    data = workbook(May=[["text"], ["old"]], June=TABLE)
    with pytest.raises(InvalidInput, match=r"May.*June.*--sheet"):
        read(data)
    with pytest.raises(InvalidInput, match=r"no sheet 'July'.*June"):
        read(data, sheet="July")
    assert [row.value for row in read(data, sheet="June")] == CLEAN


def test_a_sheet_past_the_row_limit_is_refused(read):
    with pytest.raises(InvalidInput, match="1,000,000 rows") as caught:
        read(workbook(Data={1: ["text"], 1_000_002: ["a"]}))
    assert caught.value.code == "too_large"


def test_a_sheet_past_the_cell_limit_is_refused():
    data = workbook(Data={1: ["text"], 100_000: [*[None] * 25, "a"]})
    with pytest.raises(InvalidInput, match="2,000,000 cells") as caught:
        read_workbook(data, RowSchema.of(None), None, max_bytes=MAX_FILE_BYTES, max_rows=MAX_ROWS, max_cells=2_000_000)
    assert caught.value.code == "too_large"


def test_a_small_file_that_unpacks_past_the_size_limit_is_refused():
    data = workbook(Data=[["text"], ["x" * 2**20]])
    with pytest.raises(InvalidInput, match="unpacks to more than the limit of 1 MiB"):
        read_workbook(data, RowSchema.of(None), None, max_bytes=2**20, max_rows=MAX_ROWS)


def test_a_damaged_workbook_is_refused(read):
    data = workbook(Data=TABLE)
    for damaged in (data[:-30], data[:100] + bytes(20) + data[120:]):
        with pytest.raises(InvalidInput, match=r"cannot be read as \.xlsx"):
            read(damaged)
