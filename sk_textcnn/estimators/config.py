"""Resolving the classifier's "auto" parameters into one training configuration."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from sklearn.utils import check_array
from skorch.callbacks import LRScheduler

from sk_textcnn.inference.model import Model
from sk_textcnn.inference.network import Architecture
from sk_textcnn.inference.torch_backend import get_torch_device
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.text.vocabulary import PretrainedVectors
from sk_textcnn.training.callbacks import has_callback
from sk_textcnn.training.config import NetworkConfig, TrainingConfig
from sk_textcnn.training.dataset import TrainingData
from sk_textcnn.training.incremental import TrainingResult


@dataclass(frozen=True)
class Defaults:
    """The defaults that depend on whether there are pretrained vectors."""

    init: str
    adam_learning_rate: float
    epochs: int


WITHOUT_VECTORS = Defaults(init="xavier", adam_learning_rate=5e-3, epochs=4)
WITH_VECTORS = Defaults(init="normal", adam_learning_rate=3e-3, epochs=3)

# ``n_filters`` and, without pretrained vectors, ``embedding_dim``.
SMALL_SIZE, DEFAULT_SIZE = 32, 64
MAX_CLASSES_FOR_SMALL_SIZE = 8
BATCH_SIZE_RANGE, MEDIUM_BATCH_SIZE = (32, 256), 64
LARGE_DATASET_SIZE = 25_000  # From here to four times this, the learning rate falls by half.


def resolve_config(
    estimator: Any,
    data: TrainingData,
    previous: TrainingResult | None,
    is_partial_fit: bool,
    has_X_val: bool,
) -> TrainingConfig:
    network = _resolve_network(estimator, data, previous, is_partial_fit)
    defaults = WITH_VECTORS if network.pretrained else WITHOUT_VECTORS
    callbacks, n_classes = tuple(estimator.callbacks or ()), len(data.classes)

    n_previous = previous.statistics.n_samples if previous else 0
    n_samples = len(data.training) + (n_previous if is_partial_fit else 0)
    batch_size = _resolve(estimator.batch_size, _compute_batch_size(n_samples, n_classes))
    default_epochs = _compute_epochs(defaults, math.ceil(n_samples / batch_size), n_classes)
    max_epochs = 1 if is_partial_fit else int(_resolve(estimator.max_epochs, default_epochs))

    rate_scale = np.clip(math.sqrt(LARGE_DATASET_SIZE / max(n_samples, n_previous)), 0.5, 1)
    default_rate = defaults.adam_learning_rate * rate_scale if estimator.optimizer == "adam" else 1
    return TrainingConfig(
        network=network,
        embedding_dropout=_resolve(estimator.embedding_dropout, 0.0),
        dropout=estimator.dropout,
        max_norm=estimator.max_norm,
        optimizer=estimator.optimizer,
        learning_rate=float(_resolve(estimator.learning_rate, default_rate)),
        schedule="constant" if has_callback(callbacks, LRScheduler) else estimator.schedule,
        label_smoothing=estimator.label_smoothing,
        batch_size=int(batch_size),
        max_epochs=max_epochs,
        # A warm start needs the extra epochs for small data only until it fits the new samples.
        min_epochs=defaults.epochs if previous and estimator.max_epochs == "auto" else None,
        is_partial_fit=is_partial_fit,
        naive_bayes=bool(estimator.naive_bayes),
        calibrate=estimator.calibrate,
        monitor=estimator.monitor if _resolve(estimator.early_stopping, has_X_val) else None,
        n_iter_no_change=estimator.n_iter_no_change,
        callbacks=callbacks,
        backend=_select_backend(estimator, network.architecture),
        device=estimator.device,
        n_jobs=estimator.n_jobs,
        verbose=bool(estimator.verbose),
    )


def _compute_batch_size(n_samples: int, n_classes: int) -> int:
    """Larger batches cost less per sample, so they grow while an epoch keeps enough steps."""
    for_medium_data = min(n_samples // max(128, 5 * n_classes), MEDIUM_BATCH_SIZE)
    for_large_data = n_samples // 1000
    return int(np.clip(max(for_medium_data, for_large_data), *BATCH_SIZE_RANGE))


def _compute_epochs(defaults: Defaults, n_batches: int, n_classes: int) -> int:
    for_large_data = np.clip(3000 / n_batches, 2, defaults.epochs)  # 3,000 steps suffice.
    for_small_data = 200 / n_batches
    for_many_classes = min(20 * n_classes / n_batches, 20)
    return math.ceil(max(for_large_data, for_small_data, for_many_classes))


def _select_backend(
    estimator: Any, architecture: Architecture
) -> Literal["numba", "torch", "cuda_graph"]:
    device = get_torch_device(estimator.engine, estimator.device)
    if device is None:
        return "numba" if architecture.has_kernel else "torch"
    # A CUDA graph can't run callbacks in the middle of a step.
    can_capture = device.type == "cuda" and estimator.engine == "auto" and not estimator.callbacks
    return "cuda_graph" if can_capture else "torch"


def _resolve_network(
    estimator: Any, data: TrainingData, previous: TrainingResult | None, is_partial_fit: bool
) -> NetworkConfig:
    variant = _resolve_variant(estimator, data.encoder)
    if previous:
        network = previous.model.network
        pretrained = network.embedding.pretrained
        size, dim = network.architecture.n_filters, network.dim
    elif variant != "rand" and (pretrained := _get_pretrained(estimator, data.encoder)):
        size, dim = DEFAULT_SIZE, pretrained.dim
    else:
        is_small = len(data.training) < LARGE_DATASET_SIZE and not is_partial_fit
        has_few_classes = len(data.classes) <= MAX_CLASSES_FOR_SMALL_SIZE
        size = SMALL_SIZE if is_small and has_few_classes else DEFAULT_SIZE
        pretrained, dim = None, estimator.embedding_dim or size
    architecture = Architecture(
        tuple(sorted(map(int, estimator.filter_sizes), reverse=True)),
        int(_resolve(estimator.n_filters, size)),
        len(data.classes),
        estimator.activation,
        estimator.pooling,
        int(estimator.pool_size),
    )
    if previous:
        requested = {"variant": variant, "embedding_dim": estimator.embedding_dim or dim}
        requested |= asdict(architecture) | {"naive_bayes": estimator.naive_bayes}
        _check_unchanged(previous.model, requested)
    if estimator.embedding_dim not in (None, dim):
        raise ValueError(
            f"embedding_dim must be None or {dim}, the size of the pretrained vectors; "
            f"got {estimator.embedding_dim}."
        )
    return NetworkConfig(
        architecture,
        variant,
        dim,
        pretrained,
        standardize_vectors=estimator.standardize_vectors,
        init=_resolve(estimator.init, (WITH_VECTORS if pretrained else WITHOUT_VECTORS).init),
        subwords=bool(estimator.subwords and data.encoder),
        subwords_for_pretrained=estimator.subwords != "auto",
    )


def _resolve_variant(estimator: Any, encoder: TextEncoder | None) -> str:
    has_vectors = estimator.embeddings is not None or bool(encoder and encoder.pretrained)
    if estimator.variant not in ("auto", "rand") and not has_vectors:
        raise ValueError(
            f"variant={estimator.variant!r} needs pretrained vectors. Use Tokenizer(vectors=...), "
            "or pass embeddings= if X holds ids from another tokenizer."
        )
    return _resolve(estimator.variant, "non-static" if has_vectors else "rand")


def _get_pretrained(estimator: Any, encoder: TextEncoder | None) -> PretrainedVectors | None:
    if estimator.embeddings is None:
        return encoder.pretrained if encoder else None
    matrix = check_array(
        estimator.embeddings, dtype=np.float32, order="C", copy=True, input_name="embeddings"
    )
    if encoder and len(matrix) != len(encoder.vocabulary):
        raise ValueError(
            f"embeddings must have a row for each of the tokenizer's {len(encoder.vocabulary):,} "
            f"ids; got {len(matrix):,}. Tokenizer(vectors=...) aligns vectors with the vocabulary."
        )
    return PretrainedVectors.from_matrix(matrix)


def _check_unchanged(model: Model, requested: dict[str, Any]) -> None:
    fitted = {"variant": model.network.variant, "embedding_dim": model.network.dim}
    fitted |= asdict(model.network.architecture) | {"naive_bayes": model.naive_bayes is not None}
    for name, value in requested.items():
        if value != fitted[name]:
            raise ValueError(
                f"{name} was {fitted[name]!r} in the previous fit and can't change to {value!r} "
                "during incremental training. Set it back, or call fit with warm_start=False."
            )


def _resolve(value: Any, default: Any) -> Any:
    return default if value == "auto" else value
