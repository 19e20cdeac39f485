"""An input file, its read options, and the ``Table`` of string cells that every reader returns."""

import io
import json
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain, dropwhile, islice
from operator import itemgetter
from pathlib import Path
from statistics import median_low
from typing import IO, Any, NamedTuple, Self

from sk_textcnn.utils.files import expand_path

MAX_LINE_LENGTH = 2**26  # In characters. It also limits a cell.
CHUNK_CHARACTERS = 2**18
BLOCK_ROWS = 128
HEADER_SEARCH_ROWS = 20
FASTTEXT_PREFIX = "__label__"
_BINARY_SUFFIXES = (".numbers", ".gz", ".bz2", ".xz")

Row = tuple[int, list[str]]  # The number of its first line, and its cells.


class Block(NamedTuple):
    """Consecutive rows, validated together because a Python step per row is slow."""

    lines: Sequence[int]
    rows: Sequence[list[str]]


class TypedCell(str):
    """The text of a number, date, boolean, list or dict, with the original in ``value``."""

    value: Any

    @classmethod
    def from_value(cls, value: Any, text: str) -> Self:
        cell = cls(text)
        cell.value = value
        return cell


@dataclass(frozen=True)
class ReadOptions:
    text: tuple[str, ...] = ()
    model_columns: tuple[str, ...] = ()  # The model's feature_names_in_: the default for --text.
    label: str | None = None
    label_separator: str | None = None
    labels_as_typed: bool = False
    format: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    no_header: bool = False
    encoding: str = "utf-8"
    quotes: bool | None = None  # None parses the quoting, and checks for stray quotes.

    @property
    def text_columns(self) -> tuple[str, ...]:
        """The columns to join. If --text names the model's columns, the model's order applies."""
        requested, recorded = self.text, self.model_columns
        is_same = has_names(requested, recorded) and has_names(recorded, requested)
        return (recorded if is_same or not requested else requested) or ("text",)

    @property
    def label_column(self) -> str:
        return self.label or "label"

    @property
    def separator(self) -> str | None:
        return None if self.label_separator in ("none", "") else self.label_separator

    def add_model_columns(self, model: object) -> Self:
        return replace(self, model_columns=tuple(getattr(model, "feature_names_in_", ())))


@dataclass(frozen=True)
class InputFile:
    path: str  # "-" is standard input.
    options: ReadOptions

    def __str__(self) -> str:
        name = "standard input" if self.path == "-" else self.path
        return f"{name}, sheet {self.options.sheet!r}" if self.options.sheet else name

    @property
    def suffix(self) -> str:
        return Path(self.path).suffix.lower()

    @property
    def is_regular_file(self) -> bool:
        return self.path != "-" and expand_path(self.path).is_file()

    def make_error(self, message: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self}{f', line {line}' if line else ''}: {message}")

    @contextmanager
    def open_chunks(self) -> Iterator[Iterator[str]]:
        """Open the decoded text as chunks of whole lines."""
        path, is_stdin = expand_path(self.path), self.path == "-"
        if self.suffix in _BINARY_SUFFIXES or (self.is_regular_file and zipfile.is_zipfile(path)):
            raise self.make_error(
                "this is a workbook or an archive, not text. Save it as CSV UTF-8 or under a name "
                "that ends in .xlsx, or unpack it."
            )
        target = sys.stdin.fileno() if is_stdin else path
        with open(target, encoding=self.options.encoding, newline="", closefd=not is_stdin) as file:
            yield self._read_chunks(file)

    def _read_chunks(self, file: IO[str]) -> Iterator[str]:
        message = (
            f"this is not {self.options.encoding} text. Name its encoding, such as --encoding "
            "gb18030 (for GBK), --encoding utf-16 or --encoding cp1252, or save it as UTF-8."
        )
        n_lines, newline = 0, ""
        try:
            while chunk := file.read(CHUNK_CHARACTERS):
                if not newline:
                    if "\0" in chunk.partition("\n")[0]:
                        raise self.make_error(message)
                    endings = re.findall("\r\n|\r|\n", chunk)
                    uses_cr = endings[:1] == ["\r"] and 2 * endings.count("\r") > len(endings)
                    newline = "\r" if uses_cr else "\n"
                tail = part = file.readline(MAX_LINE_LENGTH)
                while newline == "\n" and part.endswith("\r"):  # readline also stops at a bare CR.
                    part = file.readline(MAX_LINE_LENGTH)
                    tail += part
                n_lines += chunk.count(newline) + 1
                if len(tail) >= MAX_LINE_LENGTH:
                    raise self.make_error(
                        f"a line exceeds {MAX_LINE_LENGTH:,} characters.", n_lines
                    )
                chunk = re.sub("\r\n?", "\n", chunk + tail) if newline == "\r" else chunk + tail
                yield chunk.removeprefix("\ufeff").replace("\n\ufeff", "\n")
        except UnicodeError:
            position = f"after line {n_lines}, " if n_lines else ""
            raise self.make_error(position + message) from None


