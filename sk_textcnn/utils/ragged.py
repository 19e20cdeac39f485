"""Ragged arrays: integer rows of different lengths, stored contiguously."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row ``i`` is ``values[offsets[i]:offsets[i + 1]]``, so no row is padded."""

    values: np.ndarray  # int32
    offsets: np.ndarray  # int64, from 0 to len(values)

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray | Sequence[int]) -> Self:
        return cls(values, _compute_offsets(lengths))

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Self:
        values = np.fromiter(chain.from_iterable(rows), np.int32)
        return cls.from_lengths(values, list(map(len, rows)))

    @classmethod
    def from_spans(cls, values: np.ndarray, spans: np.ndarray) -> "Ragged":
        return _gather_rows(values, spans[:, 0], spans[:, 1] - spans[:, 0])

    @classmethod
    def concatenate(cls, parts: Iterable["Ragged"]) -> "Ragged":
        parts = list(parts)
        if len(parts) == 1:
            return parts[0]
        values, lengths = zip(*((part.values, part.lengths) for part in parts), strict=True)
        return cls.from_lengths(np.concatenate(values), np.concatenate(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def max_row_length(self) -> int:
        return int(self.lengths.max(initial=0))

    @property
    def row_indices(self) -> np.ndarray:
        """The row index of each value."""
        return np.arange(len(self)).repeat(self.lengths)

    def replace_values(self, values: np.ndarray) -> "Ragged":
        return Ragged(values.astype(np.int32, copy=False), self.offsets)

    def slice_rows(self, start: int, stop: int) -> "Ragged":
        """Return consecutive rows without copying their values."""
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def iter_chunks(self, max_values: int, max_rows: int) -> Iterator[tuple[slice, "Ragged"]]:
        """Yield consecutive rows within both limits. A longer row is a chunk of its own."""
        start = 0
        while start < len(self):
            n_fitting = self.offsets.searchsorted(self.offsets[start] + max_values, "right") - 1
            stop = min(max(int(n_fitting), start + 1), start + max_rows)
            yield slice(start, stop), self.slice_rows(start, stop)
            start = stop

    def take(self, rows: np.ndarray) -> "Ragged":
        starts = self.offsets[rows]
        return _gather_rows(self.values, starts, self.offsets[rows + 1] - starts)

    def select_rows(self, mask: np.ndarray) -> "Ragged":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def truncate(self, length: int) -> "Ragged":
        return _gather_rows(self.values, self.offsets[:-1], np.minimum(self.lengths, length))

    def expand(self, replacements: "Ragged") -> "Ragged":
        """Replace each value ``v`` with row ``v`` of ``replacements``."""
        expanded = replacements.take(self.values)
        return Ragged(expanded.values, expanded.offsets[self.offsets])

    def splice(self, indices: np.ndarray, replacements: "Ragged") -> "Ragged":
        """Replace the values at the sorted ``indices`` with the rows of ``replacements``."""
        positions = (indices - np.arange(len(indices))).repeat(replacements.lengths)
        values = np.insert(np.delete(self.values, indices), positions, replacements.values)
        n_before = indices.searchsorted(self.offsets)
        return Ragged(values, self.offsets + replacements.offsets[n_before] - n_before)

    def to_padded(self, width: int, fill: int = 0) -> np.ndarray:
        padded = np.full((len(self), width), fill, np.int32)
        padded[np.arange(width) < self.lengths[:, None]] = self.values
        return padded


def _gather_rows(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
    offsets = _compute_offsets(lengths)
    positions = (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])
    return Ragged(values[positions], offsets)


def _compute_offsets(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets
