"""Every sample is trained on, and only samples without a trained near-duplicate calibrate."""

import numpy as np
import pytest
from skorch.callbacks import EarlyStopping
from tasks import compute_overconfidence, make_classifier, make_topic_dataset

from sk_textcnn import Tokenizer, distill
from sk_textcnn.training import net
from sk_textcnn.training.backends import NumbaBackend
from sk_textcnn.training.dataset import group_near_duplicates, hash_normalized_texts

X_TEST, Y_TEST = make_topic_dataset(2000, signal=0.1, seed=1)


@pytest.fixture
def trained_hashes(monkeypatch):
    """The hashes of the texts that reach a training step."""
    hashes, compute_gradients = set(), NumbaBackend._compute_gradients

    def record_batch(backend, batch):
        hashes.update(batch.text_hashes.tolist())
        return compute_gradients(backend, batch)

    monkeypatch.setattr(NumbaBackend, "_compute_gradients", record_batch)
    return hashes


@pytest.mark.parametrize("batch_size", [7, 100, 600])
def test_partial_fit_trains_on_every_sample_across_save_and_load(
    trained_hashes, reload, batch_size
):
    (X, y), model = make_topic_dataset(600), make_classifier()
    for start in range(0, 600, batch_size):
        stop = min(start + batch_size, 600)
        model = model.partial_fit(X[start:stop], y[start:stop], [0, 1])
        model = reload(model) if batch_size == 100 else model
        assert len(trained_hashes) == model._result.model.naive_bayes.n_samples == stop


@pytest.mark.parametrize(
    "params",
    [
        {"warm_start": True, "max_epochs": 2},
        {"max_epochs": 30, "callbacks": [EarlyStopping("train_loss", patience=1, threshold=0.9)]},
    ],
)
def test_short_fit_trains_on_every_sample(trained_hashes, params):
    assert make_classifier(**params).fit(*make_topic_dataset(400)).n_iter_ <= 3
    assert len(trained_hashes) == 400


def test_warm_start_that_stops_early_trains_on_every_sample(trained_hashes):
    X, y = make_topic_dataset(360, signal=0.9)
    model = make_classifier(warm_start=True).fit(X[:150], y[:150])
    model.fit(X[150:], y[150:])
    assert len(trained_hashes) == model._result.statistics.n_samples == 360


def compute_groups(texts, labels):
    exact_groups = np.unique(texts, return_inverse=True)[1]
    return group_near_duplicates(exact_groups, hash_normalized_texts(texts), np.asarray(labels))


def test_groups_ignore_case_punctuation_and_numbers():
    texts = [
        "Good film",
        "GOOD film !",
        "good-film #4.5",
        "good film 🙂",
        "好吃",
        "好吃！３",
        "难吃",
    ]
    groups = compute_groups([*texts, *X_TEST[:100]], [0] * 107).tolist()
    assert [groups.index(group) for group in groups[:7]] == [0, 0, 0, 3, 4, 4, 6]


@pytest.mark.parametrize("template", ["{}", "error code {}"])
@pytest.mark.parametrize("n_samples", [6, 400])
def test_template_is_split_by_its_numbers(template, n_samples):
    texts = [template.format(index) for index in range(n_samples)]
    assert len(set(compute_groups(texts, np.arange(n_samples) % 2))) == n_samples


def test_labels_that_depend_on_digits_are_learned_with_a_validation_split():
    y = np.arange(600) % 3
    texts = [f"status {200 + 100 * label} request {index}" for index, label in enumerate(y)]
    model = make_classifier(early_stopping=True).fit(texts[:500], y[:500])
    assert model.history_[-1, "valid_acc"] == model.score(texts[500:], y[500:]) == 1


@pytest.mark.parametrize("mode", ["fit", "ids", "oov_numbers", "early_stopping", "partial_fit"])
def test_near_duplicates_do_not_cause_overconfidence(mode):
    X, y = make_topic_dataset(800, signal=0.1)
    X, y = [f"{text} #{9000 + index}" for index, text in enumerate(np.tile(X, 5))], np.tile(y, 5)
    tokenizer = Tokenizer(min_count=2 if mode == "oov_numbers" else 1)
    model = make_classifier(
        tokenizer=tokenizer, early_stopping=mode == "early_stopping", validation_fraction=0.4
    )
    if mode == "partial_fit":
        for start in range(0, 4000, 400):
            model.partial_fit(X[start : start + 400], y[start : start + 400], [0, 1])
    else:
        model.fit(tokenizer.fit_transform(X) if mode == "ids" else X, y)
    assert abs(compute_overconfidence(model, X_TEST, Y_TEST)) < 0.1


@pytest.mark.parametrize("n_unseen", [0, 200])
@pytest.mark.parametrize("suffix", ["", " !"])
def test_validation_samples_that_repeat_training_samples_do_not_calibrate(n_unseen, suffix):
    X, y = make_topic_dataset(1200, signal=0.1)
    validation = slice(600, 1000 + n_unseen)
    model = make_classifier().fit(
        X[:1000], y[:1000], X_val=X[validation] + suffix, y_val=y[validation]
    )
    assert abs(compute_overconfidence(model, X_TEST, Y_TEST)) < 0.1


def test_two_samples_per_class_are_not_underconfident():
    model = make_classifier().fit(*make_topic_dataset(160, 80, 0.9))
    assert abs(compute_overconfidence(model, *make_topic_dataset(2000, 80, 0.9, seed=1))) < 0.08


@pytest.mark.parametrize("early_stopping", [False, True])
def test_distillation_calibrates_only_on_true_labels(monkeypatch, early_stopping):
    targets, fit_calibration = [], net.fit_calibration

    def record_targets(model, split, *arguments):
        targets.append(split.calibration.targets)
        return fit_calibration(model, split, *arguments)

    monkeypatch.setattr(net, "fit_calibration", record_targets)
    student, teacher = make_classifier(early_stopping=early_stopping), np.full((900, 2), 0.5)
    distill(
        student, *make_topic_dataset(300), unlabelled=X_TEST[:900], teacher=teacher, verbose=False
    )
    assert set(np.concatenate(targets).ravel()) == {0, 1}