@dataclass(frozen=True)
class Table:
    source: InputFile
    columns: list[str]
    blocks: Iterator[Block]

    @cached_property
    def text_indices(self) -> list[int]:
        options, available = self.source.options, set(map(normalize_name, self.columns))
        if options.no_header and len(self.columns) == 1 and not options.text:
            return [0]
        names = options.text_columns
        has_model_column = not available.isdisjoint(map(normalize_name, names))
        if not options.text and not has_model_column and "text" in available:
            names = ("text",)  # The texts are already joined.
        return [self.find_column(name, "--text") for name in names]

    def find_column(self, name: str, option: str) -> int:
        """Return the index of the column that ``option`` names, ignoring case and whitespace."""
        indices = [
            index for index, column in enumerate(self.columns) if has_names([column], [name])
        ]
        if len(indices) == 1:
            return indices[0]
        if indices:
            message = f"{len(indices)} columns are named {name!r}. Rename all but one."
        elif any(FASTTEXT_PREFIX in column for column in self.columns):
            message = f"the first line has a {FASTTEXT_PREFIX} token. Add --format fasttext."
        elif self.source.options.no_header:
            message = (
                f"with --no-header, {option} takes a column's number: 1 to {len(self.columns)}; "
                f"got {name!r}. If the file has more columns, give its --delimiter."
            )
        else:
            message = (
                f"there is no column {name!r}; the columns are {self.columns!r:.300}. "
                f"Name one with {option}, or add --no-header if the file has none."
            )
        raise self.source.make_error(message)

    def get_texts(self, block: Block) -> list[str]:
        """Return the joined text columns of each row."""
        from sk_textcnn.text.inputs import join_columns  # It imports NumPy.

        columns = [list(map(itemgetter(index), block.rows)) for index in self.text_indices]
        if set(map(type, chain(*columns))) != {str}:
            for line, *cells in zip(block.lines, *columns, strict=True):
                if any(map(is_nested, cells)):
                    raise self.source.make_error("the text is a list or an object.", line)
        return join_columns(columns)


def to_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN is the one value that differs from itself.
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, list | dict):
        return TypedCell.from_value(value, json.dumps(value, ensure_ascii=False, default=str))
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**64:
        return TypedCell.from_value(value, str(int(value)))  # Workbooks store integers as floats.
    return TypedCell.from_value(value, str(value).removesuffix(" 00:00:00"))


def is_nested(cell: str) -> bool:
    return isinstance(cell, TypedCell) and isinstance(cell.value, list | dict)


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def normalize_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def has_names(cells: Sequence[str], names: Sequence[str]) -> bool:
    return set(map(normalize_name, names)) <= set(map(normalize_name, cells))


def count_to_last_name(columns: list[str]) -> int:
    """Count the columns, without the trailing ones that have no name."""
    return max((number for number, name in enumerate(columns, 1) if name.strip()), default=0)


def iter_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Split at line feeds only: a bare carriage return is part of its line."""
    return chain.from_iterable(map(io.StringIO, chunks))


def to_blocks(rows: Iterable[Row]) -> Iterator[Block]:
    return (Block(*zip(*batch, strict=True)) for batch in batched(rows, BLOCK_ROWS, strict=False))


def split_header(
    source: InputFile, rows: Iterable[Row], required: Sequence[str]
) -> tuple[list[str], Iterator[Row]]:
    """Return the first row that has the ``required`` column names, and the rows below it."""
    rows = dropwhile(lambda row: is_blank(row[1]), rows)
    if not (head := list(islice(rows, HEADER_SEARCH_ROWS))):
        raise source.make_error("the file is empty.")
    lines, cells = zip(*head, strict=True)
    if source.options.no_header:
        return [str(number) for number in range(1, len(cells[0]) + 1)], chain(head, rows)
    index = next((i for i, row in enumerate(cells) if has_names(row, required)), None)
    widths = [sum(bool(cell.strip()) for cell in row) for row in cells]
    if index is None:  # Take the likeliest header, for the caller's error to list.
        index = next(i for i, n in enumerate(widths) if n >= median_low(filter(None, widths)))
    # A single matching cell may be data, unless the rows above are narrower or end in a blank row.
    elif (
        index and len(required) == 1 and max(widths[:index]) >= widths[index] and widths[index - 1]
    ):
        raise source.make_error(
            f"the header may be on line {lines[index]}, under a title: if so, delete the lines "
            f"above it. Or, if {cells[0]!r:.200} are the columns, name one with --text."
        )
    return cells[index], chain(head[index + 1 :], rows)


def pad_blocks(blocks: Iterable[Block], columns: list[str]) -> Iterator[Block]:
    """Pad or truncate each row to the number of ``columns``, and drop the blank rows."""
    width, n_blank, is_single_column = len(columns), 0, is_blank(columns[1:])
    for block in blocks:
        is_rectangular = not n_blank and set(map(len, block.rows)) == {width}
        if is_rectangular and all(map(str.strip, map(itemgetter(0), block.rows))):
            yield block
            continue
        rows: list[Row] = []
        for line, cells in zip(*block, strict=True):
            if is_blank(cells) and not len(cells) == width == 1:
                n_blank += 1
                continue
            if is_single_column:  # A spreadsheet saves an empty cell of it as a blank line.
                rows += [(number, [""] * width) for number in range(line - n_blank, line)]
            n_blank = 0
            rows.append((line, (cells + [""] * width)[:width]))
        yield from to_blocks(rows)
