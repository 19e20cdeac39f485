"""Temperature scaling (Guo et al., 2017) with one weight per logit component, and its holdout."""

from dataclasses import astuple, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from sk_textcnn.inference.model import Model
from sk_textcnn.inference.naive_bayes import Calibration, LogitCombiner
from sk_textcnn.training.config import TrainingConfig
from sk_textcnn.training.dataset import (
    CalibrationSplit,
    Dataset,
    TrainingData,
    count_groups,
    select_holdout,
)
from sk_textcnn.training.incremental import TrainingStatistics
from sk_textcnn.training.loss import compute_cross_entropy, smooth_targets
from sk_textcnn.utils.ragged import Ragged

MIN_CALIBRATION_SIZE = 20
MIN_UNIQUE_TEXTS = 100  # With fewer, there is no holdout.
HOLDOUT_FRACTION, MAX_HOLDOUT_SIZE = 0.3, 500
MIN_REPEATS_PER_TEXT = 20  # On average, for ``has_closed_text_set``.

# In the order of ``Calibration``: network, words and bigrams, n-grams, class priors, ridge.
DEFAULT_WEIGHTS = np.array([1, 0.25, 0.05, 0, 0])
WEIGHT_BOUNDS = [(0.1, 8.0), (0.0, 4.0), (0.0, 4.0), (-1.5, 1.5), (0.0, 40.0)]
L2_PENALTIES = np.array([1, 30, 100, 10, 0.1])  # On the distance from the prior weights.
L2_PENALTY_SIZE = 10  # The number of samples that those penalties are worth.
MIN_RELATIVE_F1 = 0.99  # Within this, the holdout can't tell decision thresholds apart.
FEW_SHOT_GAIN = 1.2
MAX_SCALE_RATIO = 2  # So that a network with constant outputs is not amplified without bound.


def get_default_calibration(naive_bayes: bool) -> Calibration:
    return Calibration(*DEFAULT_WEIGHTS.tolist()) if naive_bayes else Calibration()


def fit_calibration(
    model: Model, split: CalibrationSplit, network_logits: np.ndarray, logit_offsets: np.ndarray
) -> Calibration:
    """Minimize the log loss on ``split.calibration``, penalizing the distance from a prior.

    The prior is the current calibration, so each ``partial_fit`` batch refines it.
    """
    samples = split.calibration
    components = _compute_logit_components(model, samples, network_logits)
    prior = np.array(astuple(model.calibration)) if split.prior_size else DEFAULT_WEIGHTS
    prior = prior[: len(components)]
    penalty_scale = (1 + split.prior_size / L2_PENALTY_SIZE) / samples.weights.sum(dtype=float)
    penalties = penalty_scale * L2_PENALTIES[: len(components)]
    offsets = logit_offsets if split.holdout else 0  # A validation set has no label shift.
    targets = smooth_targets(samples, 0)
    sample_weights = samples.weights / samples.weights.sum()

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.einsum("k,ksc->sc", weights, components) + offsets
        loss, gradient = compute_cross_entropy(logits, targets, sample_weights, samples.multilabel)
        grad_penalty = penalties * (weights - prior)
        penalty = grad_penalty @ (weights - prior) / 2
        return loss + penalty, np.einsum("ksc,sc->k", components, gradient) + grad_penalty

    bounds = WEIGHT_BOUNDS[: len(components)]
    weights = minimize(compute_objective, prior, jac=True, bounds=bounds, tol=1e-9).x
    if split.holdout and not (split.prior_size or samples.multilabel):
        # With few samples per class, the final model is more accurate than the one just scored.
        # The gap peaks at two, since a class with one sample gives none to the holdout.
        per_class = len(split.all_samples) / np.count_nonzero(split.all_samples.class_totals)
        weights *= 1 + FEW_SHOT_GAIN * min(per_class - 1, 1) / max(per_class, 2) ** 2
    return Calibration(*weights.tolist())


