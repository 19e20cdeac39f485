"""The configuration of one training run, with every "auto" parameter resolved."""

from dataclasses import dataclass
from typing import Any, Literal

from sk_textcnn.inference.network import Architecture
from sk_textcnn.text.vocabulary import PretrainedVectors

OPTIMIZERS = ("adam", "adadelta")


@dataclass(frozen=True)
class NetworkConfig:
    """What ``initialize_network`` builds. See the classifier's parameters."""

    architecture: Architecture
    variant: str
    embedding_dim: int
    pretrained: PretrainedVectors | None
    standardize_vectors: bool
    init: str
    subwords: bool
    subwords_for_pretrained: bool  # Whether words with a pretrained vector also train n-grams.


@dataclass(frozen=True)
class TrainingConfig:
    """Fields without a comment are the classifier's parameters of the same name."""

    network: NetworkConfig
    embedding_dropout: float
    dropout: float
    max_norm: float | None
    optimizer: str
    learning_rate: float
    schedule: str
    label_smoothing: float
    batch_size: int
    max_epochs: int
    min_epochs: int | None  # After this many, stop once the training accuracy is 1.
    is_partial_fit: bool
    naive_bayes: bool
    calibrate: bool
    monitor: str | None  # None disables early stopping.
    n_iter_no_change: int | None
    callbacks: tuple[Any, ...]
    backend: Literal["numba", "torch", "cuda_graph"]
    device: Any
    n_jobs: int | None
    verbose: bool
    logit_offsets: Any = 0.0  # (n_classes,) float32: added to the logits in the training loss.
    rate_scales: tuple[Any, ...] = (1,) * 5  # For each parameter of ``TextCNN``, or each row of it.
