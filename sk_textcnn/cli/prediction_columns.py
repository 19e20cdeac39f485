"""The columns that ``predict`` adds. ``--help`` doesn't import this module, which loads numba."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from sk_textcnn.cli.io.source import TypedCell
from sk_textcnn.inference.labels import resolve_thresholds, select_top_k
from sk_textcnn.predictor import Predictor

N_PHRASES = 3  # The number of phrases in the "explanation" column.
PROBABILITY_STEPS = 10_000  # Probabilities are written with four decimals.


class Annotator:
    """Computes the output columns in ``names`` for a batch of texts."""

    def __init__(
        self, predictor: Predictor, top_k: int, thresholds: list[str], explain: bool, separator: str
    ) -> None:
        self._predictor, self._explain, self._separator = predictor, explain, separator
        self._classes = predictor._model.classes
        self._labels = np.array(list(map(str, predictor.classes_)), object)
        self._top_k = min(top_k, len(self._labels))
        self._thresholds = self._parse_thresholds(thresholds)
        values = (step / PROBABILITY_STEPS for step in range(PROBABILITY_STEPS + 1))
        self._cells = np.array([TypedCell.from_value(p, f"{p:.4f}") for p in values], object)
        ranks = ["", *(f"_{k}" for k in range(2, self._top_k + 1))]
        self.names = [f"{name}{rank}" for rank in ranks for name in ("prediction", "probability")]
        # "prediction" is empty below the threshold, so the top-ranked label needs its own column.
        self._has_top_label = bool(thresholds) and self._top_k > 1 and not predictor.multilabel
        self.names += ["prediction_1"] if self._has_top_label else []
        self.names += ["explanation"] if explain else []

    def annotate(self, texts: list[str]) -> list[list[str]]:
        """Return cells of shape (len(names), len(texts)). A blank text gets empty cells."""
        has_text = np.fromiter(map(bool, map(str.strip, texts)), bool, len(texts))
        cells = np.full((len(self.names), len(texts)), "", object)
        if nonblank := list(compress(texts, has_text.tolist())):
            rank = self._rank_labels if self._predictor.multilabel else self._rank_classes
            logits = self._predictor._predict_texts(nonblank, lambda _, logits: logits)
            columns = rank(logits, self._classes.compute_probabilities(logits))
            if self._explain:
                columns.append(np.array(list(self._format_explanations(nonblank)), object))
            cells[:, has_text] = columns
        return cells.tolist()

    def _parse_thresholds(self, arguments: Sequence[str]) -> np.ndarray:
        """Return a threshold for each class, from arguments of the form ``P`` or ``LABEL=P``."""
        try:
            by_label = {label: float(p) for label, _, p in (x.rpartition("=") for x in arguments)}
        except ValueError:
            raise ValueError(f"--min-probability takes P or LABEL=P; got {arguments}.") from None
        defaults = resolve_thresholds(self._classes, by_label.pop("", None))
        if unknown := by_label.keys() - set(self._labels):
            raise ValueError(f"--min-probability names {unknown}; try {list(self._labels)!r:.200}.")
        return resolve_thresholds(self._classes, list(map(by_label.get, self._labels, defaults)))

    def _rank_classes(self, logits: np.ndarray, probabilities: np.ndarray) -> list[np.ndarray]:
        # The predicted class comes first, although a binary threshold may pick the less probable.
        scores = self._classes.predict_indicator(logits) if self._classes.is_binary else logits
        ranked = select_top_k(scores.astype(np.float32, copy=False), self._top_k)
        rows, best, columns = np.arange(len(probabilities)), ranked[:, 0], []
        for indices in ranked.T:
            columns += [self._labels[indices], self._to_cells(probabilities[rows, indices])]
        prediction = np.where(probabilities[rows, best] >= self._thresholds[best], columns[0], "")
        return [prediction, *columns[1:], *([columns[0]] if self._has_top_label else [])]

    def _rank_labels(self, logits: np.ndarray, probabilities: np.ndarray) -> list[np.ndarray]:
        """Join the labels that reach their thresholds, then list ``top_k - 1`` of the others."""
        is_predicted = probabilities >= self._thresholds
        n_predicted = is_predicted.sum(axis=1)
        ranked = np.lexsort([-probabilities, ~is_predicted])[:, : n_predicted.max() + self._top_k]
        tables = self._labels[ranked], self._to_cells(np.take_along_axis(probabilities, ranked, 1))
        columns, rows = [], np.arange(len(probabilities))
        for cells in tables:
            pairs = zip(cells.tolist(), n_predicted.tolist(), strict=True)
            columns.append(np.array([self._separator.join(row[:n]) for row, n in pairs], object))
        for offset in range(self._top_k - 1):
            rank = np.minimum(n_predicted + offset, ranked.shape[1] - 1)
            exists = n_predicted + offset < ranked.shape[1]
            columns += [np.where(exists, cells[rows, rank], "") for cells in tables]
        return columns

    def _to_cells(self, probabilities: np.ndarray) -> np.ndarray:
        return self._cells[np.rint(probabilities * PROBABILITY_STEPS).astype(int)]

    def _format_explanations(self, texts: list[str]) -> Iterator[str]:
        for result in self._predictor.explain(texts):
            cell = "; ".join(f"{p.text} ({p.weight:+.2f})" for p in result.get_phrases(N_PHRASES))
            yield f"{result.label}: {cell}" if self._predictor.multilabel else cell
