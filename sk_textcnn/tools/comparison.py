"""Cross-validation of several models on the same folds, their scores and margins of error."""

from collections.abc import Callable, Mapping
from itertools import batched
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import check_cv
from sklearn.utils import check_consistent_length
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from sk_textcnn.estimators.baselines import make_baselines
from sk_textcnn.estimators.classifier import TextCNNClassifier
from sk_textcnn.estimators.targets import check_labels, encode_targets, find_classes
from sk_textcnn.text.chinese import Segmenter, segmentation_hook
from sk_textcnn.text.inputs import check_texts
from sk_textcnn.text.normalization import normalize
from sk_textcnn.training.dataset import assign_folds, group_near_duplicates, hash_normalized_texts
from sk_textcnn.utils import param_validation as constraints

SCORE_NAMES = {"accuracy": "Accuracy", "macro_f1": "Macro-F1", "micro_f1": "Micro-F1"}
MARGIN_COLUMNS = {"accuracy": "noise", "macro_f1": "macro_f1_noise"}
Z_95 = 1.96

_MODELS = constraints.Constraint(
    "a dict from names to estimators",
    lambda models: (
        isinstance(models, Mapping)
        and bool(models)
        and all(hasattr(model, "fit") for model in models.values())
    ),
)

SegmentationCache = dict[tuple[Segmenter, str], tuple[str, float]]  # Joined words and seconds.


class FoldResult(NamedTuple):
    test: np.ndarray  # The indices of the test samples.
    predictions: Any
    fit_seconds: float
    texts_per_second: float


def compare(
    texts: Any,
    y: Any,
    models: Mapping[str, BaseEstimator] | None = None,
    cv: Any = 5,
    *,
    n_jobs: int | None = None,
    random_state: Any = 0,
    verbose: bool = False,
) -> pd.DataFrame:
    """Cross-validate models on the same folds.

    Parameters
    ----------
    texts : iterable of str, or table of text columns
        Several columns are joined, and every model receives the joined texts.
    y : array-like
        Labels, in any format that ``TextCNNClassifier.fit`` accepts.
    models : dict of estimators by name, default=None
        The default is ``TextCNNClassifier()`` and the four kinds of ``make_baseline``. Above 20
        million characters of text it omits ``"char-svm"``, which would need gigabytes.
    cv : int, splitter or iterable of (train, test) indices, default=5
        An integer gives shuffled folds, stratified unless the data is multi-label, with duplicates
        in one fold: texts that differ only in case, punctuation or numbers, unless they are a
        frequent template. ``None`` is 5. Other splits are used unchanged.
    n_jobs : int, default=None
        Number of parallel fits. They share the cores, which affects the reported times.
    random_state : int, NumPy generator or None, default=0
        Seeds the folds and, with one seed per fold, the models whose ``random_state`` is ``None``.
    verbose : bool, default=False
        Show a progress bar.

    Returns
    -------
    DataFrame with a row for each model
        ``accuracy``, ``macro_f1`` (over the labels in the test samples) and, for multi-label data,
        ``micro_f1`` are means over the folds, with standard deviations in ``_std`` columns.
        ``fit_seconds`` and ``texts_per_second`` (raw text to label) are medians, which excludes
        compilation in the first fold. Chinese is segmented once, but each model's times include the
        segmentation that it needs. ``noise`` is the 95% margin of error of the paired difference to
        the most accurate model, and ``macro_f1_noise`` the same for macro-F1.
        ``attrs["repeated_texts"]`` counts the duplicates of earlier texts.

    Examples
    --------
    >>> from sk_textcnn import load_sample, make_baseline
    >>> scores = compare(*load_sample(), {"svm": make_baseline("svm")}, cv=3)
    >>> bool(scores.loc["svm", "accuracy"] > 0.5)
    True
    """
    (_MODELS | constraints.NONE).check("models", models)
    constraints.RANDOM_STATE.check("random_state", random_state)
    texts, labels = check_texts(texts), check_labels(y)
    check_consistent_length(texts, labels.array)
    models = models or {"textcnn": TextCNNClassifier(), **make_baselines(texts)}
    classes = pd.Index(find_classes(labels).values.tolist())
    y = labels.array  # An indicator matrix for multi-label data, which every model accepts.

    results, groups = cross_validate(
        list(models.values()), texts, y, cv, verbose, _predict_labels, random_state, n_jobs
    )
    test = np.concatenate([fold.test for fold in results[0]])
    rows, sample_scores = [], []
    for folds in results:
        rows.append(_summarize_folds(folds, y, classes))
        y_pred = _to_indicator(np.concatenate([fold.predictions for fold in folds]), classes)
        sample_scores.append(compute_sample_scores(_to_indicator(y[test], classes), y_pred))
    table = pd.DataFrame(rows, pd.Index(list(models), name="model"))
    for score, column in MARGIN_COLUMNS.items():
        best = sample_scores[table[score].argmax()][score]
        table[column] = [compute_margin(each[score] - best, groups[test]) for each in sample_scores]
    table.attrs["repeated_texts"] = len(texts) - len(np.unique(groups))
    return table


