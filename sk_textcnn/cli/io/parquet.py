"""The Parquet reader, for one file or a directory of parts."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sk_textcnn.cli.io.source import InputFile, Table, to_blocks, to_cell
from sk_textcnn.utils import import_extra
from sk_textcnn.utils.files import expand_path

_PARTITION = re.compile(r"([^/=]+)=(?:__HIVE_DEFAULT_PARTITION__|([^/]*))/")
# The first alternative skips partitions on other columns, such as stage=dev.
_SPLIT = re.compile(
    r"\b(?!split=)\w+=[^/]*|(?<![a-z])(train|test|val(?:id)?|validation|dev)(?:ing)?(?![a-z])"
)


def read_parquet(source: InputFile, with_labels: bool) -> Table:
    rows = _iter_rows(source, with_labels)
    names = next(rows)
    columns = [str(n) for n in range(1, len(names) + 1)] if source.options.no_header else names
    return Table(source, columns, to_blocks(enumerate(rows, 1)))


def _iter_rows(source: InputFile, with_labels: bool) -> Iterator[list[str]]:
    """Yield the union of the parts' column names and partition keys, then the rows."""
    arrow = import_extra("pyarrow", extra="tables")
    datasets = import_extra("pyarrow.dataset", extra="tables")
    (path := expand_path(source.path)).stat()
    try:
        parts = list(datasets.dataset(path, format="parquet").get_fragments())
        paths = [Path(part.path).relative_to(path).as_posix() for part in parts]
        splits = sorted({split for name in paths for split in _SPLIT.findall(name.lower())} - {""})
        if with_labels and len(splits) > 1:
            raise source.make_error(
                f"found the splits {splits}. Give one split's file or directory."
            )
        partitions = [dict(_PARTITION.findall(name)) for name in paths]
        schemas = [part.physical_schema for part in parts]
        names = list(dict.fromkeys(chain(*(schema.names for schema in schemas), *partitions)))
        yield names
        for part, schema, partition in zip(parts, schemas, partitions, strict=True):
            defaults = {name: repeat(unquote(partition.get(name, ""))) for name in names}
            class_names = [_read_class_names(schema, name) for name in schema.names]
            for batch in part.to_batches(batch_size=8192, batch_readahead=0) if schema else ():
                columns = zip(schema.names, map(_to_cells, batch.columns, class_names), strict=True)
                yield from map(list, zip(*(defaults | dict(columns)).values(), strict=False))
    except (arrow.ArrowException, OSError) as error:
        raise source.make_error(f"this is truncated, damaged or not Parquet ({error}).") from None


def _read_class_names(schema: Any, column: str) -> dict[int, str]:
    """Return the names of a Hugging Face ``ClassLabel`` by index. -1 is a missing label."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return dict(enumerate(["", *feature["names"]], -1))
    return {}


def _to_cells(column: Any, class_names: dict[int, str]) -> list[str]:
    def to_name(item: Any) -> Any:
        return list(map(to_name, item)) if isinstance(item, list) else class_names.get(item, item)

    try:
        values = column.to_pylist()
    except (OverflowError, ValueError):  # A timestamp exceeds datetime's range or precision.
        printed = (column.slice(row, 1).to_string(indent=0) for row in range(len(column)))
        values = [text[1:-1].strip().removeprefix("null") for text in printed]
    return list(map(to_cell, map(to_name, values) if class_names else values))
