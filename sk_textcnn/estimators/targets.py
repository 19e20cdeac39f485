"""Validating and encoding ``y``, ``sample_weight`` and ``class_weight``.

A network can fit every sample of a rare class whatever its weight, so class weights are not used in
training. They multiply the predicted probabilities instead, like a prior.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array, column_or_1d

from sk_textcnn.inference.labels import LabelEncoding, TargetFormat
from sk_textcnn.utils.param_validation import NO_SAMPLES_MESSAGE

MIN_CLASS_WEIGHT = 1e-12  # Relative to the largest, so that every logit is finite.

_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)
_MULTILABEL_FORMATS = (
    "A multi-label y must be a list or a set of labels for every sample, or a matrix of 0 and 1 "
    "with a column for each label."
)


@dataclass(frozen=True, eq=False)
class Labels:
    """A validated ``y``."""

    array: np.ndarray  # (n_samples,) labels, or an int8 indicator matrix.
    format: TargetFormat
    names: np.ndarray | None = None  # The labels of the indicator matrix's columns.


def check_labels(y: Any) -> Labels:
    if isinstance(y, Labels):
        return y
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if sparse.issparse(y):
        y = y.toarray()
    elif isinstance(y, Iterator):
        y = list(y)
    if not hasattr(y, "__array__") and isinstance(y, list | tuple):
        array = np.fromiter(y, object, len(y))  # NumPy would convert ["a", nan] to strings.
    else:
        array = np.asarray(y)
    if array.dtype == object and array.ndim == 1 and _contains_collections(array):
        return _check_label_collections(array.tolist())
    array = _check_label_array(array)
    if array.ndim == 1:
        return Labels(array, TargetFormat.VALUES)
    return Labels(array, TargetFormat.MATRIX, _get_column_labels(y))


def find_classes(labels: Labels) -> LabelEncoding:
    if labels.format != TargetFormat.VALUES:
        n_classes = labels.array.shape[1]
        if not n_classes:
            raise ValueError("No sample in y has a label. At least one must.")
        names = np.arange(n_classes) if labels.names is None else labels.names
        return update_multilabel(LabelEncoding(names, labels.format, n_classes == 1), labels)
    values = _sort_unique(labels.array)
    if len(values) < 2:
        raise ValueError(
            "A classifier needs samples of at least 2 classes in the data, but the data "
            f"contains only one class: {values.tolist()[0]!r}."
        )
    return LabelEncoding(values, TargetFormat.VALUES, multilabel=False)


def extend_classes(classes: LabelEncoding, labels: Labels) -> LabelEncoding:
    """Add the labels that ``classes`` lacks. ``encode_targets`` rejects other types."""
    if labels.format == TargetFormat.MATRIX and labels.array.shape[1] <= len(classes):
        return classes
    names = labels.array if labels.format == TargetFormat.VALUES else labels.names
    new = np.setdiff1d(np.arange(labels.array.shape[1]) if names is None else names, classes.values)
    if not len(new) or (new.dtype.kind == "U") != (classes.values.dtype.kind == "U"):
        return classes
    values = np.concatenate([classes.values, new])
    is_sorted = classes.format != TargetFormat.MATRIX  # A matrix keeps its column order.
    return replace(classes, values=np.sort(values) if is_sorted else values)


def update_multilabel(classes: LabelEncoding, labels: Labels) -> LabelEncoding:
    """One-hot targets become multi-label as soon as a sample has no label or several."""
    if TargetFormat.VALUES in (classes.format, labels.format):
        return classes
    is_one_hot = (labels.array.sum(axis=1) == 1).all()
    return replace(classes, multilabel=classes.multilabel or not is_one_hot)


def encode_targets(classes: LabelEncoding, labels: Labels) -> np.ndarray:
    """Return class indices, or for multi-label data an indicator matrix in the classes' order."""
    if classes.format == labels.format == TargetFormat.VALUES:
        return get_class_indices(classes, labels.array)
    matrix = _align_columns(classes, labels)
    return matrix if classes.multilabel else matrix.argmax(axis=1)


