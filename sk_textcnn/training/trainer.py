"""One call of ``fit`` or ``partial_fit``, from validated data to a calibrated model."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from sk_textcnn.inference.labels import LabelEncoding
from sk_textcnn.inference.model import Model
from sk_textcnn.inference.naive_bayes import NaiveBayesModel
from sk_textcnn.inference.torch_backend import limit_threads, use_training_device
from sk_textcnn.training import calibration, incremental
from sk_textcnn.training.config import TrainingConfig
from sk_textcnn.training.dataset import CalibrationSplit, Dataset, TrainingData
from sk_textcnn.training.incremental import IncrementalState, TrainingResult, TrainingStatistics
from sk_textcnn.training.initialization import extend_network, initialize_network
from sk_textcnn.training.naive_bayes import FeatureCountAccumulator
from sk_textcnn.training.net import EpochData, Net
from sk_textcnn.training.ridge import should_fit_ridge, update_coefficients

FRACTION_BEFORE_HOLDOUT = 2 / 3  # Of the epochs, which exclude the calibration holdout.
WARMUP_FRACTION = 0.1
STREAM_WARMUP_BATCHES, STREAM_DECAY_START = 100, 1000


class EpochHooks(Protocol):
    def on_epoch_begin(self) -> None: ...

    def on_epoch_end(self, get_result: Callable[[], TrainingResult]) -> bool:
        """Return True to stop. ``get_result`` gives the model as trained so far."""


def train(
    data: TrainingData,
    config: TrainingConfig,
    previous: TrainingResult | None,
    state: IncrementalState,
    hooks: EpochHooks,
) -> TrainingResult:
    """Train a new model, or a copy of ``previous``, which stays intact if this call fails."""
    start = _initialize(data, config, previous, state.rng)
    model, statistics = start.model, start.statistics
    split = calibration.split_for_calibration(data, config, statistics, state.rng)

    accumulator = naive_bayes = None
    if config.naive_bayes:
        accumulator = state.accumulator or FeatureCountAccumulator.from_model(
            model.naive_bayes, len(model.classes), model.subword_encoder, config.network.subwords
        )
        counts_before = model.naive_bayes or accumulator.model
        fits_ridge = config.calibrate and should_fit_ridge(data.training)

        def build_naive_bayes(counts: FeatureCountAccumulator, samples: Dataset) -> NaiveBayesModel:
            new = samples.select_rows(start.statistics.is_new(samples) & fits_ridge)
            return update_coefficients(counts.model, counts_before, new, counts.subword_encoder)

        initial = accumulator.add_samples(
            split.initial.select_rows(statistics.is_new(split.initial))
        )
        naive_bayes = build_naive_bayes(initial, split.initial)
        model = replace(model, naive_bayes=naive_bayes)  # Calibration excludes the holdout.
        if split.relabeled:
            accumulator = accumulator.add_samples(split.relabeled)
        else:
            accumulator = initial.add_samples(split.holdout)
        if split.holdout:
            naive_bayes = build_naive_bayes(accumulator, split.all_samples)

    statistics = _update_statistics(statistics, split, model, config)
    if previous:
        split = split if config.is_partial_fit else _add_negative_samples(split, previous)
        config = incremental.adjust_for_label_shift(config, split.all_samples, start, statistics)
    epochs = _schedule_epochs(split, config.max_epochs)
    rate_factors = _schedule_learning_rate(epochs, config, start.statistics.n_stream_batches)

    def get_result() -> TrainingResult:
        n_previous = len(start.history)
        history = [
            epoch | {"epoch": n_previous + epoch["epoch"], "batches": []} for epoch in net.history
        ]
        trained = replace(net.model_, network=net.module_.to_network(), naive_bayes=naive_bayes)
        if previous and split.prior_size and not split.calibration:
            trained = calibration.restore_logit_scale(trained, previous.model)
        return TrainingResult(
            trained,
            statistics,
            (*start.history, *history),
            net.best_epoch and n_previous + net.best_epoch,
            IncrementalState(state.rng, net.optimizer_.get_state(), accumulator),
        )

    with (
        limit_threads(config.n_jobs, for_kernels=config.backend == "numba") as pool,
        use_training_device(config.device),
        torch.inference_mode(False),  # The caller may have disabled gradients.
    ):
        net = Net.build(model, split, data.validation, config, len(rate_factors), state.rng, pool)
        net.optimizer_.scale_learning_rate(rate_factors, config.rate_scales)
        net.notify("on_train_begin", X=epochs[-1], y=epochs[-1].y)
        net.optimizer_.set_state(state.optimizer)
        should_stop = False
        for n_epochs, epoch in enumerate(epochs, 1):
            if should_stop and not epoch.n_holdout:  # The holdout's epoch is never skipped.
                continue
            hooks.on_epoch_begin()
            should_stop |= net.run_epoch(epoch)
            should_stop |= bool(hooks.on_epoch_end(get_result))
            has_all_samples = len(epoch) == len(epochs[-1])
            if has_all_samples and (config.min_epochs or math.inf) <= n_epochs < len(epochs):
                should_stop |= net.has_fitted(epoch.samples)
        net.notify("on_train_end", X=epochs[-1], y=epochs[-1].y)
        net.calibrate()
    return get_result()


def _initialize(
    data: TrainingData,
    config: TrainingConfig,
    previous: TrainingResult | None,
    rng: np.random.Generator,
) -> TrainingResult:
    if previous is None:
        network = initialize_network(config.network, data, rng)
        weights = calibration.get_default_calibration(config.naive_bayes)
        model = Model(data.encoder, network, None, weights, data.classes, data.class_offsets)
        return TrainingResult(model, TrainingStatistics.from_weight_units(data.weight_units))
    network = extend_network(previous.model.network, config.network, data, rng)
    model = replace(
        previous.model, network=network, classes=data.classes, class_offsets=data.class_offsets
    )
    statistics = previous.statistics if config.is_partial_fit else previous.statistics.end_stream()
    return replace(previous, model=model, statistics=statistics)


def _update_statistics(
    statistics: TrainingStatistics, split: CalibrationSplit, model: Model, config: TrainingConfig
) -> TrainingStatistics:
    statistics = statistics.add_samples(split.all_samples, model.network, config.batch_size)
    if split.calibration and not config.is_partial_fit:
        statistics = replace(statistics, n_samples_at_calibration=statistics.n_samples)
    return statistics if config.is_partial_fit else statistics.end_stream()


def _add_negative_samples(split: CalibrationSplit, previous: TrainingResult) -> CalibrationSplit:
    """Add random texts without the new labels, which may be on every sample of a warm start."""
    samples, model = split.initial, previous.model
    is_new_label = (previous.statistics.class_totals == 0) & (split.all_samples.class_totals > 0)
    if not (samples.multilabel and is_new_label.any()):
        return split
    ids = calibration.generate_random_ids(model, samples.ids.lengths)
    targets = model.predict_blocks([ids], LabelEncoding.compute_probabilities, n_jobs=1)
    targets[:, is_new_label] = 0
    return replace(split, initial=samples.append(Dataset.from_targets(ids, targets, model.classes)))


def _schedule_epochs(split: CalibrationSplit, n_epochs: int) -> list[EpochData]:
    """Return each epoch's samples. In the first epoch that has the holdout, it comes last."""
    if not split.holdout:
        return [EpochData(split.initial)] * n_epochs
    n_before = int(FRACTION_BEFORE_HOLDOUT * n_epochs)
    return [
        *[EpochData(split.initial)] * n_before,
        EpochData(split.initial.append(split.holdout), n_holdout=len(split.holdout)),
        *[EpochData(split.all_samples)] * (n_epochs - n_before - 1),
    ]


def _schedule_learning_rate(
    epochs: list[EpochData], config: TrainingConfig, n_stream_batches: float
) -> np.ndarray:
    """Return the factor on the learning rate for each step of this call."""
    n_steps = sum(math.ceil(len(epoch) / config.batch_size) for epoch in epochs)
    if config.is_partial_fit:
        # The last step is unknown, so the decay is the inverse square root of the batch count.
        n_batches = len(epochs[0]) / config.batch_size
        position = n_stream_batches + np.linspace(0, n_batches, n_steps + 1)[1:]
        warmup, decay = position / STREAM_WARMUP_BATCHES, np.sqrt(STREAM_DECAY_START / position)
        scale = np.sqrt(min(n_batches, 1))  # Adam would take a full step on a single sample.
    else:
        progress = np.arange(1, n_steps + 1) / (n_steps + 1)
        warmup, decay = progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION)
        scale = 1.0
    if config.schedule == "constant":
        return np.full(n_steps, scale)
    return scale * np.minimum(warmup, decay).clip(max=1)
