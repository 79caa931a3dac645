"""A number or a date is read where it has one reading, and is otherwise refused with the cause and the fix."""

import csv
import json

import pytest

from rolemesh.rows import read_rows

INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}
DATE, MOMENT, TIME = ({"type": "string", "format": name} for name in ("date", "date-time", "time"))


@pytest.fixture
def read(tmp_path):
    """Reads one column, and gives each cell's value or the message of its refusal. No delimiter means JSON Lines."""

    def read_column(cells, schema, delimiter=";", name="x", price="1"):
        path = tmp_path / "rows"
        with path.open("w", encoding="utf-8", newline="") as file:
            if delimiter:
                csv.writer(file, delimiter=delimiter).writerows([["price", name], *([price, cell] for cell in cells)])
            else:
                file.writelines(json.dumps({name: cell}) + "\n" for cell in cells)
        rows = read_rows(path, {"properties": {"price": NUMBER, name: schema}})
        return [str(row.error) if row.error else row.value.get(name) for row in rows]

    return read_column


@pytest.mark.parametrize("delimiter", [";", ",", "\t", None])
@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (NUMBER, {"1250,50": 1250.5, "1.250,5": 1250.5, "1\u00a0250,5": 1250.5, "0,125": 0.125, "1,5E+03": 1500}),
        (NUMBER, {"1,250.50": 1250.5, "1'250.5": 1250.5, "12,34,567": 1234567, "１２．５": 12.5, "1,234": 1234}),
        (NUMBER, {"\u22125": -5, "(5.5)": -5.5, "5-": -5, "+5": 5}),
        (NUMBER, {"$1,200.50": 1200.5, "-$3": -3, "($3)": -3, "$ (3)": -3}),
        (INTEGER, {"1.234.567": 1234567, "12 000": 12000, "3,00": 3, "1,2e4": 12000}),
        (DATE, {"31.12.2026": "2026-12-31", "01.02.2026": "2026-02-01", "5.5.2026 00:00": "2026-05-05"}),
        (DATE, {"12/31/2026": "2026-12-31", "1/2/2026": "2026-01-02", "2026/3/4": "2026-03-04", "": None}),
        (DATE, {"4 Mar 2026": "2026-03-04", "March 4th, 2026": "2026-03-04", "2026年3月4日": "2026-03-04"}),
        (MOMENT, {"2026-12-31 09:30:00.25+0530": "2026-12-31T09:30:00.25+05:30"}),
        (MOMENT, {"12/31/2026 12:05 AM UTC": "2026-12-31T00:05:00Z"}),
        (MOMENT, {"31.12.2026 09:30": "2026-12-31T09:30:00", "2026-12-31T09:30:00": "2026-12-31T09:30:00"}),
        (TIME, {"9:30 pm -05": "21:30:00-05:00", "09:30": "09:30:00"}),
        ({"anyOf": [DATE, {"type": "null"}]}, {"31.12.2026": "2026-12-31"}),
        ({"anyOf": [DATE, {"type": "string"}]}, {"31.12.2026": "31.12.2026", "soon": "soon"}),
        ({"enum": ["card", "fee", "Fee"]}, {"Card.": "card", "ｃａｒｄ": "card", "FEE": "FEE"}),
    ],
)
def test_a_number_or_date_with_one_reading_is_read(read, schema, expected, delimiter):
    cells = {cell: value for cell, value in expected.items() if cell or delimiter}
    assert read(cells, schema, delimiter) == list(cells.values())


@pytest.mark.parametrize(
    ("delimiter", "schema", "cells", "cause_and_fix"),
    [
        (";", NUMBER, ["1.234"], "thousands or decimals. Write 1234 or 1.2340"),
        (";", INTEGER, ["1,000"], "thousands or decimals. Write 1000 or 1"),
        (",", NUMBER, ["1,234"], "thousands or decimals"),
        (",", NUMBER, ["1.234", "1,5"], "thousands or decimals"),
        (",", INTEGER, ["1.500"], "thousands or decimals"),
        (";", NUMBER, ["1,234", "1,5", "1.5"], "thousands or decimals"),
        (";", NUMBER, ["1,23,4"], "Write a number"),
        (";", NUMBER, ["31.12.2026"], "Write a number"),
        (";", NUMBER, ["-5-"], "Write a number"),
        (";", NUMBER, ["10²"], "Write the number alone"),
        (";", NUMBER, ["15%"], "without '%' it could mean something else"),
        (";", NUMBER, ["$5", "€5"], "without '$'"),
        (";", INTEGER, ["1,5"], "has a fraction"),
        (";", INTEGER, ["1,23457E+15"], "may have lost its last digits"),
        (";", DATE, ["01/02/2026"], "day or the month may come first. Write 2026-02-01 or 2026-01-02"),
        (",", DATE, ["01.02.2026"], "day or the month"),
        (";", DATE, ["01/02/2026", "31/01/2026", "01/31/2026"], "day or the month"),
        (";", DATE, ["31.12.26"], "does not say its century. Write it like 2026-12-31"),
        (";", DATE, ["31.02.2026"], "is not a date"),
        (";", DATE, ["46387"], "count of days"),
        (";", DATE, ["2026-12-31 09:30"], "its time would be lost"),
    ],
)
def test_a_number_or_date_without_one_reading_is_refused(read, delimiter, schema, cells, cause_and_fix):
    message = read(cells, schema, delimiter)[0]
    assert message.startswith(f"line 2: column 'x' holds {cells[0]!r}, ")
    assert cause_and_fix in message


def test_the_rest_of_the_file_settles_a_cell_with_two_readings(read):
    assert read(["1.234", "1,234"], NUMBER, price="0,5") == [1234, 1.234]
    assert read(["1.234", "2.5"], NUMBER, price="0,5") == [1.234, 2.5]
    assert read(["1.234"], NUMBER, ",") == [1.234]
    assert read(["1,234"], INTEGER, ",") == [1234]
    assert read(["01.02.2026"], DATE, ";") == ["2026-02-01"]


def test_a_unit_is_dropped_only_if_the_columns_name_has_it(read):
    assert read(["2 kg"], NUMBER, name="Weight (kg)") == [2]
    assert read(["15%"], NUMBER, name="discount_percent") == [15]
    assert "without 'g'" in read(["2 g"], NUMBER, name="weight_kg")[0]
    assert "without '€'" in read(["2 €"], NUMBER, name="total_usd")[0]


def test_json_text_keeps_its_leading_zeros_for_the_schema_to_refuse(read):
    assert read(["02134", "03"], INTEGER, None) == ["02134", 3]


def test_json_text_stays_text_where_the_schema_may_allow_it(read):
    assert read(["5"], {"anyOf": [INTEGER, {}]}, None) == ["5"]
    assert read(["5"], {"type": ["integer", "string"]}, None) == ["5"]
