"""Writes small .xlsx files, with the XML that spreadsheets use for each kind of cell."""

import io
import zipfile
from dataclasses import dataclass
from xml.sax.saxutils import escape, quoteattr

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


@dataclass
class Cell:
    stored: object = ""
    format: str = "General"
    type: str = "n"
    formula: str = ""


@dataclass
class Sheet:
    rows: list | dict
    """A list, or rows by their number."""
    merged: str = ""
    state: str = "visible"


def workbook(settings="", **sheets):
    """`settings` is XML for the workbook's own part. Each sheet is a Sheet, or only its rows."""
    sheets = {name: sheet if isinstance(sheet, Sheet) else Sheet(sheet) for name, sheet in sheets.items()}
    formats = ["General"]
    parts = {f"xl/worksheets/{name}.xml": _sheet(sheet, formats) for name, sheet in sheets.items()}
    listed = "".join(
        f'<sheet name="{name}" sheetId="{number}" state="{sheet.state}" r:id="{name}"/>'
        for number, (name, sheet) in enumerate(sheets.items(), 1)
    )
    codes = "".join(f'<numFmt numFmtId="{164 + at}" formatCode={quoteattr(code)}/>' for at, code in enumerate(formats))
    styles = "".join(f'<xf numFmtId="{164 + at}"/>' for at in range(len(formats)))
    links = [(name, "worksheet", f"worksheets/{name}.xml") for name in sheets]
    parts |= {
        "_rels/.rels": _relations([("book", "officeDocument", "xl/workbook.xml")]),
        "xl/_rels/workbook.xml.rels": _relations([*links, ("style", "styles", "styles.xml")]),
        "xl/workbook.xml": f'<workbook {MAIN} xmlns:r="{RELATIONS}">{settings}<sheets>{listed}</sheets></workbook>',
        "xl/styles.xml": f"<styleSheet {MAIN}><numFmts>{codes}</numFmts><cellXfs>{styles}</cellXfs></styleSheet>",
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, xml in parts.items():
            archive.writestr(zipfile.ZipInfo(path), xml, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def _relations(links):
    each = "".join(f'<Relationship Id="{id}" Type="{RELATIONS}/{kind}" Target="{to}"/>' for id, kind, to in links)
    return f'<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">{each}</Relationships>'


def _sheet(sheet, formats):
    rows = ""
    for number, values in sheet.rows.items() if isinstance(sheet.rows, dict) else enumerate(sheet.rows, 1):
        cells = (_cell(f"{chr(65 + at)}{number}", each, formats) for at, each in enumerate(values) if each is not None)
        rows += f'<row r="{number}">{"".join(cells)}</row>'
    merged = f'<mergeCells><mergeCell ref="{sheet.merged}"/></mergeCells>' if sheet.merged else ""
    return f"<worksheet {MAIN}><sheetData>{rows}</sheetData>{merged}</worksheet>"


def _cell(reference, cell, formats):
    if isinstance(cell, str):
        return f'<c r="{reference}" t="inlineStr"><is><t xml:space="preserve">{escape(cell)}</t></is></c>'
    if not isinstance(cell, Cell):
        cell = Cell(int(cell), type="b") if isinstance(cell, bool) else Cell(cell)
    if cell.format not in formats:
        formats.append(cell.format)
    formula = f"<f>{cell.formula}</f>" if cell.formula else ""
    return f'<c r="{reference}" s="{formats.index(cell.format)}" t="{cell.type}">{formula}<v>{cell.stored}</v></c>'
