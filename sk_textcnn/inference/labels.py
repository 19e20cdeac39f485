"""Conversion of logits to labels and probabilities, with optional thresholds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from sk_textcnn.utils import param_validation as constraints

DEFAULT_THRESHOLD = 0.5
PROBABILITY = constraints.number("a number from 0 to 1", Real, lambda value: 0 <= value <= 1)
THRESHOLD = constraints.AUTO | PROBABILITY | constraints.instance_of("a dict by label", Mapping)


class TargetFormat(StrEnum):
    """The format of ``y`` in ``fit``, in which predictions are also returned."""

    VALUES = "values"  # One label per sample.
    MATRIX = "matrix"  # An indicator matrix.
    LISTS = "lists"
    SETS = "sets"


@dataclass(frozen=True, eq=False)
class LabelEncoding:
    values: np.ndarray  # (n_classes,): the label of each output.
    format: TargetFormat
    multilabel: bool  # Whether the outputs are independent (sigmoid) or exclusive (softmax).
    # The decision threshold: of values[1] if binary; of all labels, or of each, if multi-label.
    threshold: Any = DEFAULT_THRESHOLD

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_binary(self) -> bool:
        return len(self) == 2 and self.format == TargetFormat.VALUES

    def predict(self, logits: np.ndarray) -> np.ndarray:
        if self.format == TargetFormat.VALUES:
            return self.values.take(self.predict_indices(logits))
        return self.format_targets(self.predict_indicator(logits))

    def predict_indices(self, logits: np.ndarray) -> np.ndarray:
        """Return each text's predicted class or, for multi-label data, its most probable label."""
        if self.multilabel or self.threshold == DEFAULT_THRESHOLD:
            return logits.argmax(1)
        return (self.compute_probabilities(logits)[:, 1] >= self.threshold).astype(np.intp)

    def predict_indicator(self, logits: np.ndarray) -> np.ndarray:
        """Return the predictions as a boolean matrix of shape (n_texts, n_classes)."""
        if self.multilabel:
            with np.errstate(divide="ignore"):  # A threshold of 0 or 1 has an infinite logit.
                return logits > np.log(self.threshold) - np.log(1 - self.threshold)
        return self.predict_indices(logits)[:, None] == np.arange(len(self))

    def replace_threshold(self, decision_threshold: Any) -> "LabelEncoding":
        """Return a copy with the classifier's ``decision_threshold``. "auto" changes nothing."""
        if constraints.AUTO.accepts(decision_threshold):
            return self
        THRESHOLD.check("decision_threshold", decision_threshold)
        if not (self.multilabel or self.is_binary):
            raise ValueError(
                f"decision_threshold={decision_threshold!r:.80} needs binary or multi-label "
                f"targets, but there are {len(self):,} exclusive classes. Leave it at 'auto'."
            )
        if not isinstance(decision_threshold, Mapping):
            return replace(self, threshold=float(decision_threshold))
        thresholds = _expand_thresholds(self, "decision_threshold", decision_threshold, np.nan)
        is_set = ~np.isnan(thresholds)
        if self.multilabel:
            return replace(self, threshold=np.where(is_set, thresholds, self.threshold))
        if is_set.sum() != 1:
            raise ValueError(
                "For binary targets, decision_threshold must name exactly one label; "
                f"got {decision_threshold!r:.80}."
            )
        return replace(self, threshold=float(thresholds[1] if is_set[1] else 1 - thresholds[0]))

    def describe_threshold(self) -> float | dict[Any, float] | None:
        """Return the public ``decision_threshold_``, which is None for multi-class targets."""
        if np.ndim(self.threshold):
            return dict(zip(self.values.tolist(), self.threshold.tolist(), strict=True))
        return self.threshold if self.multilabel or self.is_binary else None

    def predict_top_k(self, predict: Callable[..., np.ndarray], k: int) -> tuple[np.ndarray, ...]:
        """Return labels and probabilities. ``predict`` applies a logit decoder to the texts."""
        if not (constraints.POSITIVE_INT.accepts(k) and k <= len(self)):
            raise ValueError(
                f"k must be from 1 to {len(self):,}, the number of classes; got {k!r}."
            )

        def decode_top_k(classes: LabelEncoding, logits: np.ndarray) -> np.ndarray:
            indices = select_top_k(logits, k)
            return np.c_[
                indices, np.take_along_axis(self.compute_probabilities(logits), indices, 1)
            ]

        indices, probabilities = np.hsplit(predict(decode_top_k), 2)
        return self.values[indices.astype(np.intp)], probabilities

    def format_targets(self, indicator: np.ndarray) -> np.ndarray:
        if self.format == TargetFormat.MATRIX:
            return indicator.astype(int)
        collect = set if self.format == TargetFormat.SETS else list
        labels = iter(self.values[indicator.nonzero()[1]].tolist())
        rows = (collect(islice(labels, n_labels)) for n_labels in indicator.sum(axis=1).tolist())
        return np.fromiter(rows, object, len(indicator))

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        logits = logits.astype(np.float64)
        return logits[:, 1] - logits[:, 0] if self.is_binary else logits

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(self.compute_log_probabilities(logits))

    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return compute_log_probabilities(logits.astype(np.float64), self.multilabel)


def compute_log_probabilities(logits: np.ndarray, multilabel: bool) -> np.ndarray:
    """Apply log-sigmoid if ``multilabel`` is set, and log-softmax otherwise."""
    if multilabel:
        return np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def select_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the column indices of each row's ``k`` highest scores, in descending order."""
    if k == 1:  # Sorting many classes takes longer than predicting them.
        return scores.argmax(axis=1, keepdims=True)
    return np.argsort(-scores, axis=1, kind="stable")[:, :k]


def resolve_thresholds(classes: LabelEncoding, min_probability: Any) -> np.ndarray:
    """Return one ``min_probability`` per class. A missing one leaves the prediction unchanged."""
    default = np.nextafter(classes.threshold, 1) if classes.multilabel else 0.0
    return _expand_thresholds(classes, "min_probability", min_probability, default)


def _expand_thresholds(classes: LabelEncoding, name: str, value: Any, default: Any) -> np.ndarray:
    """Return one threshold per class, from None, a number, a sequence or a mapping by label."""
    labels = classes.values.tolist()
    if hasattr(value, "items"):  # A dict or a Series.
        by_label = dict(value.items())
        if unknown := by_label.keys() - set(labels):
            raise ValueError(f"{name} names {unknown}, but the labels are {labels!r:.200}.")
    elif isinstance(value, list | tuple | np.ndarray):
        if len(value) != len(labels):
            raise ValueError(f"{name} has {len(value)} numbers for {len(labels)} labels.")
        by_label = dict(zip(labels, value, strict=True))
    else:
        by_label = {} if value is None else dict.fromkeys(labels, value)
    for threshold in by_label.values():
        PROBABILITY.check(name, threshold)
    return np.fromiter(map(by_label.get, labels, np.full(len(labels), default)), float)


def predict_above_thresholds(
    thresholds: np.ndarray, classes: LabelEncoding, logits: np.ndarray
) -> np.ndarray:
    indicator = classes.compute_probabilities(logits) >= thresholds
    if not classes.multilabel:
        indicator &= classes.predict_indicator(logits)
    if classes.format != TargetFormat.VALUES:
        return classes.format_targets(indicator)
    labels = classes.predict(logits).astype(object)
    labels[~indicator.any(axis=1)] = None
    return labels
