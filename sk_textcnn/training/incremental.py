"""The state that one call leaves for the next: ``partial_fit`` and ``warm_start``.

This module must not import torch, so that a pickled classifier loads without it.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sk_textcnn.inference.labels import LabelEncoding
from sk_textcnn.inference.model import Model
from sk_textcnn.inference.network import Network
from sk_textcnn.kernels.subwords import UNKNOWN_ID
from sk_textcnn.training.config import TrainingConfig
from sk_textcnn.training.dataset import Dataset
from sk_textcnn.training.naive_bayes import FeatureCountAccumulator

MAX_SAMPLE_HASHES = 2**22  # With 32-bit hashes, one new sample in 1,000 then collides.
EMBEDDING_SCALE_EXPONENT, MAX_EMBEDDING_SCALE = 2 / 3, 50

PSEUDO_COUNT = 0.2  # Samples per class, in the class distribution of one call.
MIN_SHIFT_SIZE = 50  # Fewer samples are corrections, whose labels should move the network.
MIN_LOGIT_MARGIN = 0.5
MAX_BATCH_DIVERGENCE = 0.3  # In nats, above the sampling noise.


@dataclass(frozen=True, eq=False)
class TrainingStatistics:
    """A summary of all samples trained on. A sample that recurs in a later call counts once."""

    weight_units: np.ndarray  # (n_classes,): the sample weight that counts as 1.
    class_totals: np.ndarray  # (n_classes,): the total sample weight, in those units.
    label_keys: np.ndarray  # (n_classes,) uint64: what each label adds to a sample's hash.
    sample_hashes: np.ndarray  # Sorted uint32: one for each sample, and one for each group.
    update_totals: np.ndarray  # (2,): the sample weight up to the last ``fit``, and since then.
    update_counts: np.ndarray  # (2, n_rows) float32: unweighted, as a weight identifies a text.
    n_samples: int = 0
    n_samples_at_calibration: int = 0  # When ``fit`` last calibrated the model.
    n_stream_batches: float = 0.0  # In ``partial_fit`` calls since the last ``fit``.

    @classmethod
    def from_weight_units(cls, units: np.ndarray) -> "TrainingStatistics":
        keys, hashes = _generate_label_keys(len(units)), np.zeros(0, np.uint32)
        return cls(units, np.zeros_like(units), keys, hashes, np.zeros(2), np.zeros((2, 0), "f4"))

    def is_new(self, samples: Dataset) -> np.ndarray:
        """Return a mask of the samples that the model has not been trained on."""
        return self._is_absent(self._hash_samples(samples))

    def is_unseen(self, samples: Dataset) -> np.ndarray:
        """Like ``is_new``, but also false for near-duplicates of trained texts."""
        return self.is_new(samples) & self._is_absent(samples.groups.astype(np.uint32))

    def compute_rate_scales(self, samples: Dataset, network: Network) -> tuple[np.ndarray, float]:
        """Scale each weight's learning rate by its new over its old update count, at most 1.

        A few corrections then change their own rare words and little else. Consecutive
        ``partial_fit`` calls count as new together, so their batch size has no effect.
        Returns the scale of each embedding row, and that of the other weights.
        """
        totals, counts = self._count_updates(samples, network, samples.weights)
        (old_total, new_total), (old_counts, new_counts) = totals, counts
        if network.embedding.subword_encoder.has_byte_fallback:
            # Every OOV token uses this row at prediction, although few training tokens did.
            unknown_rows = network.embedding.bags.slice_rows(UNKNOWN_ID, UNKNOWN_ID + 1).values
            old_counts[unknown_rows] += old_total
        row_scales = np.ones_like(new_counts)
        np.divide(new_counts, old_counts, out=row_scales, where=old_counts > new_counts)
        dense_scale = float(new_total / max(old_total, new_total))
        # Few samples give few steps, so their embeddings need a higher learning rate.
        row_scales *= min(dense_scale**-EMBEDDING_SCALE_EXPONENT, MAX_EMBEDDING_SCALE)
        return row_scales, dense_scale

    def add_samples(
        self, samples: Dataset, network: Network, batch_size: int
    ) -> "TrainingStatistics":
        new = samples.select_rows(self.is_new(samples))
        new_hashes = np.r_[self._hash_samples(new), np.unique(new.groups).astype(np.uint32)]
        update_totals, update_counts = self._count_updates(new, network, np.ones(len(new)))
        return replace(
            self,
            class_totals=self.class_totals + new.class_totals,
            sample_hashes=np.sort(np.r_[self.sample_hashes, new_hashes][:MAX_SAMPLE_HASHES]),
            update_totals=update_totals,
            update_counts=update_counts,
            n_samples=self.n_samples + len(new),
            n_stream_batches=self.n_stream_batches + len(samples) / batch_size,
        )

    def end_stream(self) -> "TrainingStatistics":
        merge = np.array([[1, 1], [0, 0]], np.float32)  # Adds the second row to the first.
        totals, counts = merge @ self.update_totals, merge @ self.update_counts
        return replace(self, update_totals=totals, update_counts=counts, n_stream_batches=0.0)

    def _count_updates(
        self, samples: Dataset, network: Network, token_weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ``update_totals`` and ``update_counts``, with ``samples`` added."""
        words = network.embedding.subword_encoder.encode(samples.ids)
        tokens, bags = words.texts, network.embedding.get_bags(words)
        by_word = np.bincount(tokens.values, token_weights.repeat(tokens.lengths), len(bags))
        n_rows = len(network.weights["table"])
        counts = np.pad(self.update_counts, [(0, 0), (0, n_rows - self.update_counts.shape[1])])
        counts[1] += np.bincount(bags.values, by_word.repeat(bags.lengths), n_rows)
        return self.update_totals + np.array([0, samples.weights.sum(dtype=float)]), counts

    def _hash_samples(self, samples: Dataset) -> np.ndarray:
        if samples.multilabel:
            keys = np.einsum("sc,c->s", samples.labels.view(np.uint8), self.label_keys)
        else:
            keys = self.label_keys[samples.labels]
        mixed = (samples.text_hashes + keys) * np.uint64(0x9E3779B97F4A7C15)
        return (mixed >> np.uint64(32)).astype(np.uint32)

    def _is_absent(self, hashes: np.ndarray) -> np.ndarray:
        known = self.sample_hashes
        return known.searchsorted(hashes, "right") == known.searchsorted(hashes)