def encode_known_labels(classes: LabelEncoding, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return the known labels' indicator matrix, and a mask of the samples that have no other."""
    if labels.names is None or labels.format == TargetFormat.MATRIX:
        return _align_columns(classes, labels), np.ones(len(labels.array), bool)
    is_known = np.isin(labels.names, classes.values)
    known = Labels(labels.array[:, is_known], labels.format, labels.names[is_known])
    return _align_columns(classes, known), ~labels.array[:, ~is_known].any(axis=1)


def get_class_indices(classes: LabelEncoding, labels: Any) -> np.ndarray:
    known, labels = (  # pandas can't index float16.
        array.astype(float) if array.dtype.kind == "f" else array
        for array in (classes.values, labels)
    )
    indices = pd.Index(known).get_indexer(labels).astype(np.int64)
    if (indices < 0).any():
        unknown = np.unique(labels[indices < 0]).tolist()
        raise ValueError(
            f"y contains {len(unknown):,} labels that are not in classes_: {unknown!r:.200}. "
            "partial_fit needs every label in classes= on the first call. To add labels of the "
            "same type, call fit with warm_start=True."
        )
    return indices


def _align_columns(classes: LabelEncoding, labels: Labels) -> np.ndarray:
    is_collections = labels.format in (TargetFormat.LISTS, TargetFormat.SETS)
    has_all_columns = labels.array.shape[1:] == (len(classes),)
    if classes.format == TargetFormat.VALUES or not (is_collections or has_all_columns):
        expected = (
            "one label" if classes.format == TargetFormat.VALUES else f"{len(classes)} columns"
        )
        raise ValueError(
            f"y has shape {labels.array.shape}, but the training labels had {expected} per sample."
        )
    are_classes_unnamed = np.array_equal(classes.values, np.arange(len(classes)))
    if labels.names is None or (are_classes_unnamed and not is_collections):
        return labels.array
    matrix = np.zeros((len(labels.array), len(classes)), np.int8)
    matrix[:, get_class_indices(classes, labels.names)] = labels.array
    return matrix


def _contains_collections(array: np.ndarray) -> bool:
    return any(issubclass(item_type, _COLLECTIONS) for item_type in set(map(type, array)))


def _check_label_collections(rows: list[Any]) -> Labels:
    """Equally long rows of 0 and 1 are an indicator matrix. Other rows list their labels."""
    for index, row in enumerate(rows):
        if not isinstance(row, _COLLECTIONS):
            raise ValueError(f"{_MULTILABEL_FORMATS} Row {index} is {row!r:.80}; use [] for none.")
    items, lengths = list(chain.from_iterable(rows)), list(map(len, rows))
    are_sets = any(isinstance(row, set | frozenset) for row in rows)
    if not are_sets and min(lengths) == max(lengths) > 0 and isinstance(items[0], Real | np.bool_):
        are_binary = all(item in (0, 1) for item in items)
        if are_binary or lengths[0] == 1 or any(len(set(row)) < len(row) for row in rows):
            return check_labels(np.array(rows, dtype=object))
    labels = _check_label_array(np.fromiter(items, object)) if items else np.array([], str)
    names = _sort_unique(labels)
    for name in names.tolist():
        if isinstance(name, str) and (not name or name != name.strip()):  # As from str.split.
            raise ValueError(
                f"The label {name!r:.80} is empty or has spaces around it. Split each cell with "
                "[label.strip() for label in cell.split(separator) if label.strip()]."
            )
    matrix = np.zeros((len(rows), len(names)), np.int8)
    matrix[np.arange(len(rows)).repeat(lengths), names.searchsorted(labels)] = 1
    return Labels(matrix, TargetFormat.SETS if are_sets else TargetFormat.LISTS, names)


def _check_label_array(labels: np.ndarray) -> np.ndarray:
    if not labels.dtype.isnative:
        labels = labels.astype(labels.dtype.newbyteorder())
    if not labels.size:
        raise ValueError(NO_SAMPLES_MESSAGE)
    if labels.ndim and (missing := np.argwhere(pd.isna(labels))).size:
        raise ValueError(f"Input y contains NaN or None: row {missing[0, 0]} has no label.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not ((labels == 0) | (labels == 1)).all():
            raise ValueError(_MULTILABEL_FORMATS)
        return labels.astype(np.int8)
    labels = column_or_1d(labels, warn=True)
    if labels.dtype == object:
        labels = _infer_dtype(labels)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError("Unknown label type: continuous. A classifier needs discrete classes.")
    return labels


def _infer_dtype(labels: np.ndarray) -> np.ndarray:
    """Convert an object array to an array of strings, numbers or booleans where possible."""
    is_string = [isinstance(label, str) for label in labels]
    if any(is_string) and not all(is_string):
        row = is_string.index(not is_string[0])
        raise ValueError(
            f"Labels mix strings with other types: row 0 is {labels[0]!r} and row {row} is "
            f"{labels[row]!r}. Convert them to one type."
        )
    if _contains_collections(labels):
        raise ValueError(_MULTILABEL_FORMATS)
    # NumPy would convert a member of a string Enum to its name, truncated to its value's length.
    return np.array(list(map(str.__str__, labels)) if all(is_string) else labels.tolist())


def _sort_unique(labels: np.ndarray) -> np.ndarray:
    try:
        return np.unique(labels)
    except TypeError as error:
        raise ValueError(f"Labels must be sortable, like strings or numbers: {error}.") from error


def _get_column_labels(frame: Any) -> np.ndarray | None:
    names = list(getattr(frame, "columns", ()))
    if not names or not any(all(isinstance(name, kind) for name in names) for kind in (str, Real)):
        return None
    if len(set(names)) < len(names):
        raise ValueError(f"The columns of y must have different names; got {names!r:.200}.")
    return np.array(names)


def check_sample_weight(sample_weight: Any, n_samples: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_samples)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (n_samples,):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_samples,)}!")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative; got {weights.min()}.")
    return weights


