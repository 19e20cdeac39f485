"""The CSV and TSV reader. Cells keep their text, without type conversion."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, count, islice
from typing import Any

from sk_textcnn.cli.io import source as tables
from sk_textcnn.cli.io.source import Block, InputFile, Table, has_names, is_blank

SAMPLE_ROWS, MIN_SAMPLE_ROWS = 1000, 20  # The sample size of ``StrayQuoteDetector``.
MAX_PATTERN_LENGTH = 100  # A pattern is a cell's text after ``_mask_numbers``.

_DELIMITERS = ",\t;|"
_LINE_END = re.compile(r"[\r\n]")
_TOKEN = re.compile(r"\w+")
# The csv module ends a row at any carriage return, so a surrogate replaces those inside a line.
_INNER_CR, _ESCAPED_CR = re.compile(r"(?<!\r)\r++(?=[^\n])"), "\udc0d"


class StrayQuoteDetector:
    """Detects rows that a pair of stray quotes has merged into one cell, which is valid CSV."""

    def __init__(self, rows: list[list[str]], width: int, dialect: Any) -> None:
        self.delimiter, self.skips_spaces = dialect.delimiter, dialect.skipinitialspace
        self.n_rows = len(rows)
        self.patterns: list[set[str]] = [set() for _ in range(width)]  # For each column.
        for cells in rows:
            for patterns, cell in zip(self.patterns, cells, strict=False):
                if len(cell) <= MAX_PATTERN_LENGTH and cell.strip():
                    patterns.add(_mask_numbers(cell))

    def contains_rows(self, column: int, cell: str) -> bool:
        lines = [line for line in _LINE_END.split(cell) if line.strip()]
        if len(lines) < 2 or self.delimiter not in cell:
            return False
        # Parse the lines as if the quotes were text, and collect the cells of the other columns.
        rows = [line.split(self.delimiter) for line in lines]
        rows[0] = [""] * column + rows[0]
        rows[-1] += [""] * (len(self.patterns) - 1 - column)
        complete = [row for row in rows if len(row) == len(self.patterns)]
        others = [[(i, x) for i, x in enumerate(row) if i != column and x] for row in complete]
        n_matches = sum(any(_mask_numbers(x) in self.patterns[i] for i, x in row) for row in others)
        if 2 * n_matches > len(rows) - others.count([]):
            return True
        # Without a categorical column, the number of cells is the only evidence.
        sizes = [len(patterns) for index, patterns in enumerate(self.patterns) if index != column]
        is_categorical = any(0 < size <= self.n_rows / 2 for size in sizes)
        has_categories = self.n_rows >= MIN_SAMPLE_ROWS and is_categorical
        is_prose = not self.skips_spaces and f"{self.delimiter} " in cell
        return len(complete) == len(rows) and not is_prose and not has_categories


def has_column(line: str, column: str) -> bool:
    return any(has_names(_parse_row([line], delimiter), [column]) for delimiter in _DELIMITERS)


def read_delimited(source: InputFile, chunks: Iterator[str], required: Sequence[str]) -> Table:
    """Read a table whose header is the first row with the ``required`` column names."""
    csv.field_size_limit(tables.MAX_LINE_LENGTH)
    lines = tables.iter_lines(map(_escape_carriage_returns, chunks))
    head = list(islice(lines, tables.HEADER_SEARCH_ROWS))
    start, delimiter = _detect_layout(source, head, required)
    first_cells = _parse_row(head[start:], delimiter, skip_spaces=False)
    reader = csv.reader(
        chain(head[start:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if source.options.quotes is False else csv.QUOTE_MINIMAL,
        skipinitialspace=any(cell.startswith(" ") for cell in first_cells[1:]),
        strict=True,
    )
    title_rows = enumerate((_parse_row([line], delimiter) for line in head[:start]), 1)
    rows = ((block.lines[0], block.rows[0]) for block in _read_blocks(source, reader, start, 1))
    columns, body = tables.split_header(source, chain(title_rows, rows), required)
    first_rows = list(islice(body, SAMPLE_ROWS))
    detector = StrayQuoteDetector([cells for _, cells in first_rows], len(columns), reader.dialect)
    other_blocks = _read_blocks(source, reader, start, tables.BLOCK_ROWS)
    blocks = chain(tables.to_blocks(first_rows), other_blocks)
    checked_blocks = (_check_block(source, block, columns, detector) for block in blocks)
    return Table(source, columns, tables.pad_blocks(checked_blocks, columns))


def _mask_numbers(cell: str) -> str:
    """Replace each token that has digits, so that all ids, dates or amounts share a pattern."""
    return _TOKEN.sub(lambda token: token[0] if token[0].isalpha() else "0", cell.strip())


def _escape_carriage_returns(chunk: str) -> str:
    has_bare_cr = "\r" in chunk and chunk.count("\r") > chunk.count("\r\n")
    return _INNER_CR.sub(lambda run: _ESCAPED_CR * len(run[0]), chunk) if has_bare_cr else chunk


def _detect_layout(source: InputFile, head: list[str], required: Sequence[str]) -> tuple[int, str]:
    """Return the number of lines above the header, and its delimiter."""
    options = source.options
    is_tsv = options.format == "tsv" or source.suffix in (".tsv", ".tab")
    delimiters = options.delimiter or ("\t" if is_tsv else ",") + _DELIMITERS
    if options.no_header:  # Try tabs first: every text may have a comma, but hardly a tab.
        consistent = (each for each in "\t" + delimiters if _has_constant_width(head, each))
        return 0, options.delimiter or next(consistent, delimiters[0])
    for start in range(len(head)):
        rows = {delimiter: _parse_row(head[start:], delimiter) for delimiter in delimiters}
        if matching := [delimiter for delimiter in rows if has_names(rows[delimiter], required)]:
            return start, max(matching, key=lambda delimiter: len(rows[delimiter]))
    return 0, max(delimiters, key=lambda delimiter: len(_parse_row(head, delimiter)))


def _has_constant_width(lines: list[str], delimiter: str) -> bool:
    try:
        widths = [len(row) for row in csv.reader(lines, delimiter=delimiter) if not is_blank(row)]
    except csv.Error:
        return False
    widths = widths[: tables.HEADER_SEARCH_ROWS // 2]  # The last row may be incomplete.
    return len(set(widths)) == 1 and widths[0] > 1


def _parse_row(lines: list[str], delimiter: str, skip_spaces: bool = True) -> list[str]:
    """Return the first non-blank row of ``lines``, or no cells if it is invalid."""
    nonblank = (line for line in lines if line.strip(f"{_DELIMITERS} \r\n"))
    try:
        return next(csv.reader(nonblank, delimiter=delimiter, skipinitialspace=skip_spaces), [])
    except csv.Error:
        return []


def _read_blocks(source: InputFile, reader: Any, line_offset: int, size: int) -> Iterator[Block]:
    def get_start_lines() -> list[int]:  # The first line of each of the rows, and of the next row.
        return list(accumulate((1 + "".join(row).count("\n") for row in rows), initial=start))

    while True:
        start = line_offset + reader.line_num + 1
        rows: list[list[str]] = []
        try:
            rows.extend(islice(reader, size))
        except csv.Error:
            raise source.make_error(
                "a cell opens a quotation mark that doesn't close at its end. Quote the whole cell "
                "and double the quotes inside it, or add --no-quotes if this file has no quoting.",
                get_start_lines()[-1],
            ) from None
        if not rows:
            return
        lines = range(start, line_offset + reader.line_num + 1)
        yield Block(lines if len(lines) == len(rows) else get_start_lines()[:-1], rows)


def _check_block(
    source: InputFile, block: Block, columns: list[str], detector: StrayQuoteDetector
) -> Block:
    """Check the quoting and the widths, and restore the escaped carriage returns."""
    lines, rows = block
    text = "".join(map("".join, rows))
    if _ESCAPED_CR in text:
        rows = [[cell.replace(_ESCAPED_CR, "\r") for cell in cells] for cells in rows]
    if source.options.quotes is None and "\n" in text:
        for line, cells in zip(lines, rows, strict=True):
            if _LINE_END.search("".join(cells)) and any(
                map(detector.contains_rows, count(), cells)
            ):
                raise source.make_error(
                    "a quotation mark opens a cell that spans the next lines, which look like "
                    "rows. Close or double it, or add --no-quotes if this file has no quoting. If "
                    "the cell does contain those lines, add --quotes.",
                    line,
                )
    if set(map(len, rows)) != {width := len(columns)}:
        n_named = tables.count_to_last_name(columns)  # A row may omit the unnamed last columns.
        for line, cells in zip(lines, rows, strict=True):
            if not is_blank(cells if len(cells) < n_named else cells[width:]):
                raise source.make_error(
                    f"the {'first row' if source.options.no_header else 'header'} has {width} "
                    f"cells, but this row has {len(cells)}. Give each row a cell for each column, "
                    f"and quote a text that contains {detector.delimiter!r}, or give --delimiter.",
                    line,
                )
    return Block(lines, rows)
