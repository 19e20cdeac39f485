import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit

from sk_textcnn import Predictor, compare, explain, make_baseline, save, top_phrases
from sk_textcnn.estimators.baselines import BASELINES

WORDS = np.array(["red", "green", "blue"])
Y = np.random.default_rng(0).integers(2, size=(200, 3))
TEXTS = [" ".join([f"a{n % 10} b{n // 10}", *WORDS[row == 1]]) for n, row in enumerate(Y)]


@pytest.mark.parametrize(
    "form", [np.array, sparse.csr_matrix, pd.DataFrame, np.ndarray.tolist, np.bool_]
)
def test_the_classifier_learns_a_matrix_in_any_form(make_cnn, form):
    model = make_cnn(max_epochs=20, early_stopping=True).fit(TEXTS, form(Y))
    assert_array_equal(model.predict(TEXTS), Y)
    assert_array_equal(model.predict_proba(TEXTS) > 0.5, Y)
    assert (model.score(TEXTS, form(Y)), model.classes_.tolist()) == (1, [0, 1, 2])
    assert model.history_[-1, "valid_acc"] == 1


def test_two_labels_are_not_two_classes(make_cnn):
    model = make_cnn().fit(TEXTS, Y[:, :2])
    assert_allclose(expit(model.decision_function(TEXTS)), model.predict_proba(TEXTS))


def test_multilabel_target_mismatches_are_rejected(make_cnn):
    with pytest.raises(ValueError, match="but the training labels had"):
        make_cnn().fit(TEXTS, Y, X_val=TEXTS, y_val=Y[:, :2])


@pytest.mark.parametrize("kind", BASELINES)
@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix])
def test_baselines(kind, form):
    assert make_baseline(kind).fit(TEXTS, form(Y)).score(TEXTS, form(Y)) == 1


def test_compare_adds_micro_f1(make_cnn):
    models = {"cnn": make_cnn(max_epochs=30), "svm": make_baseline()}
    assert compare(TEXTS, sparse.csr_matrix(Y), models, cv=2).micro_f1.min() > 0.95


@pytest.mark.parametrize("kind", ["cnn", *BASELINES])
def test_one_hot_rows_give_one_label_for_every_text(make_cnn, texts, labels, kind):
    model = make_cnn() if kind == "cnn" else make_baseline(kind)
    one_hot = pd.get_dummies(labels)
    predicted = model.fit(texts[:200], one_hot[:200]).predict([*texts[200:], "", "qqq"])
    assert_array_equal(predicted.sum(axis=1), 1)
    assert predicted.shape == (122, 4)


def test_one_hot_rows_train_the_model_that_their_labels_do(make_cnn, fitted, texts, labels):
    model = make_cnn().fit(texts, pd.get_dummies(labels))
    assert_array_equal(model.predict_proba(texts), fitted.predict_proba(texts))
    assert make_cnn().fit(["a", "b"], np.eye(2)).decision_function(["a"]).shape == (1, 2)


def test_partial_fit_switches_from_one_hot_to_multilabel(make_cnn):
    model = make_cnn().partial_fit(list(WORDS), np.eye(3))
    for _ in range(25):
        model.partial_fit(TEXTS, Y)
    assert_array_equal(model.predict(TEXTS), Y)


TAGS = [WORDS[row == 1].tolist() for row in Y]


@pytest.mark.parametrize("kind", ["cnn", "svm"])
@pytest.mark.parametrize(("given", "back"), [(list, sorted), (tuple, sorted), (set, set)])
@pytest.mark.parametrize("container", [list, pd.Series])
def test_label_collections_are_predicted_in_the_same_format(make_cnn, kind, given, back, container):
    model = make_cnn(max_epochs=20) if kind == "cnn" else make_baseline(kind)
    model.fit(TEXTS, container(list(map(given, TAGS))))
    assert model.predict(TEXTS).tolist() == list(map(back, TAGS))


def test_label_collections_support_score_explain_save_and_partial_fit(make_cnn, tmp_path):
    model = make_cnn(max_epochs=20).fit(TEXTS, TAGS, X_val=TEXTS[:3], y_val=[["red"], [], ["red"]])
    model.set_params(early_stopping=False).fit(TEXTS, TAGS).partial_fit(["red"], [["red"]])
    assert model.classes_.tolist() == ["blue", "green", "red"]
    assert model.score(["red", "red", "red"], [["red"], ["red", "pink"], []]) == pytest.approx(
        1 / 3
    )
    assert explain(model, ["a1 green"], label="green")[0].score > 0
    assert set(top_phrases(model, TEXTS, n=1).label) == set(WORDS)
    save(model, tmp_path / "model")
    assert Predictor.load(tmp_path / "model").predict(TEXTS).tolist() == list(map(sorted, TAGS))
    assert compare(TEXTS, TAGS, {"cnn": make_cnn(max_epochs=30)}, cv=2).micro_f1.min() > 0.95
    with pytest.raises(ValueError, match=r"not in classes_: \['pink'\]"):
        model.partial_fit(["red"], [["pink"]])


def test_partial_fit_on_label_collections_needs_classes(make_cnn):
    model = make_cnn().partial_fit(["a", "b"], [["red"], []], classes=WORDS)
    assert model.partial_fit(["a"], [["blue", "green"]]).predict_proba(["a"]).shape == (1, 3)
    with pytest.raises(ValueError, match="classes must be passed"):
        make_cnn().partial_fit(["a", "b"], [["red"], []])


def test_target_columns_are_aligned_by_name(make_cnn):
    frame = pd.DataFrame(Y, columns=WORDS)
    model = make_cnn(max_epochs=20).fit(TEXTS, frame)
    assert model.classes_.tolist() == WORDS.tolist()
    assert_array_equal(model.predict(TEXTS), Y)
    assert model.score(TEXTS, frame[WORDS[::-1]]) == model.score(TEXTS, Y) == 1


@pytest.mark.parametrize(
    "y", [[[3, 5], [5, 8]], [[0, 1], [1]], [["a"], ["b"]], [["a"], []], [{0}, {1}]]
)
def test_only_equal_rows_of_0_and_1_are_a_matrix(make_cnn, y):
    assert make_cnn(max_epochs=60).fit(["a", "b"], y).predict(["a", "b"]).tolist() == y


@pytest.mark.parametrize("cells", [["red;blue", ""], ["red; blue", "blue"]])
def test_empty_or_unstripped_labels_are_rejected(make_cnn, cells):
    with pytest.raises(ValueError, match="is empty or has spaces around it"):
        make_cnn().fit(["a", "b"], pd.Series(cells).str.split(";"))
