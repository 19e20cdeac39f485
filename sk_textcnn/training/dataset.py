"""Training samples, their batches, and splits that never separate near-duplicate texts."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import regex

from sk_textcnn.inference.labels import LabelEncoding
from sk_textcnn.kernels.hash_table import factorize, hash_rows
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.utils.ragged import Ragged

BATCHES_PER_GATHER = 64  # One large gather is faster than many small ones.
TEMPLATE_RATIO = 10  # Near-duplicates that exceed 1/10 of their class are treated as a template.

_NUMBER_OR_CODE = r"(?<![A-Za-z])[A-Za-z]*+\p{N}[A-Za-z\p{N}]*+"  # Such as 42 or INC0042.
_IGNORED_CHARACTERS = regex.compile(rf"[\s\p{{P}}\p{{Sc}}\p{{Sm}}]+|{_NUMBER_OR_CODE}")


class TargetType(Enum):
    CLASS_INDICES = auto()  # Shape (n_samples,).
    PROBABILITIES = auto()  # Shape (n_samples, n_classes): a teacher's soft labels.
    MULTILABEL = auto()  # Shape (n_samples, n_classes): indicators, or a teacher's soft labels.


@dataclass(frozen=True, eq=False)
class Dataset:
    """Token ids, targets and float32 sample weights, with one row for each sample."""

    ids: Ragged
    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray  # uint64, equal for texts that differ only in case, punctuation or numbers.
    target_type: TargetType
    n_classes: int

    @classmethod
    def from_targets(
        cls,
        ids: Ragged,
        targets: np.ndarray,
        classes: LabelEncoding,
        weights: np.ndarray | None = None,
        encoder: TextEncoder | None = None,
    ) -> "Dataset":
        """Without ``encoder``, only samples with equal ids share a group."""
        groups = _hash_ids(ids)
        if encoder:
            groups = group_near_duplicates(groups, _hash_normalized_ids(ids, encoder), targets)
        weights = np.ones(len(ids)) if weights is None else weights
        target_type = TargetType.MULTILABEL if classes.multilabel else TargetType.CLASS_INDICES
        return cls(ids, targets, weights.astype(np.float32), groups, target_type, len(classes))

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def multilabel(self) -> bool:
        return self.target_type == TargetType.MULTILABEL

    @property
    def labels(self) -> np.ndarray:
        """Hard labels: class indices, or an int8 indicator matrix for multi-label data."""
        if self.multilabel:
            return (self.targets > 0.5).view(np.int8)
        return self.targets if self.targets.ndim == 1 else self.targets.argmax(axis=1)

    @property
    def class_totals(self) -> np.ndarray:
        """The total sample weight of each class."""
        if self.targets.ndim == 1:
            return np.bincount(self.targets, self.weights, self.n_classes)
        return self.weights.astype(float) @ self.targets

    @cached_property
    def text_hashes(self) -> np.ndarray:
        """A uint64 hash of each sample's token ids."""
        return _hash_ids(self.ids)

    def replace_targets(self, probabilities: np.ndarray) -> "Dataset":
        """Return a copy whose targets are ``probabilities``, of shape (n_samples, n_classes)."""
        target_type = TargetType.MULTILABEL if self.multilabel else TargetType.PROBABILITIES
        return replace(self, targets=probabilities.astype(np.float32), target_type=target_type)

    def downweight_duplicates(self) -> "Dataset":
        """Return a copy in which each group has the total weight of one sample."""
        _, groups, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        return replace(self, weights=(self.weights / sizes[groups]).astype(np.float32))

    def append(self, other: "Dataset") -> "Dataset":
        if not other:
            return self
        return replace(
            self,
            ids=Ragged.concatenate([self.ids, other.ids]),
            targets=np.concatenate([self.targets, other.targets]),
            weights=np.concatenate([self.weights, other.weights]),
            groups=np.concatenate([self.groups, other.groups]),
        )

    def select_rows(self, mask: np.ndarray) -> "Dataset":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def take(self, indices: np.ndarray) -> "Dataset":
        return self._select(self.ids.take(indices), indices)

    def slice_rows(self, start: int, stop: int) -> "Dataset":
        return self._select(self.ids.slice_rows(start, stop), slice(start, stop))

    def iter_batches(self, batch_size: int, order: np.ndarray) -> Iterator["Dataset"]:
        """Yield batches of equal size, since a last batch of one sample would get a full step."""
        n_batches = math.ceil(len(order) / batch_size)
        boundaries = (np.arange(n_batches + 1) * len(order) // max(n_batches, 1)).tolist()
        for first_batch in range(0, n_batches, BATCHES_PER_GATHER):
            offsets = boundaries[first_batch : first_batch + BATCHES_PER_GATHER + 1]
            gathered = self.take(order[offsets[0] : offsets[-1]])
            for start, stop in pairwise(offsets):
                yield gathered.slice_rows(start - offsets[0], stop - offsets[0])

    def _select(self, ids: Ragged, rows: np.ndarray | slice) -> "Dataset":
        columns = self.targets[rows], self.weights[rows], self.groups[rows]
        return Dataset(ids, *columns, self.target_type, self.n_classes)


@dataclass(frozen=True)
class CalibrationSplit:
    """Which samples train the network, from which epoch on, and which calibrate the model."""

    initial: Dataset  # Trained on from the first epoch.
    holdout: Dataset  # Trained on only after the model has been calibrated.
    calibration: Dataset  # The holdout, a validation set, or empty to keep the calibration.
    relabeled: Dataset | None = None  # All samples, labeled by a teacher that saw the holdout.
    prior_size: float = 0  # The weight of the current calibration as a prior, in samples.

    @classmethod
    def from_calibration_set(cls, samples: Dataset, calibration: Dataset | None = None) -> Self:
        empty = samples.slice_rows(0, 0)
        return cls(samples, empty, calibration or empty)

    @classmethod
    def from_mask(cls, samples: Dataset, is_holdout: np.ndarray, prior_size: float = 0) -> Self:
        initial, holdout = samples.select_rows(~is_holdout), samples.select_rows(is_holdout)
        return cls(initial, holdout, holdout.downweight_duplicates(), prior_size=prior_size)

    @cached_property
    def all_samples(self) -> Dataset:
        return self.relabeled or self.initial.append(self.holdout)


@dataclass(frozen=True)
class TrainingData:
    """The validated input of one ``fit`` or ``partial_fit`` call."""

    training: Dataset
    validation: Dataset | None
    classes: LabelEncoding
    weight_units: np.ndarray  # (n_classes,): each class's mean sample weight in the first call.
    class_offsets: np.ndarray  # (n_classes,): the log class weights, added to the logits.
    encoder: TextEncoder | None  # None for ids without a vocabulary.
    n_ids: int
    split: CalibrationSplit | None = None  # Chosen in advance by ``distill``.

    @property
    def is_training_id(self) -> np.ndarray:
        """Boolean mask of shape (n_ids,): whether the id occurs in the training set."""
        return np.bincount(self.training.ids.values, minlength=self.n_ids) > 0


def hash_normalized_texts(texts: Iterable[str]) -> np.ndarray:
    """Return uint32 hashes that ignore case, whitespace, punctuation and numbers. Empty is 0."""
    stripped = (text if text.isalpha() else _IGNORED_CHARACTERS.sub("", text) for text in texts)
    encoded = (text.casefold().encode(errors="surrogatepass") for text in stripped)
    return np.fromiter(map(zlib.crc32, encoded), np.uint32)


def group_near_duplicates(
    exact_hashes: np.ndarray, normalized_hashes: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return each sample's group as uint64: its normalized hash or, in a template, its exact hash.

    A template is a group of over a tenth of its class, and of over 10 samples or a tenth of all.
    Future inputs will follow it too, and its numbers may determine the label.
    """
    _, groups = factorize(normalized_hashes.astype(np.int64))
    class_sizes = np.bincount(labels)[labels] if labels.ndim == 1 else len(labels)
    min_size = np.clip(len(labels) / TEMPLATE_RATIO, 1, TEMPLATE_RATIO)
    is_large = np.bincount(groups)[groups] > np.maximum(class_sizes / TEMPLATE_RATIO, min_size)
    is_template = np.isin(groups, groups[is_large])
    return np.where(is_template, exact_hashes.astype(np.uint64), normalized_hashes)


def _hash_normalized_ids(ids: Ragged, encoder: TextEncoder) -> np.ndarray:
    vocabulary = encoder.vocabulary
    tokens = ["", "", *vocabulary.words[2 : vocabulary.n_words], *map(chr, range(256))]
    unique_ids, indices = factorize(ids.values)
    hashes = hash_normalized_texts(map(tokens.__getitem__, unique_ids.tolist()))[indices]
    (kept,) = hashes.nonzero()
    return _hash_ids(Ragged(hashes[kept].view(np.int32), kept.searchsorted(ids.offsets)))


def _hash_ids(ids: Ragged) -> np.ndarray:
    hashes = np.empty(len(ids), np.uint64)
    hash_rows(ids.values, ids.offsets, hashes)
    return hashes


def count_groups(groups: np.ndarray) -> int:
    return len(factorize(groups.view(np.int64))[0])


def assign_folds(
    groups: np.ndarray, labels: np.ndarray, n_folds: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each sample's fold, like a shuffled ``StratifiedGroupKFold`` but much faster."""
    order, group_indices, _ = _order_groups(groups, labels, rng)
    return (order.argsort() % n_folds)[group_indices]


def select_holdout(
    groups: np.ndarray, labels: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of a stratified holdout with about ``fraction`` of the samples.

    Parameters
    ----------
    groups : 64-bit integer ndarray of shape (n_samples,)
        Equal for near-duplicates, which are never separated.
    labels : ndarray of shape (n_samples,) or (n_samples, n_classes)
        Class indices or an indicator matrix. Every class keeps a group in training.
    """
    order, group_indices, sizes = _order_groups(groups, labels, rng)
    # A group that fills half of the holdout would determine its score.
    is_eligible = sizes <= max(fraction * len(groups) / 2, 1)
    sample_order = np.argsort(order.argsort()[group_indices], kind="stable")
    if labels.ndim == 2:
        first_of_class = labels[sample_order].argmax(axis=0)
    else:
        _, first_of_class = np.unique(labels[sample_order], return_index=True)
    is_eligible[group_indices[sample_order[first_of_class]]] = False

    eligible = order[is_eligible[order]]
    is_held_out = np.zeros(len(order), bool)
    if len(eligible):
        n_held_out = min(round(fraction * len(groups) / sizes[eligible].mean()), len(eligible))
        evenly_spaced = (np.arange(n_held_out) + 0.5) * len(eligible) / max(n_held_out, 1)
        is_held_out[eligible[evenly_spaced.astype(int)]] = True
    return is_held_out[group_indices]


def _order_groups(
    groups: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the groups sorted by class, size and at random; each sample's group; their sizes."""
    _, first_samples, group_indices, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    sort_keys = [rng.permutation(len(sizes)), sizes]
    if labels.ndim == 1:
        sort_keys.append(labels[first_samples])
    return np.lexsort(sort_keys), group_indices, sizes
