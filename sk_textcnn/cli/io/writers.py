"""Checks of output paths, and CSV and workbook writers that prevent formula injection."""

import datetime
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

from sk_textcnn.cli.io import FORMAT_BY_SUFFIX
from sk_textcnn.utils import import_extra
from sk_textcnn.utils.files import AnyPath, atomic_write, check_writable, expand_path

TEXT_OUTPUT: Any = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
MAX_SHEET_ROWS, MAX_CELL_LENGTH = 2**20, 2**15 - 1  # Excel's limits.

_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")
_UNSAFE_PREFIXES = frozenset([*_FORMULA_PREFIXES, *filter(str.isspace, map(chr, range(0x3001)))])
_UNSAFE_CELL = re.compile(f"\0[{re.escape(''.join(_UNSAFE_PREFIXES))}]")
_SIGNED_NUMBER = re.compile(
    r"""[-+] [$€£¥]? (\d{1,3} ([,.'\ \u00a0\u202f]\d{3} | ,\d\d(?=,))+ | \d*+)  # 1,234 or 1,23,456
    ([.,]\d++)? ((?<=\d) (e[-+]?\d++)? %?)?""",
    re.IGNORECASE | re.VERBOSE,
)
# The characters that XML can't contain, and text that would be read as their escape sequence.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

Columns = Sequence[Sequence[str]]
Writer = Callable[[Columns], None]


def check_output(output: str | None, inputs: Iterable[AnyPath | None]) -> None:
    """Check that ``output``, or else standard output, is writable and is none of ``inputs``."""
    if output:
        check_writable(output)
    if not (output_id := _get_file_id(output or "-", sys.stdout)):
        return
    for name in filter(None, inputs):
        for path in expand_path(name).rglob("*") if expand_path(name).is_dir() else [name]:
            if _get_file_id(path, sys.stdin) == output_id:
                name = "standard input's file" if path == "-" else path
                raise ValueError(f"The output would overwrite {name}, an input. Use another name.")


def check_table_path(path: str | None) -> None:
    suffix = Path(path or "").suffix.lower()
    if suffix == ".xlsx":
        import_extra("openpyxl", extra="tables")
    elif suffix in FORMAT_BY_SUFFIX and suffix != ".csv":
        raise ValueError(f"The output is CSV or .xlsx; got {path}. End the name in .csv.")


def check_plot_path(path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise ValueError(f"--plot must end in .png, .svg, .pdf or .jpg; got {path!r}.")
    import_extra("matplotlib", extra="plot").use("agg")  # A backend that opens no window.


def write_plot(figure: Any, path: str) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:], dpi=150)


@contextmanager
def open_writer(path: str | None, header: list[str]) -> Iterator[Writer]:
    """Open a function that appends rows, given as columns, to ``path`` or standard output."""
    is_workbook = path and Path(path).suffix.lower() == ".xlsx"
    with _open_workbook(path) if path and is_workbook else _open_csv(path) as write_columns:
        # The header is deferred, so that a command that fails on its first batch prints nothing.
        pending = [[[name] for name in header]]

        def write_batch(columns: Columns) -> None:
            for batch in [*pending, columns]:
                write_columns(batch)
            pending.clear()

        yield write_batch
        write_batch([])


def _get_file_id(path: AnyPath, stream: Any) -> tuple[int, int] | None:
    """Return the device and inode of a regular file. The path "-" stands for ``stream``."""
    with suppress(AttributeError, OSError):
        status = os.fstat(stream.fileno()) if path == "-" else expand_path(path).stat()
        return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return None


@contextmanager
def _open_csv(path: str | None) -> Iterator[Writer]:
    with atomic_write(path, "t", **TEXT_OUTPUT) if path else nullcontext(sys.stdout) as stream:

        def write_columns(columns: Columns) -> None:
            # csv.writer loops over the characters, which takes longer than predicting.
            lines = map(",".join, zip(*map(_escape_column, columns), strict=True))
            stream.write("\r\n".join([*lines, ""]))
            stream.flush()

        yield write_columns


def _escape_column(cells: Sequence[str]) -> Sequence[str]:
    """Escape formulas and add CSV quoting. One scan of the joined cells rules out each step."""
    joined = "\0" + "\0".join(cells)
    if _UNSAFE_CELL.search(joined):
        cells = [_escape_formula(cell) if cell[:1] in _UNSAFE_PREFIXES else cell for cell in cells]
    if not any(character in joined for character in ',"\r\n'):
        return cells
    return [
        '"' + x.replace('"', '""') + '"' if "," in x or '"' in x or "\n" in x or "\r" in x else x
        for x in cells
    ]


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe, which keeps a spreadsheet from evaluating the cell."""
    text = cell.strip()
    is_formula = text.startswith(_FORMULA_PREFIXES) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{cell}" if is_formula else cell


@contextmanager
def _open_workbook(path: str) -> Iterator[Writer]:
    openpyxl = import_extra("openpyxl", extra="tables")
    book, n_rows = openpyxl.Workbook(write_only=True), 0
    sheet = book.create_sheet("Predictions")

    def convert_cell(cell: str) -> Any:
        value = getattr(cell, "value", None)
        if isinstance(value, bool) or _is_excel_time(value):
            return value
        escaped = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", cell)
        if len(escaped) > MAX_CELL_LENGTH or n_rows > MAX_SHEET_ROWS:
            raise ValueError(
                f"{path}, row {n_rows:,}: a sheet holds at most {MAX_SHEET_ROWS:,} rows, and a "
                f"cell {MAX_CELL_LENGTH:,} characters. Write a .csv instead."
            )
        # Numbers are passed as text too, since openpyxl would drop the 17th digit.
        converted = openpyxl.cell.WriteOnlyCell(sheet, escaped)
        is_number = isinstance(value, Real | Decimal) and Decimal(cell).is_finite()
        is_exact = is_number and Decimal(cell) == Decimal(repr(float(cell)))
        converted.data_type = "n" if is_exact else "s"
        return converted if cell else None

    def write_columns(columns: Columns) -> None:
        nonlocal n_rows
        for row in zip(*columns, strict=True):
            n_rows += 1
            sheet.append(list(map(convert_cell, row)))

    with atomic_write(path) as file:
        try:
            yield write_columns
            book.save(file)
        finally:
            if not sheet.closed:  # Delete the temporary file in which openpyxl buffers the rows.
                sheet.close()
                sheet._writer.cleanup()


def _is_excel_time(value: Any) -> bool:
    """Excel has no time zones, no precision below a millisecond, and no year before 1900."""
    if not isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return False
    is_too_fine = getattr(value, "microsecond", 0) % 1000 or getattr(value, "nanosecond", 0)
    return not (
        is_too_fine or getattr(value, "tzinfo", None) or getattr(value, "year", 1900) < 1900
    )
