"""Fitting the naive Bayes model: weighted counts of words, bigrams and character n-grams."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sk_textcnn.inference.naive_bayes import NaiveBayesModel, get_feature_keys
from sk_textcnn.kernels.hash_table import factorize
from sk_textcnn.kernels.subwords import UNKNOWN_ID
from sk_textcnn.text.vocabulary import SubwordEncoder
from sk_textcnn.training.dataset import Dataset
from sk_textcnn.utils.ragged import Ragged

MAX_FEATURES = 2**21  # Above this, the rarest features are dropped.
MIN_SOFT_LABEL = 0.05  # Lower teacher probabilities are dropped, to keep the counts sparse.
TOKENS_PER_BLOCK = 2**21
MIN_SHARED_COUNT = 2.5  # A word with a lower count may come from one text that was relabeled.
SHARED = 0  # The ``text_hashes`` entry of a feature that identifies no single text.
_NO_VALUES = np.zeros(0, np.float32)


class FeatureCounts(NamedTuple):
    """Avoid ``sparse.hstack`` and ``vstack`` here: NumPy discards a KeyboardInterrupt in them."""

    keys: np.ndarray  # (n_features,) int64
    counts: sparse.csr_array  # (n_features, n_classes + 1). The last column is the total.
    text_hashes: np.ndarray  # (n_features,): the only text that has the feature, or ``SHARED``.

    @property
    def totals(self) -> np.ndarray:
        return self.counts[:, -1:].toarray().ravel()

    def aggregate(self, keys: np.ndarray, source_rows: np.ndarray) -> "FeatureCounts":
        """Add row ``source_rows[i]`` to the feature ``keys[i]``, for every ``i``."""
        unique_keys, indices = factorize(keys)
        entries = np.ones(len(keys), np.float32), (indices, source_rows)
        incidence = sparse.csr_array(entries, (len(unique_keys), len(self.keys)))
        source_hashes = self.text_hashes[source_rows]
        text_hashes = np.empty(len(unique_keys), np.uint64)
        text_hashes[indices] = source_hashes
        text_hashes[indices[text_hashes[indices] != source_hashes]] = SHARED
        return FeatureCounts(unique_keys, incidence @ self.counts, text_hashes)

    def take(self, rows: np.ndarray) -> "FeatureCounts":
        return FeatureCounts(self.keys[rows], self.counts[rows], self.text_hashes[rows])


@dataclass(frozen=True, eq=False)
class FeatureCountAccumulator:
    features: FeatureCounts  # Unlike ``model``, these include the features that only one text has.
    model: NaiveBayesModel
    subword_encoder: SubwordEncoder
    count_ngrams: bool

    @classmethod
    def from_model(
        cls, model: NaiveBayesModel | None, n_classes: int, encoder: SubwordEncoder, ngrams: bool
    ) -> "FeatureCountAccumulator":
        """Start from the counts of ``model``, or from zero if it is None."""
        keys, classes = np.zeros(0, np.int64), Ragged.from_rows([])
        model = model or NaiveBayesModel(
            keys, _NO_VALUES, classes, _NO_VALUES, _NO_VALUES, np.zeros(n_classes)
        )
        offsets = model.classes.offsets
        values = np.insert(model.counts, offsets[1:], model.totals)
        columns = np.insert(model.classes.values, offsets[1:], n_classes)
        entries = values, columns, offsets + np.arange(len(offsets))
        counts = sparse.csr_array(entries, (len(model.keys), n_classes + 1))
        features = FeatureCounts(model.keys, counts, np.full(len(model.keys), SHARED, np.uint64))
        return cls(features, model, encoder, ngrams)

    def add_samples(self, samples: Dataset) -> "FeatureCountAccumulator":
        n_blocks = len(samples.ids.values) // TOKENS_PER_BLOCK + 1
        block_size = len(samples) // n_blocks + 1
        accumulator = self
        for start in range(0, len(samples), block_size):
            accumulator = accumulator._add_block(samples.slice_rows(start, start + block_size))
        return replace(accumulator, model=accumulator._build_model()) if samples else self

    def _build_model(self) -> NaiveBayesModel:
        """Keep the shared features, sorted by key so that the sample order is not revealed."""
        shared = np.flatnonzero(self.features.text_hashes == SHARED)
        features = self.features.take(shared[np.argsort(self.features.keys[shared])])
        by_class = features.counts[:, :-1].sorted_indices()
        classes = Ragged(by_class.indices.astype(np.int32), by_class.indptr.astype(np.int64))
        model = replace(self.model, keys=features.keys, totals=features.totals)
        return replace(model, classes=classes, counts=by_class.data, coefficients=_NO_VALUES)

    def _add_block(self, samples: Dataset) -> "FeatureCountAccumulator":
        words = self.subword_encoder.encode(samples.ids)
        labels = _build_label_matrix(samples.targets, samples.n_classes)
        keys, sample_indices = get_feature_keys(words), words.texts.row_indices
        n_features = np.bincount(sample_indices, (keys != 0).sum(axis=1), len(samples))
        # An OOV token counts only through its n-grams, or a few samples would define all of them.
        is_known = (words.ids != UNKNOWN_ID) | (not self.subword_encoder.has_byte_fallback)
        is_known_token = is_known[words.texts.values]
        keys[:, 1] *= is_known_token & np.roll(is_known_token, 1)
        has_word, has_bigram = keys.T != 0

        # A sample's weight is divided equally among its features, including the omitted bigrams.
        model = replace(
            self.model,
            class_totals=self.model.class_totals + (samples.weights.astype(float) @ labels)[:-1],
            total_weight=self.model.total_weight + float(samples.weights.sum(dtype=float)),
            n_samples=self.model.n_samples + len(samples),
            n_occurrences=self.model.n_occurrences + int(n_features.sum()),
        )
        scale = model.count_unit * model.n_occurrences / model.total_weight
        feature_weights = (scale / np.maximum(n_features, 1) * samples.weights).astype(np.float32)
        weighted_labels = sparse.diags_array(feature_weights) @ labels
        by_sample = FeatureCounts(np.arange(len(samples)), weighted_labels, samples.text_hashes | 1)

        # Both ``by_word`` and ``words`` are in order of first occurrence.
        by_word = by_sample.aggregate(keys[has_word, 0], sample_indices[has_word])
        word_keys = words.ids.astype(np.int64) << 32
        by_word = self._anonymize_singletons(by_word, word_keys, samples.multilabel)
        by_word.text_hashes[is_known] = SHARED  # The vocabulary already reveals these words.
        known = np.flatnonzero(is_known & (words.ids > 0))
        parts = [
            self.features,
            by_word.aggregate(word_keys[known], known),
            by_sample.aggregate(keys[has_bigram, 1], sample_indices[has_bigram]),
        ]
        if self.count_ngrams:
            parts.append(by_word.aggregate(words.ngrams.values, words.ngrams.row_indices))
        return replace(self, features=_merge_counts(parts), model=model)

    def _anonymize_singletons(
        self, by_word: FeatureCounts, word_keys: np.ndarray, multilabel: bool
    ) -> FeatureCounts:
        """Count each rare word that only one text has as one average occurrence of one class.

        Its exact counts would identify the text by its length, sample weight and soft labels.
        A label set would too, so with ``multilabel`` the word is not counted.
        """
        is_frequent = self.model.totals > MIN_SHARED_COUNT * self.model.count_unit
        is_rare = ~np.isin(word_keys, self.model.keys[is_frequent])
        is_singleton = is_rare & (by_word.text_hashes != SHARED)
        counts = sparse.diags_array(~is_singleton, dtype=np.float32) @ by_word.counts
        if not multilabel:
            entries = by_word.counts[:, :-1].tocoo()
            order = np.argsort(entries.data)
            top_classes = np.zeros(len(word_keys), int)
            top_classes[entries.row[order]] = entries.col[order]  # The last assignment wins.
            units = sparse.diags_array(is_singleton * self.model.count_unit, dtype=np.float32)
            counts += units @ _build_label_matrix(top_classes, entries.shape[1])
        return by_word._replace(counts=counts)


def _merge_counts(parts: list[FeatureCounts]) -> FeatureCounts:
    """Sum the counts of equal keys, and keep the ``MAX_FEATURES`` most frequent."""
    keys, matrices, text_hashes = zip(*parts, strict=True)
    columns = Ragged.concatenate(Ragged(matrix.indices, matrix.indptr) for matrix in matrices)
    entries = np.concatenate([matrix.data for matrix in matrices]), columns.values, columns.offsets
    counts = sparse.csr_array(entries, (len(columns), matrices[0].shape[1]))
    stacked = FeatureCounts(np.concatenate(keys), counts, np.concatenate(text_hashes))
    merged = stacked.aggregate(stacked.keys, np.arange(len(stacked.keys)))
    if len(merged.keys) <= MAX_FEATURES:
        return merged
    return merged.take(np.argpartition(-merged.totals, MAX_FEATURES)[:MAX_FEATURES])


def _build_label_matrix(targets: np.ndarray, n_classes: int) -> sparse.csr_array:
    """Return the targets and a last column of ones, of shape (n_samples, n_classes + 1)."""
    n_samples = len(targets)
    if targets.ndim == 2:
        dense = np.c_[targets * (targets >= MIN_SOFT_LABEL), np.ones(n_samples, np.int8)]
        return sparse.csr_array(dense, dtype=np.float32)
    columns = np.c_[targets, np.full(n_samples, n_classes)].ravel()
    entries = np.ones(len(columns), np.float32), columns, 2 * np.arange(n_samples + 1)
    return sparse.csr_array(entries, (n_samples, n_classes + 1))
