"""Synthetic classification tasks with known ground truth."""

import numpy as np

from sk_textcnn import TextCNNClassifier


def make_classifier(**params):
    return TextCNNClassifier(random_state=0, **params)


def make_topic_dataset(n_samples, n_classes=2, signal=0.2, seed=0):
    """Return texts of ten Zipf-distributed words, and their labels.

    With probability ``signal``, a word is drawn from its class's distribution, and otherwise from
    a distribution that all classes share.
    """
    rankings = [np.random.default_rng(k).permutation(3000) for k in range(n_classes + 1)]
    rng, frequencies = np.random.default_rng(seed), 1 / np.arange(3, 3003)
    y = rng.permutation(n_samples) % n_classes
    ranks = rng.choice(3000, (n_samples, 10), p=frequencies / frequencies.sum())
    sources = np.where(rng.random(ranks.shape) < signal, y[:, None], n_classes)
    words = np.array(rankings)[sources, ranks]
    return np.array([" ".join(map(chr, 0xAC00 + row)) for row in words], object), y


def compute_overconfidence(model, X, y):
    """Return the mean confidence minus the accuracy."""
    return model.predict_proba(X).max(axis=1).mean() - model.score(X, y)
