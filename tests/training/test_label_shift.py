"""Incremental training on one class, on sorted batches, and on new labels."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import f1_score
from tasks import make_classifier, make_topic_dataset

from sk_textcnn import Tokenizer, load

FIXTURES = Path(__file__).parents[1] / "estimators" / "fixtures"
X_TRAIN, Y_TRAIN = make_topic_dataset(3000, 6, 0.4)
X_TEST, Y_TEST = make_topic_dataset(3000, 6, 0.4, seed=1)


def test_warm_start_on_one_class_is_as_accurate_as_a_refit():
    (X, y), (X_test, y_test) = make_topic_dataset(4000), make_topic_dataset(4000, seed=1)
    is_old = np.arange(4000) < 2800
    is_new = ~is_old & (y == 1)
    model = make_classifier(warm_start=True).fit(X[is_old], y[is_old]).fit(X[is_new], y[is_new])
    refit = make_classifier().fit(X[is_old | is_new], y[is_old | is_new])
    assert model.score(X_test, y_test) > refit.score(X_test, y_test) - 0.01


def test_logit_adjustment_is_equal_in_both_engines(fitted, texts, labels):
    def compute_probabilities(engine):
        model = copy.deepcopy(fitted).set_params(warm_start=True, max_epochs=2, engine=engine)
        return model.fit(texts[:100], [labels[0]] * 100).predict_proba(texts)

    assert_allclose(compute_probabilities("torch"), compute_probabilities("auto"), atol=1e-3)


def test_sorted_batches_warn_and_keep_the_earlier_classes():
    model = make_classifier(tokenizer=Tokenizer().fit(X_TRAIN))

    def train_on_sorted_batches():
        for batch in np.split(Y_TRAIN.argsort(), 12):
            model.partial_fit(X_TRAIN[batch], Y_TRAIN[batch], range(6))

    with pytest.warns(UserWarning, match="sorted by label") as records:
        train_on_sorted_batches()
    assert records[0].filename == __file__
    refit = make_classifier().fit(X_TRAIN, Y_TRAIN)
    assert model.score(X_TEST, Y_TEST) > refit.score(X_TEST, Y_TEST) - 0.1


def test_new_word_in_a_minority_of_a_warm_start_decides_the_label():
    X, y = make_topic_dataset(500, 6, 0.4, seed=2)
    X[:60], y[:60] = X[:60] + " zorblax", 0
    model = make_classifier(warm_start=True).fit(X_TRAIN, Y_TRAIN)
    accuracy_before = model.score(X_TEST, Y_TEST)
    assert model.fit(X, y).score(X_TEST + " zorblax", [0] * 3000) > 0.8
    assert model.score(X_TEST, Y_TEST) > accuracy_before - 0.02


@pytest.mark.parametrize("new_class", [0, 3, 5])
def test_warm_start_adds_a_class_after_load(reload, new_class):
    is_new, is_new_test = (y == new_class for y in (Y_TRAIN, Y_TEST))
    model = make_classifier().fit(X_TRAIN[~is_new], Y_TRAIN[~is_new])
    model = reload(reload(model).set_params(warm_start=True).fit(X_TRAIN[is_new], Y_TRAIN[is_new]))
    refit = make_classifier().fit(X_TRAIN, Y_TRAIN)
    assert model.classes_.tolist() == list(range(6))
    assert model.score(X_TEST[is_new_test], Y_TEST[is_new_test]) > 0.6
    assert model.score(X_TEST, Y_TEST) > refit.score(X_TEST, Y_TEST) - 0.04
    # The old samples are still recognized, although their class indices have changed.
    assert model.partial_fit(X_TRAIN, Y_TRAIN)._result.statistics.n_samples == 3000


def test_warm_start_adds_a_label_that_every_new_sample_has():
    def make_samples(seed):
        (first_texts, first), (second_texts, second) = (
            make_topic_dataset(1500, 6, 0.7, seed + i) for i in (0, 1)
        )
        return first_texts + " " + second_texts, np.array(
            list(map(set, zip(first, second, strict=True)))
        )

    (X, y), (X_test, y_test) = make_samples(0), make_samples(2)
    is_new, expected = (np.array([2 in labels for labels in each]) for each in (y, y_test))
    model = make_classifier(warm_start=True).fit(X[~is_new], y[~is_new]).fit(X[is_new], y[is_new])
    assert model.classes_.tolist() == list(range(6))
    assert f1_score(expected, [2 in labels for labels in model.predict(X_test)]) > 0.7


@pytest.mark.parametrize(
    ("old_y", "new_y", "expected"),
    [
        (["b", "d"], ["a", "longer"], ["a", "b", "d", "longer"]),
        ([["b", "c"], []], [["a"], ["c", "d"]], ["a", "b", "c", "d"]),
        ([[1, 1], [0, 1]], [[1, 0, 1], [0, 1, 0]], [0, 1, 2]),
        (
            pd.DataFrame({"z": [1, 0], "m": [1, 1]}),
            pd.DataFrame({"a": [1, 0], "m": [0, 1], "z": [1, 0]}),
            ["z", "m", "a"],
        ),
    ],
)
def test_classes_grow_for_every_target_format(make_cnn, old_y, new_y, expected):
    model = make_cnn(warm_start=True).fit(["one", "two"], old_y).fit(["three", "four"], new_y)
    assert model.classes_.tolist() == expected
    assert model.predict_proba(["three"]).shape == (1, len(expected))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_older_file_accepts_a_new_class(version):
    model = load(FIXTURES / f"version_{version}.model")["cnn"].set_params(warm_start=True)
    new_texts = [f"the the of of {index}" for index in range(60)]
    assert model.set_params(max_epochs="auto").fit(new_texts, ["added"] * 60).classes_[0] == "added"
    assert model.score(new_texts, ["added"] * 60) > 0.8


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({}, [7, 8], r"not in classes_: \[7, 8\].*same type"),
        ({"n_filters": 9}, ["added", "food"], "n_filters was 8"),
    ],
)
def test_failed_warm_start_adds_no_class(fitted, texts, params, y, message):
    model = copy.deepcopy(fitted).set_params(warm_start=True, **params)
    with pytest.raises(ValueError, match=message):
        model.fit(texts[:2], y)
    assert_array_equal(model.classes_, fitted.classes_)
    assert_array_equal(model.predict_proba(texts), fitted.predict_proba(texts))


def test_partial_fit_names_the_new_labels_and_the_next_step(fitted):
    with pytest.raises(ValueError, match=r"classes_: \['added'\].*warm_start=True"):
        copy.deepcopy(fitted).partial_fit(["one", "two"], ["added", "food"])


def test_label_sets_with_equal_sums_of_cubes_have_different_hashes(make_cnn):
    model = make_cnn().partial_fit(["text"], [[0, 0, 1, 1, 1, 0]])
    assert model.partial_fit(["text"], [[0, 0, 0, 0, 0, 1]])._result.statistics.n_samples == 2


def test_version_3_file_recognizes_its_samples_after_a_new_class(texts, labels):
    model = load(FIXTURES / "version_3.model")["cnn"].set_params(warm_start=True)
    model.fit(["a new text"], ["added"]).partial_fit(texts, labels)
    assert model._result.statistics.n_samples == len(texts) + 1
