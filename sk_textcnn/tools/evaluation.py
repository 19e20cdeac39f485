"""Scores, calibration, thresholds and errors of a model's probabilities on labeled samples."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, product
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import betaincinv
from sklearn.calibration import CalibrationDisplay
from sklearn.preprocessing import MultiLabelBinarizer

from sk_textcnn.estimators.serialization import get_fitted_steps
from sk_textcnn.tools import comparison
from sk_textcnn.tools.plotting import get_font_families
from sk_textcnn.training.dataset import Dataset
from sk_textcnn.utils import import_extra

TARGET_PRECISIONS = (0.9, 0.95, 0.99)
THRESHOLD_CONFIDENCE = 0.95  # Of the one-sided lower bound on a threshold's precision.
THRESHOLD_STEPS = 10_000  # Thresholds have four decimals.
MIN_CANDIDATE_PROBABILITY = 0.05  # The lowest threshold that is tried for multi-label data.
MAX_BATCH_SCORES = 2**22
N_CALIBRATION_BINS = 15
N_CONFUSIONS = 10

LabelLists = Sequence[Sequence[str]]  # Each sample's labels.


class Evaluation:
    """A model's predictions beside the true labels.

    ``probabilities``, of shape (n_samples, n_classes), stores only the candidates for a prediction:
    each sample's predicted class or, for multi-label data, its labels above a minimum probability.
    ``y_pred``, of the same shape, is the indicator matrix of the predictions.
    """

    def __init__(
        self,
        classes: Sequence[Any],
        true_labels: LabelLists,
        probabilities: sparse.csr_array,
        y_pred: sparse.csr_array,
        texts: list[str],
        multilabel: bool,
    ) -> None:
        self.true_labels, self.multilabel = true_labels, multilabel
        self.classes = list(map(str, classes))
        self.labels = list(dict.fromkeys(chain(self.classes, *true_labels)))  # Unknown ones last.
        self.y_true = _binarize_labels(true_labels, self.labels)
        probabilities.resize(self.y_true.shape)
        y_pred.resize(self.y_true.shape)
        self.probabilities, self.y_pred = probabilities, y_pred
        self.predicted_probabilities = probabilities.multiply(y_pred)
        self.sample_scores = comparison.compute_sample_scores(self.y_true, self.y_pred)
        self.top_probabilities = np.sort(probabilities.max(axis=1).toarray())
        entries = probabilities.tocoo()
        self.candidates = pd.DataFrame({"label": entries.col, "probability": entries.data})
        pairs = zip(entries.row.tolist(), entries.col.tolist(), strict=True)
        is_correct = [self.labels[label] in true_labels[sample] for sample, label in pairs]
        self.candidates["is_correct"] = np.array(is_correct, bool)
        keys = [m.row * np.int64(m.shape[1]) + m.col for m in (entries, y_pred.tocoo())]
        self.candidates["is_predicted"] = np.isin(*keys)
        self.groups = comparison.group_duplicates(texts, self.y_true.argmax(axis=1))
        self.candidates["weight"] = 1 / np.bincount(self.groups)[self.groups[entries.row]]

    @classmethod
    def from_model(cls, model: Any, texts: list[str], true_labels: LabelLists) -> Self:
        classes = get_fitted_steps(model).model.classes
        probabilities, y_pred = _predict_candidates(model, texts, classes.values.tolist())
        return cls(model.classes_, true_labels, probabilities, y_pred, texts, classes.multilabel)

    @classmethod
    def from_cross_validation(
        cls, model: Any, texts: list[str], labels: list[Any], n_folds: int, verbose: bool
    ) -> Self:
        """Evaluate out-of-fold predictions. ``labels`` holds strings, or lists of strings."""
        multilabel = isinstance(labels[0], list)
        true_labels = labels if multilabel else [[label] for label in labels]
        classes, y = sorted(set(chain(*true_labels))), np.fromiter(labels, object)

        def predict(fitted: Any, test_texts: np.ndarray) -> sparse.csr_array:
            return sparse.hstack(_predict_candidates(fitted, test_texts.tolist(), classes), "csr")

        (folds,), _ = comparison.cross_validate([model], texts, y, n_folds, verbose, predict)
        sample_order = np.concatenate([fold.test for fold in folds]).argsort()
        stacked = sparse.vstack([fold.predictions for fold in folds], "csr")[sample_order]
        probabilities, y_pred = stacked[:, : len(classes)], stacked[:, len(classes) :].astype(int)
        return cls(classes, true_labels, probabilities, y_pred, texts, multilabel)

    def summarize(self) -> dict[str, Any]:
        """Return the figures that ``evaluate --json`` prints."""
        label_scores, n_true = self._score_labels(), self.y_true.sum(axis=0)
        predicted = self.candidates[self.candidates.is_predicted]
        thresholds = _recommend_thresholds(self.candidates, n_true.sum())
        for entry in thresholds:
            threshold = np.inf if entry["threshold"] is None else entry["threshold"]
            entry["kept"] = float(self._compute_coverage(threshold))
        indices_by_label = self.candidates.groupby("label").indices
        label_thresholds = {
            name: _recommend_thresholds(
                self.candidates.take(indices_by_label.get(index, [])), count
            )
            for index, (name, count) in enumerate(zip(self.classes, n_true, strict=False))
            if count
        }
        return {
            "rows": len(self.true_labels),
            "multilabel": self.multilabel,
            **self.sample_scores.mean().to_dict(),
            "classes": label_scores.to_dict("index"),
            "unknown_labels": label_scores.rows[self.labels[len(self.classes) :]].to_dict(),
            "confusions": self._count_confusions(),
            "calibration": {
                "confidence": float(predicted.probability.sum() / max(len(predicted), 1)),
                "precision": float(predicted.is_correct.sum() / max(len(predicted), 1)),
                "error": compute_calibration_error(predicted.probability, predicted.is_correct),
            },
            "thresholds": thresholds,
            "label_thresholds": label_thresholds,
        }

    def compare_with(self, other: Self) -> dict[str, Any]:
        """Return the paired differences to another model's evaluation on the same samples."""
        result: dict[str, Any] = {}
        for score in comparison.MARGIN_COLUMNS:
            differences = self.sample_scores[score] - other.sample_scores[score]
            result[score] = {"other": other.sample_scores[score].mean(), "gap": differences.mean()}
            result[score]["margin"] = comparison.compute_margin(differences, self.groups)
        scores = self._score_labels().assign(other_f1=other._score_labels().f1)
        scores["change"] = scores.f1 - scores.other_f1
        worse = scores[scores.change < 0].sort_values("change", kind="stable")
        columns = worse[["f1", "other_f1", "rows"]].reset_index(names="label")
        return result | {"worse": columns.to_dict("records")}

    def find_errors(self) -> list[int]:
        """Return the indices of the misclassified samples, the most confident first."""
        errors = np.flatnonzero(self.sample_scores.accuracy == 0)
        # For multi-label data, use the largest distance between a probability and its target.
        confidence = (
            abs(self.probabilities - self.y_true) if self.multilabel else self.probabilities
        )
        return errors[np.argsort(-confidence.max(axis=1).toarray()[errors], kind="stable")].tolist()

    def get_predictions(self, sample_index: int) -> dict[str, float]:
        """Return a sample's predicted labels with their probabilities, in descending order."""
        matrix = self.predicted_probabilities
        entries = slice(*matrix.indptr[sample_index : sample_index + 2])
        pairs = zip(matrix.indices[entries], matrix.data[entries].tolist(), strict=True)
        return {self.labels[label]: p for label, p in sorted(pairs, key=lambda pair: -pair[1])}

    def plot(self) -> Any:
        """Return a figure of the calibration, precision against coverage, and the confusions."""
        pyplot = import_extra("matplotlib.pyplot", extra="plot")
        figure, (left, middle, right) = pyplot.subplots(1, 3, figsize=(15, 4.5))
        figure.set_layout_engine("constrained")
        if len(self.candidates):
            y_true, y_prob = self.candidates.is_correct, self.candidates.probability
            style = {"n_bins": 10, "strategy": "uniform", "name": "Model", "ax": left}
            CalibrationDisplay.from_predictions(y_true, y_prob, pos_label=True, **style)
        left.set(xlabel="Probability", ylabel="Fraction correct", title="Calibration")
        thresholds, precision, _, _ = _compute_precision_curve(self.candidates)
        middle.plot(100 * self._compute_coverage(thresholds), 100 * precision)
        middle.set(xlabel="Rows kept, %", ylabel="Precision, %", title="Abstention")
        confusions = self._count_confusions()[::-1]
        names = [f"{each['label']:.30} → {each['prediction']:.30}" for each in confusions]
        right.barh(range(len(names)), [each["rows"] for each in confusions])
        right.set_yticks(range(len(names)), names, fontfamily=get_font_families(), parse_math=False)
        right.set(xlabel="Rows", title="Most frequent confusions")
        return figure

    def _score_labels(self) -> pd.DataFrame:
        """Return precision, recall, F1 and support of each label that is true or predicted."""
        n_correct = self.y_true.multiply(self.y_pred).sum(axis=0)
        n_true, n_predicted = self.y_true.sum(axis=0), self.y_pred.sum(axis=0)
        scores = pd.DataFrame({"precision": n_correct / np.maximum(n_predicted, 1)}, self.labels)
        scores["recall"] = n_correct / np.maximum(n_true, 1)
        scores["f1"] = 2 * n_correct / np.maximum(n_true + n_predicted, 1)
        return scores.assign(rows=n_true)[n_true + n_predicted > 0]

    def _compute_coverage(self, thresholds: Any) -> Any:
        """Return the fraction of the samples that keep a prediction at each threshold."""
        return 1 - self.top_probabilities.searchsorted(thresholds) / len(self.top_probabilities)

    def _count_confusions(self) -> list[dict[str, Any]]:
        counts: Counter[tuple[str, str]] = Counter()
        for index in self.find_errors():
            true, predicted = set(self.true_labels[index]), set(self.get_predictions(index))
            counts.update(product(sorted(true - predicted), sorted(predicted - true)))
        most_common = counts.most_common(N_CONFUSIONS)
        return [{"label": pair[0], "prediction": pair[1], "rows": n} for pair, n in most_common]