def cross_validate(
    models: list[BaseEstimator],
    texts: list[str],
    y: np.ndarray,
    cv: Any,
    verbose: bool,
    predict: Callable[[Any, np.ndarray], Any],  # Takes a fitted model and the test texts.
    random_state: Any = 0,
    n_jobs: int | None = None,
) -> tuple[list[tuple[FoldResult, ...]], np.ndarray]:
    """Fit a clone of each model on each fold. Return results[model][fold], and the text groups."""
    X, labels = np.array(texts, object), check_labels(y)
    targets = encode_targets(find_classes(labels), labels)
    groups, rng = group_duplicates(texts, targets), constraints.make_generator(random_state)
    folds = _make_folds(cv, X, groups, targets, rng)
    seeds = rng.integers(2**31, size=len(folds)).tolist()
    cache: SegmentationCache = {}

    def run_fold(model: Any, train: np.ndarray, test: np.ndarray) -> FoldResult:
        _, fit_seconds = _time_call(cache, model.fit, X[train], y[train])
        predictions, seconds = _time_call(cache, predict, model, X[test])
        return FoldResult(np.arange(len(X))[test], predictions, fit_seconds, len(test) / seconds)

    results = Parallel(n_jobs, return_as="generator")(
        delayed(run_fold)(clone_with_seed(model, seed), *fold)
        for model in models
        for fold, seed in zip(folds, seeds, strict=True)
    )
    n_fits = len(models) * len(folds)
    progress = tqdm(results, "Cross-validating", n_fits, False, unit="fit", disable=not verbose)
    return list(batched(progress, len(folds), strict=True)), groups


def group_duplicates(texts: list[str], targets: np.ndarray) -> np.ndarray:
    """Return each text's group index, which is equal for near-duplicates.

    These differ only in case, whitespace, punctuation or numbers. Templates are the exception: see
    ``group_near_duplicates``.
    """
    texts = [normalize(text, lowercase=True) for text in texts]
    keys = ["".join(text.split()) for text in texts]
    exact_groups = pd.factorize(np.array(keys, dtype=object))[0]
    groups = group_near_duplicates(exact_groups, hash_normalized_texts(texts), targets)
    return pd.factorize(groups)[0]


def clone_with_seed(model: BaseEstimator, seed: int) -> BaseEstimator:
    params = model.get_params()
    unseeded = [name for name in params if name.endswith("random_state") and params[name] is None]
    copy = clone(model)
    copy.set_params(**dict.fromkeys(unseeded, seed))  # FrozenEstimator.set_params returns None.
    return copy


