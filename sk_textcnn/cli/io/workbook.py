"""The reader of Excel and OpenDocument workbooks. Cells hold the stored, unformatted values."""

import io
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile, is_zipfile

from sk_textcnn.cli.io import source as tables
from sk_textcnn.cli.io.source import InputFile, Row, Table, TypedCell, has_names, normalize_name
from sk_textcnn.utils import import_extra
from sk_textcnn.utils.files import expand_path

MAX_UNPACKED_BYTES = 2**32
MAX_EMPTY_CELLS = 2**20

_ARCHIVE_ERRORS = (EOFError, KeyError, RuntimeError, ElementTree.ParseError, BadZipFile, zlib.error)
_NONEMPTY_CELL = re.compile(rb""" r=["']([A-Z]+)(\d+)[^>]*+(?<!/)>\s*<(?!/)""")
# A formula cell whose <v> is absent, empty or 0. With t="str", an empty <v> is a cached "".
_FORMULA_CELL = re.compile(
    rb""" r=["']([A-Z]+)(\d+)([^>]*t=.str)?+[^>]*+>\s*<[\w:]*f\b[^<]*(?:</[\w:]*f>\s*)?"""
    rb"(?(3)|(?:<[\w:]*v\b[^>]*>(0)?(?:</[\w:]*v>)?\s*)?)</[\w:]*c>"
)


def read_workbook(source: InputFile, required: Sequence[str]) -> Table:
    calamine = import_extra("python_calamine", extra="tables")
    with expand_path(source.path).open("rb") as file:
        try:
            archive = ZipFile(file) if is_zipfile(file) else ZipFile(io.BytesIO(), "w")  # For .xls.
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise source.make_error("the workbook exceeds 4 GiB unpacked. Save it as CSV.")
            file.seek(0)
            book = calamine.CalamineWorkbook.from_filelike(file)
            sheets, uncached, is_ods = {}, {}, "content.xml" in archive.namelist()
            for title in _select_titles(source, book):
                uncached[title] = _scan_sheet(source, archive, title)
                sheets[title] = _read_rows(source, book, title, is_ods)
        except (calamine.CalamineError, *_ARCHIVE_ERRORS) as error:
            raise source.make_error(
                "this is damaged, locked with a password, or not an .xlsx workbook "
                f"({error!s:.100}). Save it as CSV UTF-8, or again as .xlsx."
            ) from None
    title = _select_sheet(source, sheets, required)
    if len(book.sheet_names) > 1:  # Name the sheet in error messages.
        source = replace(source, options=replace(source.options, sheet=title))
    columns, rows = tables.split_header(source, sheets[title], required)
    header_line = next((line for line, cells in sheets[title] if cells is columns), 0)
    for line, index in uncached[title]:
        if line > header_line and index < len(columns) and has_names(required, [columns[index]]):
            message = f"the formula in column {columns[index]!r} has no cached result."
            raise source.make_error(f"{message} Recalculate and save the workbook in Excel.", line)
    return Table(source, columns, tables.pad_blocks(tables.to_blocks(rows), columns))


def _scan_sheet(source: InputFile, archive: ZipFile, title: str) -> list[tuple[int, int]]:
    """Return the (row, column) of each formula without a result. Reject a too sparse .xlsx."""
    if "xl/workbook.xml" not in archive.namelist():
        return []
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    sheet = {sheet.get("name"): sheet for sheet in workbook.iterfind(".//{*}sheet")}[title]
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.get("Target", "") for link in relationships}
    target = next(targets[value] for key, value in sheet.items() if key.endswith("}id"))
    part = archive.getinfo(target[1:] if target.startswith("/") else f"xl/{target}")
    # XlsxWriter stores 0 for every formula, and sets this flag.
    is_stale = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    last_rows, uncached = {b"A": b"1"}, []
    with archive.open(part) as xml:
        while block := xml.read(2**22) + xml.readline(2**10):
            last_rows.update(_NONEMPTY_CELL.findall(block))
            for column, row, _, zero in _FORMULA_CELL.findall(block):
                if is_stale or not zero:
                    uncached.append((int(row), _parse_column(column) - 1))
    last_row, last_column = max(map(int, last_rows.values())), max(last_rows, key=_parse_column)
    if _parse_column(last_column) * last_row > MAX_EMPTY_CELLS + part.file_size:
        raise source.make_error(
            f"sheet {title!r} is nearly empty, yet extends to column {last_column.decode()} and "
            f"row {last_row:,}. Delete the stray cell there, or choose another with --sheet."
        )
    return uncached


def _parse_column(letters: bytes) -> int:
    return sum((letter - 64) * 26**exponent for exponent, letter in enumerate(letters[::-1]))


def _select_titles(source: InputFile, book: Any) -> list[str]:
    titles = book.sheet_names
    if not (requested := source.options.sheet):
        sheets = book.sheets_metadata
        return [sheet.name for sheet in sheets if str(sheet.visible).endswith("Visible")] or titles
    for keys in list(map(normalize_name, titles)), [str(n + 1) for n in range(len(titles))]:
        if normalize_name(requested) in keys:
            return [titles[keys.index(normalize_name(requested))]]
    raise source.make_error(f"there is no sheet {requested!r}; the sheets are {titles!r:.300}.")


def _select_sheet(source: InputFile, sheets: dict[str, list[Row]], required: Sequence[str]) -> str:
    def has_header(title: str) -> bool:
        head = sheets[title][: tables.HEADER_SEARCH_ROWS]
        return any(source.options.no_header or has_names(cells, required) for _, cells in head)

    if len(matching := list(filter(has_header, sheets))) > 1:
        raise source.make_error(
            f"several sheets match: {matching!r:.300}. Choose one with --sheet."
        )
    # If no sheet matches, take the largest, for the caller's error to list its columns.
    return matching[0] if matching else max(sheets, key=lambda title: len(sheets[title]))


def _read_rows(source: InputFile, book: Any, title: str, is_ods: bool) -> list[Row]:
    """Return the rows from the first non-blank one. A vertically merged cell fills its rows."""
    sheet = book.get_sheet_by_name(title, load_merged_cells=not is_ods)
    rows: list[list[str]] = []
    try:
        values = sheet.iter_rows(preserve_errors=True) if sheet.start else ()
        rows.extend([""] * sheet.start[1] + list(map(_convert_value, row)) for row in values)
    except OverflowError as error:
        message = f"a duration in sheet {title!r} is too large ({error}). Format it as a number."
        raise source.make_error(message, len(rows) + 1) from None
    for (top, column), (bottom, right) in () if is_ods else sheet.merged_cell_ranges:
        for row in filter(any, rows[top + 1 : bottom + 1]) if column == right else ():
            row[column : column + 1] = rows[top][column : column + 1]
    return list(dropwhile(lambda row: tables.is_blank(row[1]), enumerate(rows, 1)))


def _convert_value(value: Any) -> str:
    if isinstance(value, bool):
        return TypedCell.from_value(value, str(value).upper())
    return tables.to_cell(getattr(value, "value", value))  # An error's value is text, such as #N/A.
