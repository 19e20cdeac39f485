"""Sums of naive Bayes log-count ratios. A feature (word, bigram or n-gram) has an int64 key.

A word's key is ``id << 32``, a bigram's is ``first_id << 32 | second_id``, an n-gram's is negative.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from sk_textcnn.kernels import simd
from sk_textcnn.kernels.hash_table import get_first_slot, get_value
from sk_textcnn.kernels.jit import inline_kernel, kernel
from sk_textcnn.kernels.simd import LINE_SIZE

MAX_DENSE_CLASSES = LINE_SIZE  # Up to this, a feature has an entry for every class: one SIMD load.

_PREFETCH_DISTANCE = 24  # In keys.
_BLOCK_SIZE = 32  # The number of tokens that are summed in float32.


class LogRatioTable(NamedTuple):
    slots: np.ndarray  # A hash table from key to entry range, ``start << 32 | count``; or empty.
    classes: np.ndarray  # (n_entries,) int32: each ratio's class. ``n_classes`` means all classes.
    ratios: np.ndarray  # (n_entries,) float32. An entry is one (feature, class) pair.


@kernel
def extract_features(
    tokens: np.ndarray,  # (n_tokens,) int32: an id below n_cached, or n_cached + an index in ids.
    offsets: np.ndarray,  # (n_texts + 1,) int64
    n_cached: int,  # The ids below this have precomputed scores.
    ids: np.ndarray,  # (n_words,) int32: the ids of the other unique words.
    last_text_numbers: np.ndarray,  # int64: the last text with each token, then the text counter.
    slots: np.ndarray,  # int32, zeroed: a hash table of 1-based indices into keys.
    keys: np.ndarray,  # (2 * n_tokens,) int64: the output.
) -> None:
    """For each token, write ``token + 1`` and the key of the bigram that it ends.

    A feature counts once per text, so its repeats are 0. Slots of earlier texts count as empty.
    """
    mask = uint64(len(slots) - 1)
    for text in range(len(offsets) - 1):
        last_text_numbers[-1] += 1
        text_number, first_key, previous = last_text_numbers[-1], 2 * offsets[text], np.int64(0)
        for index in range(offsets[text], offsets[text + 1]):
            token = np.int64(tokens[uint64(index)])
            is_new_token = last_text_numbers[uint64(token)] != text_number
            keys[uint64(2 * index)] = (token + 1) * is_new_token
            last_text_numbers[uint64(token)] = text_number

            word = token if token < n_cached else np.int64(ids[uint64(token - n_cached)])
            bigram, previous = (previous << 32 | word) * (min(previous, word) > 0), word
            slot = get_first_slot(bigram, mask)
            while slots[slot] > first_key and keys[uint64(slots[slot] - 1)] != bigram:
                slot = (slot + uint64(1)) & mask
            is_new = slots[slot] <= first_key
            keys[uint64(2 * index + 1)] = bigram * is_new
            slots[slot] = 2 * index + 2 if is_new else slots[slot]


@inline_kernel
def _add_entries(table: LogRatioTable, entry_range: int, weight: float, sums: np.ndarray) -> None:
    start = entry_range >> 32
    for entry in range(uint64(start), uint64(start + (entry_range & 0xFFFFFFFF))):
        sums[uint64(table.classes[entry])] += weight * table.ratios[entry]


@inline_kernel
def _prefetch_slot(slots: np.ndarray, keys: np.ndarray, index: int) -> None:
    key = keys[uint64(min(index, len(keys) - 1))]
    simd.prefetch(slots, get_first_slot(key, uint64(len(slots) - 1)), 0)


@kernel
def score_words(
    table: LogRatioTable,
    weights: np.ndarray,  # float64: of the network, words and n-grams, then each class's intercept.
    ids: np.ndarray,  # (n_words,) int32
    ngrams: np.ndarray,  # int64 keys
    offsets: np.ndarray,  # (n_words + 1,) int64, into ngrams.
    sums: np.ndarray,  # (n_classes + 1,) float64 scratch; the last sum applies to all classes.
    scores: np.ndarray,  # (n_words, n_classes) float32: the output.
) -> None:
    """Sum the weighted log ratios of each word and its n-grams."""
    n_classes = scores.shape[1]
    for row, word in enumerate(ids):
        for label in range(n_classes + 1):
            sums[label] = 0
        _add_entries(table, get_value(table.slots, np.int64(word) << 32), weights[1], sums)
        for index in range(offsets[row], offsets[row + 1]):
            _prefetch_slot(table.slots, ngrams, index + _PREFETCH_DISTANCE)
            _add_entries(table, get_value(table.slots, ngrams[index]), weights[2], sums)
        for label in range(n_classes):
            scores[row, label] = sums[label] + sums[n_classes]


@kernel
def add_naive_bayes_scores(
    table: LogRatioTable,
    weights: np.ndarray,  # As for ``score_words``.
    cached: np.ndarray,  # (n_cached, n_classes), 64-byte aligned: ``score_words`` of those ids.
    uncached: np.ndarray,  # (n_words, n_classes), aligned: the same for the other tokens.
    keys: np.ndarray,  # From ``extract_features``.
    offsets: np.ndarray,  # (n_texts + 1,) int64, in tokens.
    bigram_ranges: np.ndarray,  # (n_tokens,) int64 scratch
    sums: np.ndarray,  # (n_classes + 1,) float64 scratch
    logits: np.ndarray,  # (n_texts, n_classes) float32, updated in place.
) -> None:
    """Weight the logits, and add the intercepts and each text's scores over sqrt(its length)."""
    n_classes, n_tokens = logits.shape[1], offsets[len(logits)] if len(table.slots) else 0
    for index in range(n_tokens):  # A separate pass, so that the cache misses overlap.
        _prefetch_slot(table.slots, keys, 2 * (index + _PREFETCH_DISTANCE) + 1)
        bigram_ranges[index] = get_value(table.slots, keys[2 * index + 1])
        simd.prefetch(table.ratios, bigram_ranges[index] >> 32, 0)
    for text in range(len(logits)):
        for label in range(n_classes + 1):
            sums[label] = 0
        for first in range(offsets[text], offsets[text + 1] if n_tokens else 0, _BLOCK_SIZE):
            total = simd.broadcast(0.0, LINE_SIZE)
            for index in range(first, min(first + _BLOCK_SIZE, offsets[text + 1])):
                token, entry_range = keys[uint64(2 * index)] - 1, bigram_ranges[uint64(index)]
                scores, row, is_new = cached, max(token, 0), token >= 0
                if row >= len(cached):
                    scores, row = uncached, row - len(cached)
                if n_classes <= MAX_DENSE_CLASSES:
                    ratios = simd.load(table.ratios, entry_range >> 32, 0, LINE_SIZE)
                    total = simd.add_scaled(total, is_new, simd.load(scores, row, 0, LINE_SIZE))
                    total = simd.add_scaled(total, weights[1], ratios)
                    continue
                for label in range(n_classes * is_new):
                    sums[uint64(label)] += scores[uint64(row), uint64(label)]
                _add_entries(table, entry_range, weights[1], sums)
            for label in range(n_classes if n_classes <= MAX_DENSE_CLASSES else 0):
                sums[label] += simd.get_lane(total, label)
        scale = 1 / np.sqrt(max(offsets[text + 1] - offsets[text], 1))
        for label in range(n_classes):
            score = scale * (sums[label] + sums[n_classes])
            logits[text, label] = weights[0] * logits[text, label] + score + weights[label + 3]


@kernel
def gather_log_ratios(
    table: LogRatioTable, keys: np.ndarray, labels: np.ndarray, n_classes: int, sums: np.ndarray
) -> None:
    """Add to ``sums[i]`` the log ratio of the feature ``keys[i]`` for the class ``labels[i]``."""
    for index in range(len(keys)):
        entry_range = get_value(table.slots, keys[index])
        for entry in range(entry_range >> 32, (entry_range >> 32) + (entry_range & 0xFFFFFFFF)):
            if (table.classes[entry] == labels[index]) | (table.classes[entry] == n_classes):
                sums[index] += table.ratios[entry]
