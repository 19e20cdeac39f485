"""Ridge regression on TF-IDF features: a discriminative complement to naive Bayes.

Only the (feature, class) entries that naive Bayes stores keep a coefficient. The coefficients are
added to its log-count ratios, so prediction does no more work.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from sk_textcnn.inference.naive_bayes import NaiveBayesModel, get_feature_keys
from sk_textcnn.kernels.hash_table import factorize
from sk_textcnn.text.vocabulary import SubwordEncoder
from sk_textcnn.training.dataset import Dataset
from sk_textcnn.training.loss import smooth_targets

ALPHA = 0.4  # The L2 penalty, for TF-IDF rows whose mean squared norm is 1.
IDF_EXPONENT, BIGRAM_VARIANCE = 3, 0.5  # Prior variance: idf**3, halved for a bigram.
MAX_ITERATIONS = 8
MIN_BINARY_LENGTH = 50  # In tokens. Two classes of shorter texts gain nothing.
MAX_COST, TOKEN_COST = 2**26, 24  # Bounds the fit time. A token costs TOKEN_COST + n_classes.


def should_fit_ridge(samples: Dataset) -> bool:
    n_tokens = len(samples.ids.values)
    can_gain = samples.n_classes > 2 or n_tokens >= MIN_BINARY_LENGTH * len(samples)
    return can_gain and n_tokens * (samples.n_classes + TOKEN_COST) <= MAX_COST


def update_coefficients(
    model: NaiveBayesModel, previous: NaiveBayesModel, samples: Dataset, encoder: SubwordEncoder
) -> NaiveBayesModel:
    """Return ``model`` with the coefficients of ``previous``, plus a fit to their residuals.

    ``model`` has the counts of ``previous`` and those of ``samples``. Absent coefficients are 0.
    """
    if not (model.counts.size and (samples or previous.coefficients.size)):
        return model
    alignment = _build_incidence(model.keys, np.arange(len(model.keys)), previous.keys)

    def align_entries(values: np.ndarray) -> sparse.csr_array:
        entries = values, previous.classes.values, previous.classes.offsets
        return alignment @ sparse.csr_array(entries, (len(previous.keys), samples.n_classes))

    coefficients = align_entries(np.resize(previous.coefficients, len(previous.counts)))
    features = _build_feature_matrix(samples, model.keys, encoder)
    residuals = smooth_targets(samples, 0) - (features @ coefficients).toarray()
    if samples.multilabel:  # There is no intercept.
        residuals -= model.class_totals / model.total_weight

    # The coefficients of a feature that one text has would identify that text.
    unique_texts = features[np.unique(samples.text_hashes, return_index=True)[1]]
    is_shared = np.bincount(unique_texts.indices, minlength=len(model.keys)) > 1

    # A count of ``norm_unit`` adds about 1 to the squared norm of a column of ``features``.
    norm_unit = model.count_unit * model.n_occurrences / model.n_samples / 2
    idf = np.log1p(model.total_weight / (model.totals / model.count_unit + 1))
    is_bigram = (model.keys > 0) & (model.keys & 0xFFFFFFFF > 0)
    variances = idf**IDF_EXPONENT * np.where(is_bigram, BIGRAM_VARIANCE, 1)
    squared_row_norm = np.sum(model.totals * variances) / norm_unit / model.total_weight
    penalties = ALPHA * squared_row_norm / variances + alignment @ previous.totals / norm_unit

    # The earlier samples' scores should not change, so their class centroids get residuals of 0.
    scales = (norm_unit * model.count_unit * previous.class_totals.clip(1).astype("f4")) ** -0.5
    centroids = align_entries(previous.counts * scales[previous.classes.values]).T
    n_rows = len(samples) + samples.n_classes
    weighting = sparse.diags_array(np.sqrt(samples.weights), shape=(n_rows, len(samples)))
    design = weighting @ features
    design += sparse.eye_array(n_rows, samples.n_classes, k=-len(samples), dtype="f4") @ centroids
    deltas = _solve_ridge(design[:, is_shared], weighting @ residuals, penalties[is_shared])

    rows, columns = model.classes.row_indices, model.classes.values
    updated, is_fitted = coefficients[rows, columns], is_shared[rows]
    updated[is_fitted] += deltas[is_shared.cumsum()[rows[is_fitted]] - 1, columns[is_fitted]]
    return replace(model, coefficients=updated)


def _solve_ridge(design: sparse.sparray, targets: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return coefficients of shape (n_features, n_classes), by conjugate gradients in the dual."""
    variances = 1 / penalties[:, None].astype(np.float32)

    def compute_primal(dual: np.ndarray) -> np.ndarray:
        return variances * (design.T @ dual.reshape(targets.shape))

    shape = targets.size, targets.size
    kernel = LinearOperator(shape, lambda x: (design @ compute_primal(x)).ravel() + x, dtype="f4")
    return compute_primal(cg(kernel, targets.ravel(), rtol=0.01, maxiter=MAX_ITERATIONS)[0])


def _build_feature_matrix(
    samples: Dataset, keys: np.ndarray, encoder: SubwordEncoder
) -> sparse.csr_array:
    """Return (n_samples, len(keys)) feature counts, divided by the square root of the length."""
    words = encoder.encode(samples.ids)
    (tokens, bigrams), rows = get_feature_keys(words).T.copy(), words.texts.row_indices
    word_indices = np.arange(len(words.ids))
    word_keys = np.r_[words.ids.astype(np.int64) << 32, words.ngrams.values]
    by_word = _build_incidence(word_keys, np.r_[word_indices, words.ngrams.row_indices], keys)
    features = _build_incidence(tokens, rows, word_indices + 1) @ by_word
    features += _build_incidence(bigrams, rows, keys)
    features.resize(len(samples), len(keys))  # Trailing empty texts have no row yet.
    return sparse.diags_array(words.texts.lengths.clip(1) ** -0.5, dtype=np.float32) @ features


def _build_incidence(keys: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
    """Count ``keys[i]`` in row ``rows[i]``, if it is among the sorted keys ``columns``."""
    unique_keys, inverse = factorize(keys)
    indices = columns.searchsorted(unique_keys)
    is_found = (np.append(columns, -1)[indices] == unique_keys)[inverse]
    entries = np.ones(is_found.sum(), np.float32), (rows[is_found], indices[inverse[is_found]])
    return sparse.csr_array(entries, (rows.max(initial=-1) + 1, len(columns)))
