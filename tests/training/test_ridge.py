"""The ridge regression component of a model."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from scipy import sparse
from scipy.special import softmax
from sklearn.linear_model import Ridge

from sk_textcnn import Predictor, Tokenizer, explain, save
from sk_textcnn.export.onnx_graph import build_graph
from sk_textcnn.inference.naive_bayes import Calibration, LogitCombiner
from sk_textcnn.training import ridge


def make_documents(n_texts, n_classes, seed=0):
    """Return texts of 60 words, of which about 5 are specific to the class, and their labels."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_texts) % n_classes
    common = (300 ** rng.random((n_texts, 60))).astype(int)
    specific = 1000 + 20 * y[:, None] + rng.integers(20, size=(n_texts, 60))
    words = np.where(rng.random((n_texts, 60)) < 0.08, specific, common)
    return np.array([" ".join(f"w{word}" for word in row) for row in words], object), y


def compute_ridge_scores(classifier, texts):
    model = classifier._result.model
    combiner = LogitCombiner(model.naive_bayes, Calibration(0, ridge=1), 0 * model.class_offsets)
    words = model.subword_encoder.encode(model.encoder.encode(list(texts)))
    return combiner.combine(np.zeros((len(texts), len(model.classes)), np.float32), words)


def get_coefficients(classifier):
    return classifier._result.model.naive_bayes.coefficients


def test_solver_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(ridge, "MAX_ITERATIONS", 100)
    rng = np.random.default_rng(0)
    design = sparse.random_array((30, 50), density=0.2, dtype=np.float32, rng=rng)
    targets, penalties = rng.random((30, 3), np.float32), rng.uniform(0.5, 5, 50)
    reference = Ridge(fit_intercept=False).fit(design.toarray() / penalties**0.5, targets)
    expected = (reference.coef_ / penalties**0.5).T
    assert_allclose(ridge._solve_ridge(design, targets, penalties), expected, atol=0.01)


@pytest.mark.parametrize("n_classes", [4, 20])  # The dense and the sparse score table.
def test_every_interface_adds_the_ridge_scores(make_cnn, reload, tmp_path, n_classes):
    X_test, y_test = make_documents(100, n_classes, seed=1)
    classifier = make_cnn(max_epochs=1).fit(*make_documents(400, n_classes))
    model, scores = classifier._result.model, compute_ridge_scores(classifier, X_test)
    assert np.mean(scores.argmax(axis=1) == y_test) > 0.8

    baseline = replace(model, calibration=replace(model.calibration, ridge=0))
    expected = baseline.predict_blocks([list(X_test)], lambda _, logits: logits) + 5 * scores
    model = replace(model, calibration=replace(model.calibration, ridge=5))
    classifier._result = replace(classifier._result, model=model)
    assert_allclose(classifier.decision_function(X_test), expected, atol=1e-3)
    assert_array_equal(reload(classifier).predict_proba(X_test), classifier.predict_proba(X_test))
    save(classifier, path := tmp_path / "saved")
    assert_allclose(Predictor.load(path).predict_proba(X_test), softmax(expected, 1), atol=1e-3)
    totals = [
        explanation.bias + sum(phrase.weight for phrase in explanation.phrases)
        for explanation in explain(classifier, X_test[:5])
    ]
    assert_allclose(totals, expected[:5].max(axis=1), atol=1e-3)
    ids = model.encoder.encode(list(X_test[:5]))
    inputs = {"ids": ids.to_padded(ids.max_row_length).astype(np.int64)}
    (probabilities,) = ReferenceEvaluator(build_graph(model, {})).run(None, inputs)
    assert_allclose(probabilities, softmax(expected[:5], 1), atol=1e-3)


def test_calibration_weights_ridge_on_multilabel_data(make_cnn):
    (first, first_labels), (second, second_labels) = (make_documents(300, n, n) for n in (4, 5))
    y = np.c_[np.eye(4, dtype=int)[first_labels], second_labels == 4]
    classifier = make_cnn(max_epochs=1).fit(first + " " + np.where(y[:, 4], second, ""), y)
    assert classifier._result.model.calibration.ridge > 1


def test_new_class_gets_coefficients_and_old_classes_keep_their_accuracy(make_cnn, reload):
    (X, y), (X_test, y_test) = make_documents(400, 8), make_documents(400, 8, seed=1)
    classifier = make_cnn(tokenizer=Tokenizer().fit(X), max_epochs=1, warm_start=True)
    classifier = reload(classifier.fit(X[y != 3], y[y != 3])).fit(X[y == 3], y[y == 3])
    is_correct = compute_ridge_scores(classifier, X_test).argmax(axis=1) == y_test
    assert is_correct[y_test == 3].mean() > 0.8
    assert is_correct[y_test != 3].mean() > 0.9


@pytest.mark.parametrize("batch", [["w1 w2 w299 w7"], ["", ""], ["unknown", "other"]])
def test_batch_without_shared_features_keeps_the_scores(make_cnn, batch):
    X, y = make_documents(120, 3)
    classifier = make_cnn(max_epochs=1).fit(X, y)
    expected = compute_ridge_scores(classifier, X)
    classifier.partial_fit(batch, y[: len(batch)]).partial_fit(X, y)
    assert_allclose(compute_ridge_scores(classifier, X), expected, atol=1e-6)


def test_features_of_one_duplicated_text_have_no_coefficients(make_cnn):
    X, y = make_documents(120, 3)
    secret = X[0] + " zebediah quixley"
    classifier = make_cnn(max_epochs=1).fit([secret, secret, *X[1:]], [0, *y])
    assert_array_equal(compute_ridge_scores(classifier, ["zebediah quixley"]), 0)
    assert compute_ridge_scores(classifier, [X[0]]).any()


def test_ridge_is_skipped_where_it_gains_nothing(make_cnn, monkeypatch):
    X, y = make_documents(120, 2)
    assert get_coefficients(make_cnn(max_epochs=1).fit(X, y)).any()
    assert get_coefficients(make_cnn(max_epochs=1).fit([text[:40] for text in X], y)).size == 0
    assert get_coefficients(make_cnn(max_epochs=1, calibrate=False).fit(X, y)).size == 0
    monkeypatch.setattr(ridge, "MAX_COST", 1000)
    assert get_coefficients(make_cnn(max_epochs=1).fit(X, y)).size == 0