def tune_threshold(model: Model, split: CalibrationSplit, logits: np.ndarray) -> float:
    """Return the multi-label decision threshold that maximizes micro-F1 on ``split.calibration``.

    For calibrated probabilities it is half the best F1 (Lipton et al., 2014), which is less noisy
    than the empirical optimum. That is clipped to the thresholds that nearly reach the best F1,
    and averaged with the earlier calls' threshold.
    """
    samples = split.calibration
    if not samples.labels.any() or split.prior_size + len(samples) < MIN_CALIBRATION_SIZE:
        return model.classes.threshold
    order = np.argsort(-logits, axis=None)
    weights = samples.weights.astype(float)[order // samples.n_classes]
    true_positives = np.cumsum(weights * samples.labels.ravel()[order])
    f1 = 2 * true_positives / (weights.cumsum() + true_positives[-1])
    near_best = np.flatnonzero(f1 >= MIN_RELATIVE_F1 * f1.max())
    cutoffs = np.append(expit(logits.ravel()[order]), 0)  # f1[i] holds from cutoff i to i + 1.
    threshold = np.clip(f1.max() / 2, cutoffs[near_best[-1] + 1], cutoffs[near_best[0]])
    thresholds = model.classes.threshold, threshold
    return float(np.average(thresholds, weights=[split.prior_size, len(samples)]))


def restore_logit_scale(model: Model, previous: Model) -> Model:
    """Rescale the calibration so that ``model`` is as confident as ``previous`` on unseen texts.

    Training raises the confidence, and without unseen samples nothing else can measure by how much.
    """
    ids = generate_random_ids(previous, np.full(256, 12))
    scales = []
    for scored_model in (previous, model):
        logits = scored_model.predict_blocks([ids], lambda classes, logits: logits, n_jobs=1)
        logits -= logits.mean(axis=0)
        scales.append(float((logits - logits.mean(axis=1, keepdims=True)).std()) + 1e-6)
    ratio = min(scales[0] / scales[1], MAX_SCALE_RATIO)
    weights = (weight * ratio for weight in astuple(model.calibration))
    return replace(model, calibration=Calibration(*weights))


def generate_random_ids(model: Model, lengths: np.ndarray) -> Ragged:
    """Draw texts from Zipf's law, since a vocabulary is sorted by frequency."""
    n_words = min(model.subword_encoder.first_byte, model.network.n_ids)
    ids = n_words ** np.random.default_rng(0).random(lengths.sum())
    return Ragged.from_lengths(np.minimum(ids, n_words - 1).astype(np.int32), lengths)


def _compute_logit_components(
    model: Model, samples: Dataset, network_logits: np.ndarray
) -> np.ndarray:
    """Return the unweighted components, of shape (n_components, n_samples, n_classes)."""
    if not model.naive_bayes:
        return network_logits[None]
    words = model.subword_encoder.encode(samples.ids)
    selectors = [Calibration(0, words=1), Calibration(0, ngrams=1)]
    if model.naive_bayes.coefficients.size:
        selectors.append(Calibration(0, ridge=1))
    components = [network_logits]
    for selector in selectors:
        combiner = LogitCombiner(model.naive_bayes, selector, np.zeros(samples.n_classes))
        components.append(combiner.combine(np.zeros_like(network_logits), words))
    components.insert(3, model.naive_bayes.compute_log_priors(samples.multilabel))
    return np.stack(np.broadcast_arrays(*components), dtype=np.float32)


def split_for_calibration(
    data: TrainingData,
    config: TrainingConfig,
    statistics: TrainingStatistics,
    rng: np.random.Generator,
) -> CalibrationSplit:
    """Choose calibration samples of which the model has seen no near-duplicate."""
    samples, validation = data.training, data.validation
    if not config.calibrate or (validation and len(validation) < MIN_CALIBRATION_SIZE):
        return CalibrationSplit.from_calibration_set(samples)
    if validation:
        is_unseen = statistics.is_unseen(validation) & ~np.isin(validation.groups, samples.groups)
        if is_unseen.sum() >= MIN_CALIBRATION_SIZE:
            return CalibrationSplit.from_calibration_set(samples, validation.select_rows(is_unseen))
    if data.split:
        return data.split

    is_unseen = statistics.is_unseen(samples)
    n_unseen = count_groups(samples.groups[is_unseen])
    is_due = statistics.n_samples + n_unseen >= 2 * statistics.n_samples_at_calibration
    if is_due and has_closed_text_set(samples):
        return CalibrationSplit.from_calibration_set(samples, samples)
    if prior_size := compute_holdout_fraction(statistics.n_samples) * statistics.n_samples:
        fraction = min(HOLDOUT_FRACTION, MAX_HOLDOUT_SIZE / max(n_unseen, 1)) if is_due else 0
        is_holdout = samples.groups < fraction * 2.0**64  # Hashes suit a batch of any size.
    else:
        fraction = compute_holdout_fraction(n_unseen)
        is_holdout = select_holdout(samples.groups, samples.labels, fraction, rng)
    return CalibrationSplit.from_mask(samples, is_holdout & is_unseen, prior_size)


def compute_holdout_fraction(n_unique_texts: int) -> float:
    if n_unique_texts < MIN_UNIQUE_TEXTS:
        return 0
    return min(HOLDOUT_FRACTION, MAX_HOLDOUT_SIZE / n_unique_texts)


def has_closed_text_set(samples: Dataset) -> bool:
    """Whether a few texts repeat so often that future inputs will be the training texts."""
    n_unique = count_groups(samples.groups)
    is_repetitive = len(samples) >= MIN_REPEATS_PER_TEXT * n_unique
    return is_repetitive and n_unique < MIN_UNIQUE_TEXTS <= len(samples)
