"""The naive Bayes component of a model, and its weighted sum with the network's logits.

Max-pooling discards how much evidence a text has, and the network learns rare words poorly.
Log-count ratios of words, bigrams and character n-grams compensate for both.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sk_textcnn.kernels import naive_bayes as kernels
from sk_textcnn.kernels.hash_table import build_hash_table
from sk_textcnn.kernels.naive_bayes import MAX_DENSE_CLASSES, LogRatioTable
from sk_textcnn.kernels.simd import allocate_aligned
from sk_textcnn.text.vocabulary import WordBatch
from sk_textcnn.utils import get_field_values
from sk_textcnn.utils.ragged import Ragged

SMOOTHING = 0.5  # Additive, in occurrences.
EMPTY_TABLE = LogRatioTable(np.zeros((0, 2), np.int64), np.zeros(0, "i4"), np.zeros(0, "f4"))


@dataclass(frozen=True, eq=False)
class NaiveBayesModel:
    """Sparse weighted counts. Each sample's weight is divided equally among its features."""

    keys: np.ndarray  # (n_features,) int64, sorted; see ``kernels.naive_bayes``.
    totals: np.ndarray  # (n_features,) float32: the count over all samples.
    classes: Ragged  # For each feature, the classes in which it occurs.
    counts: np.ndarray  # float32: the count for each value of ``classes``.
    coefficients: np.ndarray  # float32: a ridge coefficient for each of ``counts``, or empty.
    class_totals: np.ndarray  # (n_classes,): the total sample weight of each class.
    total_weight: float = 0.0
    n_samples: int = 0
    n_occurrences: int = 0
    count_unit: float = 1.0  # The count of an average occurrence. Not 1 before format version 4.
    is_symmetric: bool = True  # Before format version 3, complement counts are not normalized.

    __getstate__ = get_field_values

    def compute_log_priors(self, multilabel: bool) -> np.ndarray:
        """Return the centered log frequency of each class, or the log-odds of each label."""
        counts = self.class_totals * self.n_samples / self.total_weight + 1
        if multilabel:
            return np.log(counts) - np.log(np.maximum(self.n_samples + 2 - counts, 1))
        return np.log(counts) - np.log(counts).mean()

    def compute_log_ratios(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's base score for all classes, and the increment for its own classes.

        The sum is the log ratio of the count in the class to the count in its complement. Both are
        divided by their frequency, so that a feature of every sample favors no class.
        """
        smoothing = np.float32(SMOOTHING * self.count_unit)
        frequencies = (self.class_totals / self.total_weight).astype(np.float32)
        in_class = self.counts / np.maximum(frequencies, 1e-12)[self.classes.values]
        complement = np.maximum(self.totals.repeat(self.classes.lengths) - self.counts, 0)
        if self.is_symmetric:
            complement /= np.maximum(1 - frequencies, 1e-4)[self.classes.values]
        base_scores = -np.log1p(self.totals / smoothing)
        ratios = np.log1p(in_class / smoothing) - np.log1p(complement / smoothing)
        return base_scores, ratios - base_scores.repeat(self.classes.lengths)

    @cached_property
    def table(self) -> LogRatioTable:
        return self.build_table(Calibration(words=1, ngrams=1))

    def build_table(self, calibration: "Calibration") -> LogRatioTable:
        """Return the weighted sum of the log ratios and ``coefficients``."""
        (base_scores, increments), n_classes = self.compute_log_ratios(), len(self.class_totals)
        weights = np.where(self.keys < 0, calibration.ngrams, calibration.words).astype(np.float32)
        base_scores *= weights
        increments *= weights.repeat(self.classes.lengths)
        increments[: len(self.coefficients)] += calibration.ridge * self.coefficients
        classes, offsets = self.classes.values, self.classes.offsets
        if n_classes > MAX_DENSE_CLASSES:
            ratios = np.insert(increments, offsets[:-1], base_scores)
            classes = np.insert(classes, offsets[:-1], n_classes)
            offsets = offsets + np.arange(len(offsets))
        else:  # An unknown feature reads the leading zeros.
            ratios = np.pad(base_scores.repeat(n_classes), MAX_DENSE_CLASSES)
            offsets = np.arange(len(offsets)) * n_classes + MAX_DENSE_CLASSES
            ratios[offsets[self.classes.row_indices] + classes] += increments
            classes = (np.arange(len(ratios), dtype=np.int32) - MAX_DENSE_CLASSES) % n_classes
        entry_ranges = offsets[:-1] << 32 | np.diff(offsets)
        return LogRatioTable(build_hash_table(self.keys, entry_ranges), classes, ratios)


def get_feature_keys(words: WordBatch) -> np.ndarray:
    """Return the output of ``extract_features``, of shape (n_tokens, 2)."""
    tokens, offsets = words.texts.values, words.texts.offsets
    keys = np.empty(2 * len(tokens), np.int64)
    last_text_numbers = np.zeros(len(words.ids) + 1, np.int64)
    slots = np.zeros(8 << words.texts.max_row_length.bit_length(), np.int32)
    kernels.extract_features(tokens, offsets, 0, words.ids, last_text_numbers, slots, keys)
    return keys.reshape(-1, 2)


@dataclass(frozen=True)
class Calibration:
    """The weight of each logit component, fitted on the calibration holdout."""

    network: float = 1.0
    words: float = 0.0  # Naive Bayes on words and bigrams.
    ngrams: float = 0.0  # Naive Bayes on character n-grams.
    priors: float = 0.0  # ``NaiveBayesModel.compute_log_priors``.
    ridge: float = 0.0  # ``NaiveBayesModel.coefficients``.


class LogitCombiner:
    def __init__(
        self, naive_bayes: NaiveBayesModel | None, calibration: Calibration, intercepts: np.ndarray
    ) -> None:
        if naive_bayes and calibration.ridge:  # Its weight must be part of the table.
            self.table = naive_bayes.build_table(calibration)
            calibration = replace(calibration, words=1, ngrams=1)
        else:
            self.table = naive_bayes.table if naive_bayes else EMPTY_TABLE
        self.intercepts = intercepts  # (n_classes,)
        component_weights = calibration.network, calibration.words, calibration.ngrams
        self.weights = np.r_[component_weights, intercepts].astype(float)

    def score_words(self, words: WordBatch) -> np.ndarray:
        """Return the naive Bayes score of each unique word, of shape (n_words, n_classes)."""
        scores = allocate_aligned(len(words.ids), len(self.intercepts))
        if len(self.table.slots):
            subwords = words.ids, words.ngrams.values, words.ngrams.offsets
            kernels.score_words(
                self.table, self.weights, *subwords, np.empty_like(self.weights), scores
            )
        return scores

    def combine(self, logits: np.ndarray, words: WordBatch) -> np.ndarray:
        """Turn the network's logits into the model's, in place."""
        scores, keys = self.score_words(words), get_feature_keys(words)
        inputs = scores[:0], scores, keys.ravel(), words.texts.offsets
        buffers = np.empty(len(keys), np.int64), np.empty_like(self.weights)
        kernels.add_naive_bayes_scores(self.table, self.weights, *inputs, *buffers, logits)
        return logits

    def compute_contributions(self, words: WordBatch, labels: np.ndarray) -> np.ndarray:
        """Return what each of ``get_feature_keys(words)`` adds to the logit of ``labels[text]``."""
        tokens, bigrams = get_feature_keys(words).T.copy()
        if not len(self.table.slots):
            return np.zeros((len(tokens), 2))
        rows, ratios = words.texts.row_indices, np.zeros(len(bigrams))
        word_scores = np.where(tokens, self.score_words(words)[words.texts.values, labels[rows]], 0)
        kernels.gather_log_ratios(self.table, bigrams, labels[rows], len(self.intercepts), ratios)
        scores = np.c_[word_scores, self.weights[1] * ratios]
        return scores / np.sqrt(words.texts.lengths[rows, None])
