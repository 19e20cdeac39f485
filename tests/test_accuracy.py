"""Accuracy and calibration of the default parameters, on the bundled and synthetic datasets."""

import copy

import numpy as np
import pytest
from sklearn.model_selection import StratifiedKFold, cross_val_score
from skorch.callbacks import Callback
from tasks import compute_overconfidence, make_classifier, make_topic_dataset

from sk_textcnn import Tokenizer


@pytest.mark.parametrize(("naive_bayes", "min_accuracy"), [(True, 0.75), (False, 0.68)])
def test_accuracy_on_the_bundled_dataset(texts, labels, naive_bayes, min_accuracy):
    folds = StratifiedKFold(4, shuffle=True, random_state=0)
    assert (
        cross_val_score(make_classifier(naive_bayes=naive_bayes), texts, labels, cv=folds).mean()
        > min_accuracy
    )


def test_learns_word_order():
    rng = np.random.default_rng(0)
    y, filler = np.arange(1200) % 2, rng.choice(list("cdefghij"), (1200, 6))
    cues = [("a", "b"), ("b", "a")]
    texts = [
        " ".join([*words[:2], cues[label][0], words[2], cues[label][1], *words[3:]])
        for words, label in zip(filler, y, strict=True)
    ]
    assert make_classifier().fit(texts[:900], y[:900]).score(texts[900:], y[900:]) > 0.97


def test_pretrained_vectors_generalize_to_words_absent_from_training():
    rng = np.random.default_rng(0)
    y, words = np.arange(600) % 2, [chr(0xAC00 + n) for n in range(600)]  # Each is used once.
    matrix = rng.normal(size=(600, 20)) + np.outer(2 * y - 1, np.full(20, 0.6))
    model = make_classifier(tokenizer=Tokenizer(vectors=dict(zip(words, matrix, strict=True))))
    assert model.fit(words[:300], y[:300]).score(words[300:], y[300:]) > 0.95


@pytest.mark.parametrize("n_fillers", [0, 5])
def test_probabilities_match_known_frequencies(n_fillers):
    rng, true_probabilities = np.random.default_rng(0), np.array([0.03, 0.3, 0.7, 0.97])
    cues, fillers = rng.integers(4, size=8000), rng.choice(list("abcde"), (8000, n_fillers))
    texts = [" ".join([str(cue), *rest]) for cue, rest in zip(cues, fillers, strict=True)]
    y = rng.random(8000) < true_probabilities[cues]
    probabilities = make_classifier().fit(texts, y).predict_proba(texts)[:, 1]
    means = [probabilities[cues == cue].mean() for cue in range(4)]
    assert means == pytest.approx(true_probabilities, abs=0.06)


@pytest.mark.parametrize(
    ("n_samples", "n_classes", "signal"),
    [(100, 6, 0.7), (380, 2, 0.2), (380, 6, 0.6), (300, 60, 0.9)],
)
def test_small_datasets_are_calibrated(n_samples, n_classes, signal):
    model = make_classifier().fit(*make_topic_dataset(n_samples, n_classes, signal))
    assert (
        abs(compute_overconfidence(model, *make_topic_dataset(2000, n_classes, signal, seed=1)))
        < 0.1
    )


@pytest.mark.parametrize("n_samples", [300, 1600])
@pytest.mark.parametrize("oversampled", [False, True])
def test_duplicates_stay_in_one_split(n_samples, oversampled):
    X, y = make_topic_dataset(n_samples, signal=0.1)
    indices = np.r_[
        np.arange(n_samples), np.flatnonzero(y == 0 if oversampled else y >= 0).repeat(2)
    ]
    test_set = make_topic_dataset(2000, signal=0.1, seed=1)
    assert (
        abs(compute_overconfidence(make_classifier().fit(X[indices], y[indices]), *test_set)) < 0.1
    )
    stopped = make_classifier(early_stopping=True, validation_fraction=0.3).fit(
        X[indices], y[indices]
    )
    assert max(stopped.history_[:, "valid_acc"]) < stopped.score(*test_set) + 0.2


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("method", ["partial_fit", "warm_start", "one epoch at a time"])
def test_repeated_passes_stay_calibrated(method, reloads, reload):
    X, y = make_topic_dataset(1500, signal=0.15)
    model = make_classifier(warm_start=True, max_epochs="auto" if method == "warm_start" else 1)
    for _ in range(6):
        if method == "partial_fit":
            model.partial_fit(X, y, [0, 1])
        else:
            model.fit(X, y)
        model = reload(model) if reloads else model
    assert abs(compute_overconfidence(model, *make_topic_dataset(2000, signal=0.15, seed=1))) < 0.1


def test_ten_corrections_are_learned_without_forgetting():
    (X, y), (X_test, y_test) = (
        make_topic_dataset(2000, 6, 0.4),
        make_topic_dataset(3000, 6, 0.4, seed=1),
    )
    model = make_classifier().fit(X, y)
    misclassified = np.flatnonzero(model.predict(X_test) != y_test)[:10]
    relabeled = np.flatnonzero(y)[:10]
    original_accuracy = model.score(X_test[200:], y_test[200:])
    for corrections in (X_test[misclassified], y_test[misclassified]), (X[relabeled], [0] * 10):
        corrected = copy.deepcopy(model).set_params(warm_start=True).fit(*corrections)
        assert corrected.score(*corrections) >= 0.9
        assert corrected.score(X_test[200:], y_test[200:]) > original_accuracy - 0.02


class ResolvedParameters(Exception):
    pass


class RaiseResolvedParameters(Callback):
    def on_train_begin(self, net, **kwargs):
        module = net.module_
        raise ResolvedParameters(
            net.batch_size, net.max_epochs, net.lr, module.dropout.embedding_rate
        )


@pytest.mark.parametrize(
    ("n_samples", "n_classes", "with_vectors", "expected"),
    [
        (30, 2, False, (32, 200, 0.005, 0)),
        (10_000, 2, False, (64, 4, 0.005, 0)),
        (10_000, 77, False, (32, 5, 0.005, 0)),
        (10_000, 2, True, (64, 3, 0.003, 0)),
        (300_000, 2, False, (256, 3, 0.0025, 0)),
    ],
)
def test_auto_parameters_resolve_by_dataset(n_samples, n_classes, with_vectors, expected):
    """``expected`` is (batch_size, max_epochs, learning_rate, embedding_dropout)."""
    ids = np.random.default_rng(0).integers(1, 50, (n_samples, 4))
    params = {"embeddings": np.eye(50)} if with_vectors else {"variant": "rand"}
    with pytest.raises(ResolvedParameters) as raised:
        make_classifier(callbacks=[RaiseResolvedParameters()], **params).fit(
            ids, np.arange(n_samples) % n_classes
        )
    assert raised.value.args == expected