def compute_calibration_error(confidence: Any, is_correct: Any) -> float:
    """Return the expected calibration error, over confidence bins of equal width."""
    bins = np.minimum((confidence * N_CALIBRATION_BINS).astype(int), N_CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - is_correct)).sum() / max(len(bins), 1))


def count_training_samples(model: Any, texts: list[str], true_labels: LabelLists) -> int:
    """Count the samples whose text and labels the model was trained on, by its stored hashes."""
    steps = get_fitted_steps(model)
    classes, encoder = steps.model.classes, steps.model.encoder
    known_labels = set(names := list(map(str, classes.values)))
    indices = [index for index, labels in enumerate(true_labels) if known_labels.issuperset(labels)]
    if not (indices and encoder):
        return 0
    y_true = _binarize_labels([true_labels[index] for index in indices], names)
    targets = y_true.astype(np.int8).toarray() if classes.multilabel else y_true.argmax(axis=1)
    ids = encoder.encode_parallel([texts[index] for index in indices], None)
    return int(np.sum(~steps.result.statistics.is_new(Dataset.from_targets(ids, targets, classes))))


def _binarize_labels(label_lists: LabelLists, names: list[str]) -> sparse.csr_array:
    binarizer = MultiLabelBinarizer(classes=names, sparse_output=True)
    return sparse.csr_array(binarizer.fit_transform(label_lists))


