"""This module reads the details of .xlsx cells that our spreadsheet library, python-calamine, does not report.

Without it, a postcode in the format `00000` would lose its zeros, a formula that was never calculated would read as
blank or 0, and a date before 1900 would read as a time of day.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from rolemesh.rows.cells.sheet_cell import shows_leading_zeros

_REFERENCE = re.compile(r"([A-Z]{1,3})[0-9]+")


@dataclass(frozen=True, slots=True)
class CellDetails:
    """What the XML says about one cell beyond its value."""

    padding: str = ""
    """The cell's number format, if that shows leading zeros."""
    is_uncalculated: bool = False
    is_negative: bool = False


def read_details(archive: ZipFile, sheet_name: str) -> dict[int, dict[int, CellDetails]]:
    """The cells that have any such details, by row and column from 0."""
    book_path = _related(archive, "")["officeDocument"]
    book = fromstring(archive.read(book_path))
    parts = _related(archive, book_path)
    sheet = {each.get("name"): each for each in book.iterfind("{*}sheets/{*}sheet")}[sheet_name]
    sheet_id = {key.rpartition("}")[2]: value for key, value in sheet.attrib.items()}["id"]
    paddings = _paddings(fromstring(archive.read(parts["styles"]))) if "styles" in parts else {}
    # Libraries that write formulas store 0 or nothing as their result, and ask the spreadsheet to calculate on opening.
    is_never_calculated = any(each.get("fullCalcOnLoad") in ("1", "true") for each in book.iterfind("{*}calcPr"))

    found: dict[int, dict[int, CellDetails]] = {}
    for row, column, cell in _cells(archive, parts[sheet_id]):
        namespace = cell.tag.removesuffix("c")
        stored = cell.findtext(f"{namespace}v") or ""
        lacks_result = (not stored and cell.get("t") not in ("str", "inlineStr")) or (
            stored == "0" and is_never_calculated
        )
        is_uncalculated = lacks_result and cell.find(f"{namespace}f") is not None
        padding = paddings.get(cell.get("s", "0"), "")
        if padding or is_uncalculated or stored.startswith("-"):
            found.setdefault(row, {})[column] = CellDetails(padding, is_uncalculated, stored.startswith("-"))
    return found


def _related(archive: ZipFile, path: str) -> dict[str, str]:
    """The paths of the parts that a part refers to, by their id and also by their type."""
    folder, name = posixpath.split(path)
    paths = {}
    for link in fromstring(archive.read(posixpath.join(folder, "_rels", f"{name}.rels"))):
        target = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
        paths[link.attrib["Id"]] = target
        paths[posixpath.basename(link.attrib["Type"])] = target
    return paths


def _paddings(styles: Element) -> dict[str, str]:
    """The number formats that show leading zeros, by the index of the style. No built-in format does."""
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    used = (codes.get(style.get("numFmtId"), "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(index): code for index, code in enumerate(used) if shows_leading_zeros(code)}


def _cells(archive: ZipFile, path: str) -> Iterator[tuple[int, int, Element]]:
    """A row or cell that does not state its position follows the one before it."""
    row = -1
    with archive.open(path) as file:
        for _, element in iterparse(file):
            if element.tag.endswith("}row"):
                row = int(element.get("r", row + 2)) - 1
                column = -1
                for cell in element:
                    reference = _REFERENCE.fullmatch(cell.get("r", ""))
                    column = _column_index(reference[1]) if reference else column + 1
                    yield row, column, cell
                element.clear()


def _column_index(letters: str) -> int:
    number = 0
    for letter in letters:
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1