def _generate_label_keys(n_classes: int) -> np.ndarray:
    """Random keys give different label sets different sums. More classes extend the sequence."""
    return np.random.default_rng(0).integers(2**48, size=n_classes, dtype=np.uint64)


class OptimizerState(NamedTuple):
    algorithm: str
    n_steps: int
    arrays: list[dict[str, np.ndarray]]  # One dict for each parameter.


@dataclass(frozen=True)
class IncrementalState:
    """The state that pickles keep and ``save`` omits. It is twice the size of the weights."""

    rng: np.random.Generator
    optimizer: OptimizerState | None = None
    accumulator: FeatureCountAccumulator | None = None


@dataclass(frozen=True, eq=False)
class TrainingResult:
    model: Model
    statistics: TrainingStatistics
    history: tuple[dict[str, Any], ...] = ()
    best_epoch: int | None = None
    incremental: IncrementalState | None = None

    def add_classes(self, classes: LabelEncoding) -> "TrainingResult":
        """Return a copy with ``classes``, which has the current classes in their current order."""
        model, statistics = self.model, self.statistics
        if classes is model.classes:
            return self
        (old_indices,) = np.isin(classes.values, model.classes.values).nonzero()
        positions = old_indices.searchsorted(np.setdiff1d(np.arange(len(classes)), old_indices))

        def expand(array: np.ndarray, values: Any = None) -> np.ndarray:
            return np.insert(array, positions, array.mean(0) if values is None else values, 0)

        weights = model.network.weights
        weights = weights | {name: expand(weights[name]) for name in ("output", "output_bias")}
        architecture = replace(model.network.architecture, n_outputs=len(classes))
        network = replace(model.network, architecture=architecture, weights=weights)
        if counts := model.naive_bayes:
            indices = counts.classes.replace_values(old_indices[counts.classes.values])
            counts = replace(counts, classes=indices, class_totals=expand(counts.class_totals, 0))
        model = replace(model, network=network, naive_bayes=counts, classes=classes)
        model = replace(model, class_offsets=expand(model.class_offsets))
        keys = expand(statistics.label_keys, _generate_label_keys(len(classes))[len(old_indices) :])
        units, totals = expand(statistics.weight_units), expand(statistics.class_totals, 0)
        statistics = replace(statistics, weight_units=units, class_totals=totals, label_keys=keys)
        return replace(self, model=model, statistics=statistics, incremental=None)


def adjust_for_label_shift(
    config: TrainingConfig, samples: Dataset, start: TrainingResult, final: TrainingStatistics
) -> TrainingConfig:
    """Return ``config`` for training ``start`` on ``samples``, which ``final`` includes.

    The loss gets the logit offsets ``log(q / p)`` (Menon et al., 2021), where ``q`` is the class
    distribution of ``samples`` and ``p`` that of all samples. Adam takes full steps on whatever
    gradient remains, so the learning rate is scaled by the variance of ``q`` over that of ``p``.
    """
    row_scales, dense_scale = start.statistics.compute_rate_scales(samples, start.model.network)
    # A few samples could not overrule naive Bayes with the logits that full smoothing allows.
    smoothing = config.label_smoothing * dense_scale
    overall = np.clip(final.class_totals / final.update_totals.sum(), 1e-6, 1 - 1e-6)
    distributions = samples.class_totals / samples.weights.sum(dtype=float), overall

    observed = np.average(distributions, 0, [len(samples), MIN_SHIFT_SIZE])
    damping = min(observed @ (1 - observed) / (overall @ (1 - overall)), 1)
    dense_scale *= damping
    output_scales = np.where(start.statistics.class_totals > 0, dense_scale, 1)
    rate_scales = row_scales * damping, dense_scale, dense_scale, output_scales, dense_scale

    n_pseudo = PSEUDO_COUNT * (2 if samples.multilabel else samples.n_classes)
    observed = np.average(distributions, 0, [len(samples), n_pseudo])
    offsets = np.log(observed / overall)
    if samples.multilabel:
        offsets -= np.log((1 - observed).clip(1e-12) / (1 - overall))
    else:
        max_divergence = MAX_BATCH_DIVERGENCE + (samples.n_classes + 10) / len(samples)
        if start.statistics.n_stream_batches and observed @ offsets > max_divergence:
            warnings.warn(
                "The class distribution of y differs strongly from that of earlier partial_fit "
                "batches. Batches sorted by label lower the accuracy: shuffle the samples first.",
                stacklevel=7,
            )
        offsets -= offsets.max()
    # Label smoothing bounds the adjusted logits, so larger offsets would keep a new class down.
    limit = np.log(samples.n_classes / max(smoothing, 1e-12)) - MIN_LOGIT_MARGIN
    offsets = np.float32(min(len(samples) / MIN_SHIFT_SIZE, 1) * offsets.clip(-limit, limit))
    return replace(
        config, label_smoothing=smoothing, logit_offsets=offsets, rate_scales=rate_scales
    )
