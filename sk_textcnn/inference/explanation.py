"""Exact attribution of a class's score to phrases, and its display in a terminal or a notebook.

With 1-max pooling each feature comes from one window, and the output layer is linear, so a feature
times its weight is that window's contribution. A naive Bayes score belongs to its word or bigram.
"""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from sk_textcnn.inference.model import Model
from sk_textcnn.kernels.simd import allocate_aligned
from sk_textcnn.text.offsets import encode_with_offsets
from sk_textcnn.text.vocabulary import WordBatch
from sk_textcnn.utils.ragged import Ragged

MAX_DISPLAYED_PHRASES, MAX_DISPLAYED_TEXTS, BAR_WIDTH = 5, 50, 12
MAX_BLOCK_TEXTS, MAX_BLOCK_SCORES = 2048, 2**22

# Blue and orange are distinguishable with color blindness, and on light and dark pages.
_POSITIVE_RGB, _NEGATIVE_RGB = "0,114,255", "255,120,0"


class Phrase(NamedTuple):
    """A span of the text, and its contribution to the score.

    Attributes
    ----------
    text : str
        The original text from ``start`` to ``end``.
    start, end : int
        Character offsets, before any normalization.
    weight : float
        Positive if it supports the label, and negative if it opposes it.
    """

    text: str
    start: int
    end: int
    weight: float


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """One text's score for one label: exactly ``bias`` plus the weights of ``phrases``.

    Attributes
    ----------
    text : str
    label
        The class that is explained.
    score : float
        Its ``decision_function``. With two classes, the log-odds of ``label``.
    bias : float
        The part of the score that comes from no word.
    phrases : list of Phrase
        Highest weight first. They overlap.
    """

    text: str
    label: Any
    score: float
    bias: float
    _records: np.ndarray  # (n_phrases,) records of start, end and weight.

    @cached_property
    def phrases(self) -> list[Phrase]:
        # Lazy, since creating millions of objects costs more than computing their weights.
        return self.get_phrases(len(self._records))

    def get_phrases(self, n: int) -> list[Phrase]:
        """Return ``phrases[:n]`` without creating the others."""
        return [Phrase(self.text[a:b], a, b, weight) for a, b, weight in self._records[:n].tolist()]

    def __repr__(self) -> str:
        top = sorted(self.phrases, key=lambda phrase: -abs(phrase.weight))[:MAX_DISPLAYED_PHRASES]
        lines = [f"{_escape_line(str(self.label))} ({self.score:+.2f}): {_escape_line(self.text)}"]
        for phrase in sorted(top, key=lambda phrase: -phrase.weight):
            length = round(BAR_WIDTH * abs(phrase.weight / (top[0].weight or 1)))
            bar = ("+" if phrase.weight > 0 else "-") * length
            lines.append(f"  {phrase.weight:+6.2f} {bar:{BAR_WIDTH}} {_escape_line(phrase.text)}")
        rest = self.score - sum(phrase.weight for phrase in top)
        n_others = len(self.phrases) - len(top)
        lines.append(f"  {rest:+6.2f} {'':{BAR_WIDTH}} (the bias and {n_others} other phrases)")
        return "\n".join(lines)

    def to_html(self) -> str:
        """Return the text, highlighted blue where it supports the label and orange where not."""
        density = np.zeros(len(self.text))
        for phrase in self.phrases:
            density[phrase.start : phrase.end] += phrase.weight / (phrase.end - phrase.start)
        opacities = np.round(0.6 * density / (np.abs(density).max(initial=0) or 1), 2).tolist()
        elements = []
        for alpha, run in groupby(zip(opacities, self.text, strict=True), key=lambda pair: pair[0]):
            style = f"background:rgba({_POSITIVE_RGB if alpha > 0 else _NEGATIVE_RGB},{abs(alpha)})"
            characters = html.escape("".join(character for _, character in run))
            elements.append(f'<span style="{style}">{characters}</span>')
        # The classes keep MathJax from reading "$5 or $6" as a formula.
        return (
            '<p class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap;line-height:1.7">'
            f"<b>{html.escape(str(self.label))}</b> ({self.score:+.2f}) {''.join(elements)}</p>"
        )

    _repr_html_ = to_html


class Explanations(list[Explanation]):
    """A list that displays its first items in their own format."""

    def __repr__(self) -> str:
        return "\n\n".join([*map(repr, self[:MAX_DISPLAYED_TEXTS]), *self._format_remainder("{}")])

    def _repr_html_(self) -> str:
        paragraphs = map(Explanation.to_html, self[:MAX_DISPLAYED_TEXTS])
        return "".join([*paragraphs, *self._format_remainder("<p>{}</p>")])

    def _format_remainder(self, template: str) -> list[str]:
        n_hidden = len(self) - MAX_DISPLAYED_TEXTS
        return [template.format(f"... and {n_hidden:,} more")] if n_hidden > 0 else []


def _escape_line(text: str) -> str:
    """Collapse whitespace, and escape the control characters that a terminal would interpret."""
    line = " ".join(text.split())
    return "".join(c if c.isprintable() or c == "\u200d" else ascii(c)[1:-1] for c in line)


