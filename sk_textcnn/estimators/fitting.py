"""One call of ``fit`` or ``partial_fit``: validate the arguments, resolve the config, train."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.utils import check_consistent_length

from sk_textcnn.estimators import targets
from sk_textcnn.estimators.config import resolve_config
from sk_textcnn.estimators.token_ids import IdReader, get_attached_encoder, is_id_array
from sk_textcnn.estimators.tokenizer import Tokenizer, copy_fitted_tokenizer, is_frozen
from sk_textcnn.inference.labels import LabelEncoding, TargetFormat
from sk_textcnn.text.inputs import JoinedTexts, check_texts
from sk_textcnn.training.callbacks import needs_validation
from sk_textcnn.training.dataset import CalibrationSplit, Dataset, TrainingData, select_holdout
from sk_textcnn.training.incremental import IncrementalState, TrainingResult
from sk_textcnn.training.trainer import train
from sk_textcnn.utils.param_validation import NON_NEGATIVE_INT, make_generator
from sk_textcnn.utils.ragged import Ragged

MIN_VALIDATION_SIZE = 5


class SoftLabels(NamedTuple):
    """The targets from ``distill``, which replace ``y``."""

    probabilities: np.ndarray  # (n_samples, n_classes)
    is_holdout: np.ndarray  # (n_samples,): samples with true labels, to calibrate or validate.
    initial_probabilities: np.ndarray  # From a teacher that was not trained on the holdout.


@dataclass(frozen=True)
class FitArguments:
    X: Any
    y: Any
    sample_weight: Any = None
    X_val: Any = None
    y_val: Any = None
    classes: Any = None
    is_partial_fit: bool = False
    soft_labels: SoftLabels | None = None


def fit_classifier(estimator: Any, arguments: FitArguments) -> None:
    """Train, then set all fitted attributes in one step, so that a failed call changes nothing."""
    is_incremental = arguments.is_partial_fit or estimator.warm_start
    previous = getattr(estimator, "_result", None) if is_incremental else None
    labels = targets.check_labels(arguments.y)
    if previous and not arguments.is_partial_fit:
        previous = previous.add_classes(targets.extend_classes(previous.model.classes, labels))
    if previous and previous.incremental:
        state = replace(previous.incremental, rng=copy.deepcopy(previous.incremental.rng))
    else:
        state = IncrementalState(make_generator(estimator.random_state))
    checked = _build_training_data(estimator, arguments, labels, previous, state.rng)
    if checked is None:
        return
    data, reader, tokenizer = checked
    has_X_val = arguments.X_val is not None
    config = resolve_config(estimator, data, previous, arguments.is_partial_fit, has_X_val)

    def get_attributes(result: TrainingResult) -> dict[str, Any]:
        result = result if is_incremental else replace(result, incremental=None)
        return estimator._get_fitted_attributes(result, reader, tokenizer)

    hooks = _CallbackHooks(estimator, arguments, config.max_epochs, get_attributes)
    hooks.notify_begin(hooks.fit_context)
    result = train(data, config, previous, state, hooks)
    vars(estimator).update(get_attributes(result))
    hooks.notify_end(hooks.fit_context, dict)


class _CallbackHooks:
    """Calls the scikit-learn callbacks from ``set_callbacks``, with one subtask per epoch."""

    def __init__(
        self,
        estimator: Any,
        arguments: FitArguments,
        max_epochs: int,
        get_attributes: Callable[[TrainingResult], dict[str, Any]],
    ) -> None:
        self.fit_context = estimator._init_callback_context(max_subtasks=max_epochs)
        self._get_attributes = get_attributes
        self._arguments = {"estimator": estimator, "X": arguments.X, "y": arguments.y}
        self._callbacks: Any = getattr(estimator, "_skl_callbacks", None)
        metadata = {name: getattr(arguments, name) for name in ("sample_weight", "X_val", "y_val")}
        self._metadata = {name: value for name, value in metadata.items() if value is not None}

    def on_epoch_begin(self) -> None:
        self._epoch_context = self.fit_context.subcontext(task_name="epoch")
        self.notify_begin(self._epoch_context)

    def on_epoch_end(self, get_result: Callable[[], TrainingResult]) -> bool:
        return self.notify_end(self._epoch_context, lambda: self._get_attributes(get_result()))

    def notify_begin(self, context: Any) -> None:
        metadata = self._select_metadata("on_fit_task_begin")
        context.call_on_fit_task_begin(**self._arguments, metadata=metadata)

    def notify_end(self, context: Any, get_attributes: Callable[[], dict[str, Any]]) -> bool:
        metadata = self._select_metadata("on_fit_task_end")
        return context.call_on_fit_task_end(
            **self._arguments, metadata=metadata, reconstruction_attributes=get_attributes
        )

    def _select_metadata(self, hook_name: str) -> dict[str, Any]:
        """Routing raises an error for metadata that no callback requests."""
        if not hasattr(self._callbacks, "get_metadata_routing"):  # None, or scikit-learn 1.9.
            return {}
        requested = self._callbacks.get_metadata_routing().consumes(hook_name, self._metadata)
        return {name: self._metadata[name] for name in requested}


def _build_training_data(
    estimator: Any,
    arguments: FitArguments,
    labels: targets.Labels,
    previous: TrainingResult | None,
    rng: np.random.Generator,
) -> tuple[TrainingData, IdReader, Tokenizer | None] | None:
    """Validate the arguments. Returns None for a later ``partial_fit`` whose weights are all 0."""
    X = arguments.X
    if not is_id_array(X):
        X = check_texts(X, estimator._reader.column_names if previous else ())
    check_consistent_length(X, labels.array)
    classes = _resolve_classes(arguments, labels, previous.model.classes if previous else None)
    classes.replace_threshold(estimator.decision_threshold)  # Validate it before training.
    y = targets.encode_targets(classes, labels)
    weights = targets.check_sample_weight(arguments.sample_weight, len(y))
    class_weights = targets.resolve_class_weight(estimator.class_weight, classes)
    is_kept = weights * targets.expand_to_samples(class_weights, y) > 0
    if not is_kept.any() and not (previous and arguments.is_partial_fit):
        raise ValueError("sample_weight and class_weight give every sample a weight of zero.")
    y, weights = y[is_kept], weights[is_kept]

    if previous:
        ids = replace(estimator._reader, n_seen=None).read(X, estimator.n_jobs).select_rows(is_kept)
        reader, tokenizer = estimator._reader.extend_range(ids), estimator.tokenizer_
        weight_units = previous.statistics.weight_units  # The first call's mean weights by class.
    else:
        seed = int(rng.integers(2**31))  # Also drawn for ids, so that they give the same model.
        if isinstance(X, JoinedTexts):
            texts = JoinedTexts(compress(X, is_kept), X.column_names)
            ids, reader, tokenizer = _encode_texts(estimator, texts, arguments.is_partial_fit, seed)
        else:
            ids, reader, tokenizer = _read_ids(estimator, X, is_kept)
        weight_units = targets.compute_mean_weights(weights, y, len(classes))
    if not is_kept.any():
        return None
    weights = weights / targets.expand_to_samples(weight_units, y)
    samples = Dataset.from_targets(ids, y, classes, weights, reader.encoder)
    split = is_holdout = None
    if arguments.soft_labels:
        probabilities, is_holdout, initial = (array[is_kept] for array in arguments.soft_labels)
        samples = samples.replace_targets(initial)
        split = CalibrationSplit.from_mask(samples, is_holdout)
        split = replace(split, relabeled=samples.replace_targets(probabilities))

    validation = _read_validation(estimator, arguments, classes, reader)
    if not validation and uses_validation_split(estimator):
        samples, validation = _split_validation(estimator, arguments, samples, is_holdout)
    if split and validation:  # The remaining samples may have the teacher's labels.
        split = CalibrationSplit.from_calibration_set(samples)
    statistics = previous.statistics if previous else None
    new = samples.select_rows(statistics.is_new(samples)) if statistics else samples
    class_totals = new.class_totals + (statistics.class_totals if statistics else 0)
    total = new.weights.sum(dtype=float) + (statistics.update_totals.sum() if statistics else 0)
    frequencies = class_totals / total
    offsets = targets.compute_offsets(estimator.class_weight, classes, weight_units, frequencies)
    data = TrainingData(
        samples, validation, classes, weight_units, offsets, reader.encoder, reader.n_ids, split
    )
    return data, reader, tokenizer


def _resolve_classes(
    arguments: FitArguments, labels: targets.Labels, previous: LabelEncoding | None
) -> LabelEncoding:
    classes = previous
    if labels.format != TargetFormat.MATRIX:  # An indicator matrix has a column for every class.
        if arguments.classes is not None:
            declared = targets.find_classes(targets.check_labels(list(arguments.classes)))
            if previous and not np.array_equal(declared.values, previous.values):
                raise ValueError(
                    f"classes={declared.values.tolist()!r:.200} is not the same as on the first "
                    f"call, {previous.values.tolist()!r:.200}."
                )
            classes = previous or replace(declared, format=labels.format)
        elif arguments.is_partial_fit and not previous:
            raise ValueError("classes must be passed on the first call to partial_fit.")
    classes = targets.update_multilabel(classes or targets.find_classes(labels), labels)
    if arguments.y_val is None:
        return classes
    return targets.update_multilabel(classes, targets.check_labels(arguments.y_val))


def _encode_texts(
    estimator: Any, texts: JoinedTexts, is_partial_fit: bool, seed: int
) -> tuple[Ragged, IdReader, Tokenizer]:
    tokenizer = copy_fitted_tokenizer(estimator.tokenizer)
    # In partial_fit, a fitted tokenizer has seen more texts than the first batch.
    if tokenizer and (is_partial_fit or is_frozen(estimator.tokenizer)):
        tokenizer.encoder_ = replace(tokenizer.encoder_, column_names=texts.column_names)
        ids = IdReader(tokenizer.encoder_).read(texts, estimator.n_jobs)
    else:
        tokenizer = Tokenizer() if estimator.tokenizer is None else clone(estimator.tokenizer)
        if tokenizer.random_state is None:
            tokenizer.set_params(random_state=seed)
        ids = tokenizer._fit_encode(texts)
    return ids, IdReader(tokenizer.encoder_), tokenizer


def _read_ids(
    estimator: Any, X: Any, is_kept: np.ndarray
) -> tuple[Ragged, IdReader, Tokenizer | None]:
    n_embeddings = None if estimator.embeddings is None else len(estimator.embeddings)
    encoder = get_attached_encoder(X)
    tokenizer = None if encoder else copy_fitted_tokenizer(estimator.tokenizer)
    reader = IdReader(tokenizer.encoder_ if tokenizer else encoder, n_embeddings)
    ids = reader.read_ids(X).select_rows(is_kept)
    if not (reader.encoder or n_embeddings or estimator.variant == "rand"):
        raise ValueError(
            "The ids in X carry no vocabulary. A Tokenizer's ids lose theirs, with any pretrained "
            "vectors, in astype, vstack, concat, tocsc, a resampler or a ColumnTransformer with "
            "polars output (set its output to 'default' or 'pandas'). Pass the fitted tokenizer as "
            "tokenizer= (in a search, as FrozenEstimator(tokenizer)), or resample the texts "
            "instead. If X mixes one tokenizer's ids with other columns, pass all text columns to "
            "one Tokenizer. For ids from another tokenizer, pass variant='rand' or embeddings=."
        )
    return ids, reader.extend_range(ids), tokenizer


def _read_validation(
    estimator: Any, arguments: FitArguments, classes: LabelEncoding, reader: IdReader
) -> Dataset | None:
    if (arguments.X_val is None) != (arguments.y_val is None):
        raise ValueError("X_val and y_val must be given together.")
    if arguments.X_val is None:
        return None
    ids = reader.read(arguments.X_val, estimator.n_jobs)
    labels = targets.check_labels(arguments.y_val)
    check_consistent_length(ids.lengths, labels.array)
    y = targets.encode_targets(classes, labels)
    return Dataset.from_targets(ids, y, classes, encoder=reader.encoder)


def uses_validation_split(estimator: Any) -> bool:
    stops_early = estimator.early_stopping not in ("auto", False)
    return stops_early or any(map(needs_validation, estimator.callbacks or ()))


def _split_validation(
    estimator: Any, arguments: FitArguments, samples: Dataset, mask: np.ndarray | None
) -> tuple[Dataset, Dataset | None]:
    """Split off a validation set, unless it is too small. ``distill`` chooses its ``mask``."""
    if mask is None:
        # The same split in every call, so that a warm start doesn't validate on training samples.
        seed = estimator.random_state if NON_NEGATIVE_INT.accepts(estimator.random_state) else 0
        fraction, rng = estimator.validation_fraction, np.random.default_rng(seed)
        mask = select_holdout(samples.groups, samples.labels, fraction, rng)
    if mask.sum() >= MIN_VALIDATION_SIZE and not arguments.is_partial_fit:
        return samples.select_rows(~mask), samples.select_rows(mask).downweight_duplicates()
    if any(map(needs_validation, estimator.callbacks or ())):
        raise ValueError(
            f"A callback monitors validation scores, but none of the {len(samples):,} samples can "
            "be held out. Call fit with X_val and y_val, or remove the callback."
        )
    return samples, None
