"""Which samples calibrate a fit, and how class weights shift its predictions."""

import copy
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.utils.class_weight import compute_sample_weight
from tasks import compute_overconfidence, make_classifier, make_topic_dataset

from sk_textcnn.inference import torch_backend
from sk_textcnn.training import trainer
from sk_textcnn.training.backends import NumbaBackend


def get_calibration(model):
    return model._result.model.calibration


@pytest.mark.parametrize("params", [{}, {"early_stopping": True, "max_epochs": 200}])
def test_history_counts_every_training_step(texts, labels, monkeypatch, params):
    steps, train_batch = [], NumbaBackend.train_batch
    monkeypatch.setattr(
        NumbaBackend, "train_batch", lambda *arguments: steps.append(1) or train_batch(*arguments)
    )
    history = make_classifier(**params).fit(texts, labels).history_
    assert len(steps) == sum(history[:, "train_batch_count"])


@pytest.mark.parametrize("n_samples", [8, 30])
def test_validation_history_matches_the_fitted_model(texts, labels, n_samples):
    X, y = texts[-n_samples:], labels[-n_samples:]
    model = make_classifier().fit(texts[:-n_samples], labels[:-n_samples], X_val=X, y_val=y)
    best = model.history_[model.best_epoch_ - 1]
    assert best["valid_acc"] == pytest.approx(model.score(X, y))
    loss = log_loss(y, model.predict_proba(X), labels=model.classes_)
    assert best["valid_loss"] == pytest.approx(loss, rel=1e-4)


def test_too_few_samples_leave_the_calibration_unchanged(fitted, texts, labels):
    assert get_calibration(make_classifier().fit(texts[:99], labels[:99])).network == 1
    validation = {"X_val": ["new soup", "new goal"], "y_val": ["sport", "food"]}
    continued = copy.deepcopy(fitted).set_params(warm_start=True).fit(texts, labels, **validation)
    assert get_calibration(continued) == get_calibration(fitted)


def test_validation_samples_from_an_earlier_call_do_not_calibrate():
    X, y = make_topic_dataset(1500, signal=0.1)
    model = make_classifier().fit(X, y).set_params(warm_start=True, early_stopping=True).fit(X, y)
    assert abs(compute_overconfidence(model, *make_topic_dataset(2000, signal=0.1, seed=1))) < 0.1


@pytest.fixture(scope="module")
def imbalanced():
    X, y = make_topic_dataset(4000, signal=0.35)
    indices = np.r_[np.flatnonzero(y == 0), np.flatnonzero(y == 1)[:20]]
    return X[indices], y[indices]


def test_balanced_class_weight_raises_minority_recall(imbalanced):
    X, y = make_topic_dataset(2000, signal=0.35, seed=1)
    unweighted, balanced = (
        make_classifier(class_weight=w).fit(*imbalanced).predict(X) for w in (None, "balanced")
    )
    assert (
        balanced_accuracy_score(y, unweighted) < 0.6 < 0.72 < balanced_accuracy_score(y, balanced)
    )


def test_sample_weights_that_differ_by_class_are_class_weights(imbalanced, make_cnn):
    X, y = imbalanced
    sample_weighted = make_cnn().fit(X, y, compute_sample_weight("balanced", y))
    assert_allclose(
        sample_weighted.predict_proba(X),
        make_cnn(class_weight="balanced").fit(X, y).predict_proba(X),
        atol=1e-5,
    )


def test_class_weight_of_a_warm_start_applies_to_the_whole_model(imbalanced, make_cnn, reload):
    X, y = imbalanced
    unweighted = make_cnn().fit(X, y).set_params(warm_start=True)
    weighted = reload(unweighted).set_params(class_weight={1: 50})
    differences = reload(weighted.fit(X, y)).decision_function(X) - unweighted.fit(
        X, y
    ).decision_function(X)
    assert_allclose(differences, np.log(50), atol=1e-4)


def test_balanced_weights_use_cumulative_class_counts(imbalanced, make_cnn):
    X, y = imbalanced
    balanced, unweighted = (
        make_cnn(class_weight=weight, warm_start=True).fit(X, y).fit(["a", "b"], [0, 1])
        for weight in ("balanced", None)
    )
    n_majority, n_minority = np.bincount(y) + 1
    offsets = balanced.decision_function(X) - unweighted.decision_function(X)
    assert_allclose(offsets, np.log(n_majority / n_minority), atol=1e-3)


def test_every_training_step_runs_in_the_device_context(make_cnn, texts, labels, monkeypatch):
    events, train_batch = [], NumbaBackend.train_batch

    @contextmanager
    def record_context(device):
        events.append(f"enter {device}")
        yield
        events.append("exit")

    def record_step(*arguments):
        events.append("step")
        return train_batch(*arguments)

    monkeypatch.setattr(trainer, "use_training_device", record_context)
    monkeypatch.setattr(NumbaBackend, "train_batch", record_step)
    make_cnn(max_epochs=1).fit(texts, labels)
    assert events == ["enter cpu", *["step"] * 10, "exit"]


def test_device_context_selects_the_requested_gpu(monkeypatch):
    def create_on_cpu(create, *shape, device, **options):
        return create(*shape, **options)

    for name in ("ones", "zeros"):
        monkeypatch.setattr(torch, name, partial(create_on_cpu, getattr(torch, name)))
    assert torch_backend.use_training_device("cuda:1").idx == 1


def test_error_names_a_device_without_sparse_gradients(monkeypatch):
    def raise_not_implemented(*arguments, **options):
        raise NotImplementedError("Could not run 'aten::_sparse_coo_tensor' on this backend")

    monkeypatch.setattr(torch, "ones", raise_not_implemented)
    with pytest.raises(ValueError, match=r"sparse gradients.* on mps"):
        torch_backend.use_training_device("mps")


@pytest.mark.parametrize("is_incremental", [False, True])
def test_small_validation_set_defers_calibration_to_a_later_call(is_incremental):
    (X, y), (X_val, y_val) = make_topic_dataset(900), make_topic_dataset(10, seed=1)
    model = make_classifier(warm_start=True, early_stopping=False)
    if is_incremental:
        model.fit(X[:50], y[:50])
    default_calibration = model.fit(
        X[:600], y[:600], X_val=X_val, y_val=y_val
    )._result.model.calibration
    assert model.fit(X[600:], y[600:])._result.model.calibration != default_calibration


def test_few_correct_samples_keep_the_calibration_near_its_default():
    (X, y), (X_val, y_val) = (
        make_topic_dataset(300, signal=0.9),
        make_topic_dataset(20, signal=0.9, seed=1),
    )
    model = make_classifier(early_stopping=False).fit(X, y, X_val=X_val, y_val=y_val)
    assert model.score(X_val, y_val) == 1
    assert model._result.model.calibration.words < 0.35
