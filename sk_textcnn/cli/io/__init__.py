"""Input and output of tables. ``open_table`` selects the reader for a file's format."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from sk_textcnn.cli.io.delimited import has_column, read_delimited
from sk_textcnn.cli.io.line_formats import read_fasttext, read_json_lines
from sk_textcnn.cli.io.parquet import read_parquet
from sk_textcnn.cli.io.source import FASTTEXT_PREFIX, InputFile, Table, iter_lines, to_blocks
from sk_textcnn.cli.io.workbook import read_workbook
from sk_textcnn.utils.files import expand_path

FORMATS = ("csv", "tsv", "jsonl", "xlsx", "parquet", "fasttext", "lines")
FORMAT_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "xlsx"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_JSON_OBJECT = re.compile(r'(\[\s*)?\{\s*"')


def check_model_path(path: str) -> str:
    if Path(path).suffix.lower() in FORMAT_BY_SUFFIX:
        raise ValueError(f"{path} is not a model written by save. Give the model first.")
    expand_path(path).stat()  # Fail before blocking on standard input.
    return path


@contextmanager
def open_table(
    source: InputFile, with_labels: bool = False, lines_by_default: bool = False
) -> Iterator[Table]:
    """Open a table. With ``lines_by_default``, a file of unknown format has one text per line."""
    options = source.options
    required = [*options.text_columns, *([options.label_column] if with_labels else [])]
    fallback = "parquet" if expand_path(source.path).is_dir() else options.delimiter and "csv"
    format = options.format or FORMAT_BY_SUFFIX.get(source.suffix, fallback)
    if format in ("xlsx", "parquet"):
        if source.path == "-":
            raise source.make_error(f"--format {format} needs a file, not a stream.")
        is_workbook = format == "xlsx"
        yield read_workbook(source, required) if is_workbook else read_parquet(source, with_labels)
        return
    with source.open_chunks() as chunks:
        first_chunk = next(chunks, "")
        chunks, first_line = chain([first_chunk], chunks), first_chunk.lstrip().partition("\n")[0]
        format = format or _detect_format(source, first_line, lines_by_default)
        if format in ("lines", "fasttext"):  # These have one text column and never a header.
            options = replace(options, text=options.text[:1], model_columns=(), no_header=False)
            source = replace(source, options=options)
        if format == "lines":
            rows = ([line.rstrip("\r\n")] for line in iter_lines(chunks))
            yield Table(source, list(options.text_columns), to_blocks(enumerate(rows, 1)))
        elif not first_line:
            raise source.make_error("the file is empty.")
        elif format == "fasttext":
            yield read_fasttext(source, iter_lines(chunks))
        elif format == "jsonl":
            yield read_json_lines(source, chunks)
        else:
            yield read_delimited(source, chunks, required)


def _detect_format(source: InputFile, first_line: str, lines_by_default: bool) -> str:
    if first_line.startswith(FASTTEXT_PREFIX):
        return "fasttext"
    is_json = _JSON_OBJECT.match(first_line)
    if not lines_by_default:
        return "jsonl" if is_json else "csv"
    if is_json or has_column(first_line, source.options.text_columns[0]):
        raise source.make_error("this may be a table. Add --format csv, jsonl or lines.")
    return "lines"
