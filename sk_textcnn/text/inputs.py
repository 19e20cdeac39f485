"""Validation of texts in any container, and the joining of several text columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, islice
from typing import Any

import numpy as np

from sk_textcnn.utils.param_validation import NO_SAMPLES_MESSAGE

BLOCK_TEXTS = 50_000

ColumnNames = tuple[str, ...]  # Empty for input without column names.
_ROW_TYPES = list | tuple | np.ndarray


class JoinedTexts(list[str]):
    """Texts, with the names of the columns that they were joined from."""

    column_names: ColumnNames = ()

    def __init__(self, texts: Iterable[str], column_names: ColumnNames) -> None:
        super().__init__(texts)
        self.column_names = column_names


def is_single_text(X: Any) -> bool:
    return type(X) is list and len(X) == 1 and isinstance(X[0], str)


def get_column_names(X: Any) -> ColumnNames:
    """Return a table's column names. As in scikit-learn, they count only if all are strings."""
    names = X.column_names if hasattr(type(X), "column_names") else getattr(X, "columns", ())
    return tuple(map(str, names)) if all(isinstance(name, str) for name in names) else ()


def to_feature_names(column_names: ColumnNames) -> np.ndarray:
    """Return the value of ``feature_names_in_``, which is undefined without column names."""
    if not column_names:
        raise AttributeError("feature_names_in_ is defined only after fit on named columns.")
    return np.array(column_names, dtype=object)


def join_columns(columns: Sequence[Sequence[str]]) -> list[str]:
    """Return each row's cells in column order, separated by a space."""
    return list(map(" ".join, zip(*columns, strict=True)) if len(columns) > 1 else columns[0])


def check_texts(X: Any, expected_names: ColumnNames = ()) -> JoinedTexts:
    """Return all the texts of ``iter_text_blocks`` in one list."""
    texts = chain.from_iterable(iter_text_blocks(X, expected_names))
    return JoinedTexts(texts, expected_names or get_column_names(X))


def iter_text_blocks(
    X: Any, expected_names: ColumnNames = (), allow_empty: bool = False
) -> Iterator[list[str]]:
    """Yield validated texts in blocks, so that an iterator is read once and never held whole.

    Parameters
    ----------
    X : iterable of str, or table of shape (n_texts, n_columns)
        Several columns are joined. A one-dimensional ``X`` holds complete texts.
    expected_names : tuple of str, default=()
        The columns seen in ``fit``. They are selected by name from a table that has names.
    allow_empty : bool, default=False
        Yield one empty block for an ``X`` without rows, instead of raising ``ValueError``.
    """
    rows = iter(_get_rows(X, expected_names))
    columns: Sequence[str | int] = expected_names or get_column_names(X)
    row_count = 0
    while block := list(islice(rows, BLOCK_TEXTS)):
        if isinstance(block[0], _ROW_TYPES):
            columns = columns or range(max(len(block[0]), 1))
            block = _join_rows(block, row_count, columns)
        else:
            _check_strings(block, row_count)
        row_count += len(block)
        yield block
    if not row_count:
        if not allow_empty:
            raise ValueError(NO_SAMPLES_MESSAGE)
        yield []


def _join_rows(rows: list[Any], start: int, columns: Sequence[str | int]) -> list[str]:
    for index, row in enumerate(rows, start):
        if not isinstance(row, _ROW_TYPES) or len(row) != len(columns):
            raise ValueError(
                f"Every row must hold the text columns {list(columns)!r:.200}, but row {index} is "
                f"{row!r:.80}. For split texts, pass ' '.join(words) to "
                "Tokenizer(analyzer='whitespace')."
            )
    cells = [[row[index] for row in rows] for index in range(len(columns))]
    for column, values in zip(columns, cells, strict=True):
        _check_strings(values, start, f" of column {column!r}")
    return join_columns(cells)


def _check_strings(values: list[Any], start: int, location: str = "") -> None:
    if all(issubclass(value_type, str) for value_type in set(map(type, values))):
        return
    row, value = next(pair for pair in enumerate(values, start) if not isinstance(pair[1], str))
    advice = "Drop that row or replace the value with a string, such as ''."
    if isinstance(value, bytes | bytearray):
        advice = "Decode the texts, as with text.decode() or load_files(..., encoding='utf-8')."
    raise ValueError(
        f"Every text must be a string, but row {row}{location} is {value!r:.80} "
        f"({type(value).__name__}). {advice}"
    )


def _get_rows(X: Any, expected_names: ColumnNames) -> Iterable[Any]:
    """Return an iterable with a text, or a sequence of cells, for each row."""
    if isinstance(X, str | bytes):
        raise ValueError("Expected a list of texts, got a single string. Pass [text].")
    if isinstance(X, Mapping | Set) or not (isinstance(X, Iterable) or hasattr(X, "__array__")):
        raise ValueError(f"Expected a list of texts, got {type(X).__name__}.")
    if not hasattr(X, "__array__"):
        return X
    shape = X.shape if hasattr(X, "shape") else (X := np.asarray(X, dtype=object)).shape
    if len(shape) not in (1, 2):
        raise ValueError(f"Expected a list of texts or a table of texts, got shape {shape}.")
    names = get_column_names(X)
    selection: Any = ...
    if names and expected_names and names != expected_names:
        if invalid := [name for name in expected_names if names.count(name) != 1]:
            raise ValueError(
                f"X has the columns {list(names)!r:.200}, but fit received {list(expected_names)}. "
                f"Missing or duplicated: {invalid}. Pass the same columns, or a list of texts."
            )
        selection = np.s_[:, [names.index(name) for name in expected_names]]
    is_single_column = len(expected_names) < 2

    def convert_block(start: int) -> list[Any]:
        # As objects, since each fixed-width string would take the longest one's memory.
        block = np.asarray(getattr(X, "iloc", X)[start : start + BLOCK_TEXTS], object)[selection]
        return (block.ravel() if is_single_column and block.shape[1:] == (1,) else block).tolist()

    return chain.from_iterable(map(convert_block, range(0, shape[0], BLOCK_TEXTS)))