def _predict_candidates(
    estimator: Any, texts: list[str], labels: list[Any]
) -> list[sparse.csr_array]:
    """Return ``probabilities`` and ``y_pred``, by ``labels``: a superset of the model's classes."""
    model, batches = get_fitted_steps(estimator).model, []
    if model.encoder is None:
        raise ValueError("The model was fitted on bare ids, so it can't read texts.")
    batch_size = MAX_BATCH_SCORES // len(model.classes) + 1
    for start in range(0, len(texts), batch_size):
        logits = model.predict_blocks([texts[start : start + batch_size]], lambda _, logits: logits)
        probabilities = model.classes.compute_probabilities(logits)
        is_candidate = y_pred = model.classes.predict_indicator(logits)
        if model.classes.multilabel:
            is_candidate = y_pred | (probabilities >= MIN_CANDIDATE_PROBABILITY)
        batches.append([sparse.csr_array(probabilities * is_candidate), sparse.csr_array(y_pred)])
    columns = pd.Index(labels).get_indexer(model.classes.values.tolist())
    to_labels = sparse.eye_array(len(labels), dtype=int, format="csr")[columns]
    return [sparse.vstack(parts, "csr") @ to_labels for parts in zip(*batches, strict=True)]


def _compute_precision_curve(candidates: pd.DataFrame) -> tuple[np.ndarray, ...]:
    """Return ascending thresholds, with the precision, true positives and support at each.

    The support is the number of predictions, in which a group of near-duplicates counts once.
    """
    rounded = np.floor(candidates.probability.to_numpy() * THRESHOLD_STEPS) / THRESHOLD_STEPS
    thresholds, bins = np.unique(rounded, return_inverse=True)
    n_predicted, n_correct, support = (
        np.bincount(bins, weights)[::-1].cumsum()[::-1]
        for weights in (None, candidates.is_correct, candidates.weight)
    )
    return thresholds, n_correct / n_predicted, n_correct, support


def _recommend_thresholds(candidates: pd.DataFrame, n_true: int) -> list[dict[str, Any]]:
    """Return the lowest threshold whose Clopper-Pearson bound reaches each target precision."""
    thresholds, precision, n_correct, support = _compute_precision_curve(candidates)
    successes = precision * support
    lower_bounds = betaincinv(successes, support - successes + 1, 1 - THRESHOLD_CONFIDENCE)
    entries = []
    for target in TARGET_PRECISIONS:
        entry = {"precision": target, "threshold": None, "recall": 0.0, "support": 0}
        if (is_reached := lower_bounds >= target).any():
            index = is_reached.argmax()
            entry["threshold"], entry["recall"] = thresholds[index], n_correct[index] / n_true
            entry["support"] = round(support[index])
        entries.append(entry)
    return entries
