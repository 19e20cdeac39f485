"""``decision_threshold``, ``predict_top_k`` and multi-label class weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import f1_score
from sklearn.model_selection import TunedThresholdClassifierCV

from sk_textcnn import Predictor, explain, load, save

N_LABELS = 30


@pytest.fixture(scope="module")
def sparse_labels():
    """Each text has two cue words, and each cue gives its label with probability 0.4."""
    rng = np.random.default_rng(0)
    cues = rng.integers(N_LABELS, size=(5000, 2))
    y = np.zeros((len(cues), N_LABELS), int)
    y[np.arange(len(cues))[:, None], cues] = rng.random(cues.shape) < 0.4
    words = np.array([a + b for a in "abcdefgh" for b in "stuvwxyz"])
    filler = rng.integers(N_LABELS, len(words), size=(len(cues), 2))
    return [" ".join(row) for row in words[np.c_[cues, filler]]], y


@pytest.fixture(scope="module")
def multilabel_model(make_cnn, sparse_labels):
    texts, y = sparse_labels
    return make_cnn(n_filters=16, learning_rate="auto").fit(texts[:3000], y[:3000])


@pytest.fixture(scope="module")
def binary_y(labels):
    return np.where(np.array(labels) == "food", "food", "other")


def save_and_load_predictor(model, directory):
    save(model, directory / "model")
    return Predictor.load(directory / "model")


def test_tuned_threshold_is_within_a_point_of_the_best(multilabel_model, sparse_labels, tmp_path):
    texts, y = (part[3000:] for part in sparse_labels)
    probabilities = multilabel_model.predict_proba(texts)
    scores = [f1_score(y, probabilities > t, average="micro") for t in np.arange(1, 11) / 20]
    predictions = multilabel_model.predict(texts)
    assert f1_score(y, predictions, average="micro") > max(scores) - 0.01 > scores[-1] + 0.1
    predictor = save_and_load_predictor(multilabel_model, tmp_path)
    assert predictor.decision_threshold_ == multilabel_model.decision_threshold_ < 0.4
    assert_array_equal(predictor.predict(texts), predictions)


def test_threshold_is_one_half_with_too_few_samples(make_cnn, sparse_labels):
    texts, y = sparse_labels
    assert make_cnn().fit(texts[:60], y[:60]).decision_threshold_ == 0.5


def test_thresholds_by_label_override_the_tuned_one(multilabel_model, sparse_labels, reload):
    texts, tuned = sparse_labels[0][:300], multilabel_model.decision_threshold_
    model = reload(reload(multilabel_model).set_params(decision_threshold={0: 0, 1: 1.0}))
    assert model.decision_threshold_ == dict.fromkeys(range(N_LABELS), tuned) | {0: 0, 1: 1}
    predictions = model.predict(texts)
    assert (predictions[:, :2] == [1, 0]).all()
    assert_array_equal(predictions[:, 2:], multilabel_model.predict(texts)[:, 2:])
    assert model.set_params(decision_threshold="auto").decision_threshold_ == tuned


def test_threshold_reproduces_tuned_threshold_classifier(make_cnn, texts, binary_y, tmp_path):
    tuner = TunedThresholdClassifierCV(make_cnn(), cv=2, thresholds=np.array([0.9, 0.95]))
    tuner.fit(list(texts[::2]), binary_y[::2])
    texts, model = list(texts[1::2]), tuner.estimator_
    expected = tuner.predict(texts)
    assert (model.predict(texts) != expected).any()
    model.set_params(decision_threshold=tuner.best_threshold_)
    predictor = save_and_load_predictor(model, tmp_path)
    for restored in (model, load(tmp_path / "model"), predictor):
        assert_array_equal(restored.predict(texts), expected)
    assert_array_equal(predictor.predict(texts, min_probability=0), expected)
    assert [result.label for result in explain(model, texts)] == expected.tolist()
    assert model.score(texts, expected) == 1


def test_binary_threshold_may_name_the_negative_class(make_cnn, texts, binary_y):
    model = make_cnn(decision_threshold={"food": 0.25}).fit(texts, binary_y)
    assert model.decision_threshold_ == 0.75


@pytest.mark.parametrize(
    ("threshold", "message"),
    [
        (1.5, "decision_threshold must be .* got 1.5"),
        ({"food": -1}, "decision_threshold must be a number from 0 to 1; got -1"),
        ({"fod": 0.3}, "decision_threshold names {'fod'}"),
        ({"food": 0.3, "other": 0.3}, "exactly one label"),
    ],
)
def test_invalid_threshold_is_named(make_cnn, texts, binary_y, threshold, message):
    with pytest.raises(ValueError, match=message):
        make_cnn(decision_threshold=threshold).fit(texts, binary_y)


def test_multiclass_targets_have_no_threshold(make_cnn, fitted, texts, labels):
    assert fitted.decision_threshold_ is None
    with pytest.raises(ValueError, match=r"decision_threshold=0\.3 needs binary or multi-label"):
        make_cnn(decision_threshold=0.3).fit(texts, labels)


def test_multilabel_class_weight_multiplies_the_odds(make_cnn, sparse_labels):
    texts, y = (part[:500] for part in sparse_labels)
    unweighted, weighted, balanced = (
        make_cnn(class_weight=weights).fit(texts, y).decision_function(texts)
        for weights in (None, {3: 5}, "balanced")
    )
    assert_allclose((weighted - unweighted)[0], np.log(5) * (np.arange(N_LABELS) == 3), atol=1e-4)
    assert_allclose((balanced - unweighted)[0], np.log(1 / y.mean(axis=0) - 1), atol=1e-4)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("n_texts", [1, 320])
def test_top_k_is_the_sorted_probabilities(fitted, texts, tmp_path, k, n_texts):
    texts = list(texts[:n_texts])
    probabilities = fitted.predict_proba(texts)
    for model in (fitted, save_and_load_predictor(fitted, tmp_path)):
        top_labels, top_probabilities = model.predict_top_k(texts, k)
        assert_array_equal(top_labels, fitted.classes_[np.argsort(-probabilities)[:, :k]])
        assert_allclose(top_probabilities, -np.sort(-probabilities)[:, :k], atol=1e-6)


@pytest.mark.parametrize("k", [0, 5, 1.5])
def test_invalid_k_is_named(fitted, k):
    with pytest.raises(ValueError, match=f"k must be from 1 to 4, .* got {k}"):
        fitted.predict_top_k(["a"], k)
