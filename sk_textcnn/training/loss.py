"""The cross-entropy loss, in NumPy and in torch, and the validation metrics."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from sk_textcnn.inference.labels import compute_log_probabilities
from sk_textcnn.training.dataset import Dataset


def smooth_targets(samples: Dataset, label_smoothing: float) -> np.ndarray:
    """Return the target probabilities, of shape (n_samples, n_classes)."""
    per_class = label_smoothing / samples.n_classes
    if samples.multilabel:  # Each label is smoothed equally toward 0 and 1.
        return samples.targets * np.float32(1 - 2 * per_class) + np.float32(per_class)
    if samples.targets.ndim == 2:
        return samples.targets * np.float32(1 - label_smoothing) + np.float32(per_class)
    targets = np.full((len(samples), samples.n_classes), per_class, np.float32)
    targets[np.arange(len(samples)), samples.targets] = 1 - label_smoothing + per_class
    return targets


def compute_cross_entropy(
    logits: np.ndarray, targets: np.ndarray, sample_weights: np.ndarray, multilabel: bool
) -> tuple[float, np.ndarray]:
    """Return the weighted sum of the samples' losses, and its gradient for ``logits``."""
    log_probabilities = compute_log_probabilities(logits, multilabel)
    if multilabel:
        losses = (1 - targets) * logits - log_probabilities
    else:
        losses = -targets * log_probabilities
    grad_logits = np.exp(log_probabilities, out=log_probabilities)
    grad_logits -= targets
    grad_logits *= sample_weights[:, None]
    return float(np.einsum("sc,s->", losses, sample_weights)), grad_logits


class CrossEntropy(nn.Module):
    """The loss of each sample. The reference implementation of ``compute_cross_entropy``."""

    def forward(self, logits: Tensor, targets: Tensor, multilabel: bool) -> Tensor:
        if multilabel:
            losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            return losses.sum(1)
        return -(logits.log_softmax(1) * targets).sum(1)


def compute_mean_loss(logits: np.ndarray, samples: Dataset) -> float:
    weights = samples.weights / samples.weights.sum(dtype=float)
    targets = smooth_targets(samples, 0)
    return compute_cross_entropy(logits.astype(float), targets, weights, samples.multilabel)[0]


def compute_accuracy(logits: np.ndarray, samples: Dataset) -> float:
    """Return the weighted accuracy; for multi-label data, the subset accuracy."""
    if samples.multilabel:
        is_correct = ((logits > 0) == samples.labels).all(axis=1)
    else:
        is_correct = logits.argmax(axis=1) == samples.labels
    return float(np.average(is_correct, weights=samples.weights.astype(float)))
