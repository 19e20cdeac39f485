"""The readers of JSON Lines or a JSON array of objects, and of fastText's training format."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from sk_textcnn.cli.io import source as tables
from sk_textcnn.cli.io.source import FASTTEXT_PREFIX, InputFile, Row, Table, TypedCell, to_cell

_DECODER = json.JSONDecoder(  # Numbers keep their text.
    parse_int=lambda text: TypedCell.from_value(float(text), text),
    parse_float=lambda text: TypedCell.from_value(float(text), text),
    parse_constant=lambda text: None,
)
_ITEM_START = re.compile(r"\s*[\[,]\s*(?!\s*\])")
_LABEL = re.compile(rf"(?<!\S){FASTTEXT_PREFIX}(\S*)\s*")  # Anywhere in the line.
_MALFORMED_LABEL = re.compile(rf"[,;]$|{FASTTEXT_PREFIX}")


def read_json_lines(source: InputFile, chunks: Iterator[str]) -> Table:
    objects = _parse_objects(source, chunks)
    first = next(objects, (1, {}))
    keys = dict.fromkeys(first[1])
    if source.is_regular_file:  # Any row may add a key, so collect the keys in a separate pass.
        with source.open_chunks() as all_chunks:
            keys = {key: None for _, row in _parse_objects(source, all_chunks) for key in row}

    def iter_rows() -> Iterator[Row]:
        for line, row in chain([first], objects):
            if new_keys := row.keys() - keys:
                message = (
                    f"the first row lacks the key {min(new_keys)!r}. Give a file, not a stream."
                )
                raise source.make_error(message, line)
            yield line, [row.get(key, "") for key in keys]

    return Table(source, list(keys), tables.to_blocks(iter_rows()))


def read_fasttext(source: InputFile, lines: Iterator[str]) -> Table:
    """Read lines such as ``__label__good A fine film``."""

    def iter_rows() -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            labels = list(dict.fromkeys(_LABEL.findall(line)))
            if malformed := next(filter(_MALFORMED_LABEL.search, labels), None):
                message = f"the label {malformed!r:.80} is malformed. End each label with a space."
                raise source.make_error(message, number)
            if line.strip():
                cell = ",".join(labels)
                cell = TypedCell.from_value(labels, cell) if len(labels) > 1 else cell
                yield number, [cell, _LABEL.sub("", line).strip()]

    columns = [source.options.label_column, source.options.text_columns[0]]
    return Table(source, columns, tables.to_blocks(iter_rows()))


def _parse_objects(source: InputFile, chunks: Iterator[str]) -> Iterator[tuple[int, dict]]:
    """Yield each object's line number, and its cells by key."""
    first_chunk = next(chunks)
    chunks, is_array = chain([first_chunk], chunks), first_chunk.lstrip().startswith("[")
    items = _split_array("".join(chunks)) if is_array else enumerate(tables.iter_lines(chunks), 1)
    for line, text in items:
        if not text.strip():
            continue
        try:
            row = _DECODER.decode(text)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise source.make_error(
                'each line must be one complete JSON object, such as {"text": "good"}, or the file '
                'one array of them. pandas writes those with orient="records".',
                line,
            )
        for key, value in row.items():
            if isinstance(value, list | dict):
                row[key] = TypedCell.from_value(value, to_cell(json.loads(text)[key]))
            elif not isinstance(value, str):
                row[key] = "" if value is None else TypedCell.from_value(value, json.dumps(value))
        yield line, row


def _split_array(array: str) -> Iterator[tuple[int, str]]:
    """Yield each item's line number and text. An invalid remainder is yielded as invalid JSON."""
    line, start, end = 1, 0, 0
    while match := _ITEM_START.match(array, end):
        line, start = line + array.count("\n", start, match.end()), match.end()
        try:
            end = _DECODER.raw_decode(array, start)[1]
        except (ValueError, RecursionError):
            break
        yield line, array[start:end]
    if array[end:].strip() not in ("]", "[]"):
        yield line, f"[{array[end : end + 80]}"