class _Attributions(NamedTuple):
    rows: np.ndarray  # The index of the text.
    first_tokens: np.ndarray
    last_tokens: np.ndarray
    weights: np.ndarray


class Explainer:
    def __init__(self, model: Model) -> None:
        network = model.network
        self.model, self.architecture = model, network.architecture
        if self.architecture.pooling != "max":
            raise ValueError(
                "An explanation needs pooling='max', where each filter selects one phrase; "
                f"this model has pooling={self.architecture.pooling!r}."
            )
        if model.encoder is None:
            raise ValueError("This model was fitted on bare ids, so it has no text to explain.")
        self.encoder = model.encoder
        self.weights, self.biases = (
            model.calibration.network * network.weights[name].astype(float)
            for name in ("output", "output_bias")
        )
        self.biases += model.combiner.intercepts
        if self.model.classes.is_binary:  # The score is the difference of the two logits.
            self.weights = self.weights - self.weights[::-1]
            self.biases = self.biases - self.biases[::-1]

    def explain(self, texts: list[str], label: Any) -> Iterator[Explanation]:
        index = None if label is None else self._get_class_index(label)
        size = min(MAX_BLOCK_TEXTS, MAX_BLOCK_SCORES // len(self.biases) + 1)
        for start in range(0, len(texts), size):
            yield from self._explain_block(texts[start : start + size], index)

    def _get_class_index(self, label: Any) -> int:
        for index, value in enumerate(values := self.model.classes.values):
            if np.ndim(label) == 0 and value == label:
                return index
        raise ValueError(f"label must be one of {values.tolist()!r:.200}; got {label!r:.80}.")

    def _explain_block(self, texts: list[str], class_index: int | None) -> Iterator[Explanation]:
        (ids, spans), backend = encode_with_offsets(self.encoder, texts), self.model.numba_backend
        backend.grow_cache(len(ids.values), n_jobs=1)
        window_ends = allocate_aligned(len(texts), self.architecture.n_features, np.int32)
        features = backend.compute_features(ids, window_ends)
        if class_index is None:
            classes = self.model.classes.predict_indices(backend.compute_logits(ids))
        else:
            classes = np.full(len(texts), class_index)
        feature_weights = features * self.weights[classes]
        words = self.model.subword_encoder.encode(ids)
        spans = spans[ids.values < self.model.subword_encoder.first_byte]  # (n_tokens, 2)
        windows = self._attribute_windows(words.texts, window_ends, feature_weights)
        counts = self._attribute_naive_bayes(words, classes)
        scores = self.biases[classes] + feature_weights.sum(axis=1)
        scores += np.bincount(counts.rows, counts.weights, len(texts))
        biases = np.where(ids.lengths > 0, self.biases[classes], scores)

        rows, first, last, weights = map(np.concatenate, zip(windows, counts, strict=True))
        rows, *columns = _merge_phrases(rows, spans[first, 0], spans[last, 1], weights)
        records = np.rec.fromarrays(columns).view(np.ndarray)
        by_text = np.split(records, np.searchsorted(rows, np.arange(1, len(texts))))
        values = self.model.classes.values[classes]
        labels = list(values) if values.dtype.kind in "Mm" else values.tolist()
        return map(Explanation, texts, labels, scores.tolist(), biases.tolist(), by_text)

    def _attribute_naive_bayes(self, words: WordBatch, classes: np.ndarray) -> _Attributions:
        weights = self.model.combiner.compute_contributions(words, classes)
        if self.model.classes.is_binary:
            weights -= self.model.combiner.compute_contributions(words, 1 - classes)
        last, is_bigram = weights.nonzero()
        rows = words.texts.row_indices[last]
        return _Attributions(rows, last - is_bigram, last, weights[last, is_bigram])

    def _attribute_windows(
        self, tokens: Ragged, window_ends: np.ndarray, weights: np.ndarray
    ) -> _Attributions:
        rows, filters = np.nonzero((weights != 0) & (tokens.lengths > 0)[:, None])
        widths = np.repeat(self.architecture.filter_sizes, self.architecture.n_filters)[filters]
        ends, text_starts = window_ends[rows, filters], tokens.offsets[rows]
        first = text_starts + np.maximum(ends - widths + 1, 0)
        last = text_starts + np.minimum(ends, tokens.lengths[rows] - 1)
        return _Attributions(rows, first, last, weights[rows, filters])


def _merge_phrases(
    rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Sum the weights of equal spans, and sort by text and then by descending weight."""
    size = int(ends.max(initial=0)) + 1
    keys = np.ravel_multi_index((rows, starts, ends), (MAX_BLOCK_TEXTS, size, size))
    _, unique, inverse = np.unique(keys, return_index=True, return_inverse=True)
    totals = np.bincount(inverse, weights)
    order = np.lexsort((-totals, rows[unique]))
    return rows[unique[order]], starts[unique[order]], ends[unique[order]], totals[order]