def compute_sample_scores(y_true: sparse.csr_array, y_pred: sparse.csr_array) -> pd.DataFrame:
    """Return a row for each sample of two indicator matrices. The column means are the scores.

    Macro-F1 is the mean over the labels in ``y_true``. F1 is not a mean over samples, so each
    sample's value is the score plus its first-order influence on the score (the delta method).
    """
    true_positives, occurrences = y_true.multiply(y_pred), y_true + y_pred

    def linearize_f1(hits: Any, counts: Any, is_included: np.ndarray) -> np.ndarray:
        totals = np.maximum(counts.sum(axis=0), 1)
        f1, weights = 2 * hits.sum(axis=0) / totals, is_included / totals
        influence = 2 * hits @ weights - counts @ (f1 * weights)
        return (f1 @ is_included + len(influence) * influence) / max(is_included.sum(), 1)

    hits, counts = true_positives.sum(axis=1), occurrences.sum(axis=1)
    return pd.DataFrame(
        {
            "accuracy": (counts == 2 * hits).astype(float),
            "macro_f1": linearize_f1(true_positives, occurrences, y_true.sum(axis=0) > 0),
            "micro_f1": linearize_f1(hits[:, None], counts[:, None], np.ones(1)),
        }
    )


def compute_margin(differences: Any, groups: np.ndarray) -> float:
    """Return the 95% margin of error of the mean of ``differences``, clustered by ``groups``."""
    group_residuals = np.bincount(groups, differences - differences.mean())
    return Z_95 * float(np.linalg.norm(group_residuals) / len(differences))


def _make_folds(
    cv: Any, texts: np.ndarray, groups: np.ndarray, targets: np.ndarray, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    if not (cv is None or constraints.NON_NEGATIVE_INT.accepts(cv)):
        return list(check_cv(cv).split(texts, targets))
    n_folds, n_groups = 5 if cv is None else cv, len(np.unique(groups))
    if not 2 <= n_folds <= n_groups:
        raise ValueError(
            f"The number of folds must be from 2 to {n_groups:,}, the number of unique texts; "
            f"got {n_folds}."
        )
    fold = assign_folds(groups, targets, n_folds, rng)
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(n_folds)]


def _time_call(cache: SegmentationCache, function: Callable, *arguments: Any) -> tuple[Any, float]:
    """Return the result and the duration, which includes the segmentation that ``cache`` saved."""
    saved_seconds = 0.0

    def segment_run(segmenter: Segmenter, run: str) -> list[str]:
        nonlocal saved_seconds
        if entry := cache.get((segmenter, run)):
            saved_seconds += entry[1]
            return entry[0].split()
        segmentation_start = perf_counter()
        words = segmenter(run)
        cache[segmenter, run] = " ".join(words), perf_counter() - segmentation_start
        return words

    token, start = segmentation_hook.set(segment_run), perf_counter()
    try:
        return function(*arguments), perf_counter() - start + saved_seconds
    finally:
        segmentation_hook.reset(token)


def _predict_labels(model: Any, texts: np.ndarray) -> np.ndarray:
    return np.asarray(model.predict(texts))


def _to_indicator(y: np.ndarray, classes: pd.Index) -> sparse.csr_array:
    """One-hot encode ``y``. The last column is for other labels, which a frozen model may have."""
    if y.ndim == 2:
        return sparse.csr_array(y.astype(int))
    columns = classes.get_indexer(y.tolist())  # -1 for other labels.
    return sparse.eye_array(len(classes) + 1, dtype=int, format="csr")[columns]


def _summarize_folds(folds: tuple[FoldResult, ...], y: np.ndarray, classes: pd.Index) -> dict:
    scores = pd.DataFrame()
    for index, fold in enumerate(folds):
        y_true, y_pred = (_to_indicator(each, classes) for each in (y[fold.test], fold.predictions))
        scores[index] = compute_sample_scores(y_true, y_pred).mean()
    summary = {}
    for name in SCORE_NAMES if y.ndim == 2 else MARGIN_COLUMNS:
        summary[name], summary[f"{name}_std"] = scores.loc[name].mean(), scores.loc[name].std()
    summary["fit_seconds"] = np.median([fold.fit_seconds for fold in folds])
    summary["texts_per_second"] = np.median([fold.texts_per_second for fold in folds])
    return summary