def resolve_class_weight(class_weight: Any, classes: LabelEncoding) -> np.ndarray:
    """Return each class's entry in a ``class_weight`` dict, or 1."""
    weights = {} if class_weight in (None, "balanced") else class_weight
    names = classes.values.tolist()
    # A fold may lack a class, so an unknown key is an error only if some class has no key.
    if (unknown := set(weights) - set(names)) and set(names) - set(weights):
        raise ValueError(f"class_weight names {unknown}, but the classes are {names!r:.200}.")
    return np.array([weights.get(name, 1) for name in names], float)


def expand_to_samples(by_class: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the value of each sample's class; for multi-label data, the mean value."""
    return by_class[y] if y.ndim == 1 else np.full(len(y), by_class.mean())


def compute_mean_weights(weights: np.ndarray, y: np.ndarray, n_classes: int) -> np.ndarray:
    """Return each class's mean sample weight, which acts as a class weight."""
    means = np.full(n_classes, weights.mean())
    if y.ndim == 1:
        counts = np.bincount(y, minlength=n_classes)
        np.divide(np.bincount(y, weights, n_classes), counts, out=means, where=counts > 0)
    return means


def compute_offsets(
    class_weight: Any,
    classes: LabelEncoding,
    weight_units: np.ndarray,  # (n_classes,): each class's mean sample weight in the first call.
    class_frequencies: np.ndarray,  # (n_classes,): each class's fraction of the sample weight.
) -> np.ndarray:
    """Return the log class weights, which are added to the logits."""
    weights = resolve_class_weight(class_weight, classes)
    if class_weight == "balanced":
        negatives = 1 - class_frequencies if classes.multilabel else 1
        weights = np.zeros(len(classes))
        np.divide(negatives, class_frequencies, out=weights, where=class_frequencies > 0)
        weights[class_frequencies > 1 - 1e-6] = 1  # A label of every sample needs no balancing.
    elif not classes.multilabel:
        weights *= weight_units
    if not classes.multilabel:
        weights /= weights.max()
    return np.log(np.maximum(weights, MIN_CLASS_WEIGHT)).astype(np.float32)
