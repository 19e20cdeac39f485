import copy
import enum

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from skorch import callbacks

from sk_textcnn import TextCNNClassifier, Tokenizer
from sk_textcnn.estimators.parameters import CONSTRAINTS
from sk_textcnn.training.dataset import select_holdout

SEVEN = [
    "i love you",
    "he loves me",
    "she likes baseball",
    "i hate you",
    "sorry for that",
    "this is awful",
    "we like it",
]
SEVEN_LABELS = [1, 1, 1, 0, 0, 0, 1]


class CountSamples(callbacks.Callback):
    def on_epoch_end(self, net, **kwargs):
        sizes = [batch.get("train_batch_size", 0) for batch in net.history[-1, "batches"]]
        net.history.record("n_samples", sum(sizes))


@pytest.mark.parametrize("params", [{}, {"early_stopping": True}])
def test_fits_seven_sentences(params):
    model = TextCNNClassifier(random_state=0, **params).fit(SEVEN, SEVEN_LABELS)
    assert model.predict_proba(SEVEN)[range(7), SEVEN_LABELS].min() > 0.8


class RecordTexts(callbacks.Callback):
    def __init__(self):
        self.hashes = set()

    def on_batch_begin(self, net, batch, training, **kwargs):
        if training:
            self.hashes.update(batch[0].text_hashes.tolist())


@pytest.mark.parametrize(("n_samples", "batch_size"), [(5, 4), (10, 128), (1000, 32)])
@pytest.mark.parametrize("max_epochs", [1, 4])
def test_every_sample_is_trained_on(make_id_cnn, n_samples, batch_size, max_epochs):
    ids, y, recorder = np.arange(n_samples)[:, None] + 1, np.arange(n_samples) % 2, RecordTexts()
    make_id_cnn(batch_size=batch_size, max_epochs=max_epochs, callbacks=[recorder]).fit(ids, y)
    assert len(recorder.hashes) == n_samples


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_stays_in_training(make_cnn, seed):
    y = np.repeat([0, 1, 2], [10, 10, 1])
    is_held_out = select_holdout(np.arange(21), y, 0.5, np.random.default_rng(seed))
    assert np.bincount(y[~is_held_out]).tolist() == [5, 5, 1]

    model = make_cnn(validation_fraction=0.5, max_epochs=60, random_state=seed)
    # Which epoch is best is beside the point, so this holds rows out and keeps the last one.
    model.set_params(callbacks=[callbacks.EpochScoring("accuracy")])
    model.fit([f"w{label} n{row}" for row, label in enumerate(y)], y)
    assert model.predict(["w2 n20"]).tolist() == [2]


@pytest.mark.parametrize("way", ["one epoch", "stream"])
def test_single_epoch_is_calibrated(make_id_cnn, way):
    rng, y = np.random.default_rng(0), np.arange(8000) % 2
    cues = np.where(rng.random(8000) < 0.9, y, 1 - y)[:, None] + 2
    ids = np.c_[cues, rng.integers(4, 14, (8000, 8))]
    model = make_id_cnn(label_smoothing=0.5, max_epochs=1, callbacks=[CountSamples()])
    for rows in np.split(np.arange(8000), 1 if way == "one epoch" else 80):
        model.fit(ids, y) if way == "one epoch" else model.partial_fit(ids[rows], y[rows], [0, 1])
    assert sum(model.history_[:, "n_samples"]) == 8000
    assert model.predict_proba(ids).max(axis=1).mean() == pytest.approx(0.9, abs=0.04)
    before = model.predict_proba(ids).max(axis=1).mean()
    model.partial_fit(ids[:60, ::-1], 1 - y[:60])  # Hard rows, chosen because they were wrong.
    assert model.predict_proba(ids).max(axis=1).mean() == pytest.approx(before, abs=0.1)


def test_a_rare_label_stays_in_training():
    y = np.eye(20, 3, dtype=np.int8)
    training = y[~select_holdout(np.arange(20), y, 0.8, np.random.default_rng(0))]
    assert (len(training), training.sum(axis=0).tolist()) == (4, [1, 1, 1])


def test_sorted_samples_are_shuffled(make_id_cnn):
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1], 1000)
    ids = np.where(rng.random(2000) < 0.8, y, 1 - y)[:, None] + 2
    model = make_id_cnn(max_epochs=1, schedule="constant").fit(ids, y)
    assert model.predict([[2], [3]]).tolist() == [0, 1]


def test_refit_resets_the_model_and_does_not_mutate_arguments(make_cnn, texts, labels):
    ids, y, weights = Tokenizer().fit_transform(texts), np.array(labels), np.full(len(texts), 2.0)
    originals = copy.deepcopy((ids, y, weights))
    scheduler = callbacks.LRScheduler("StepLR", step_size=1, gamma=0.9)
    user_callbacks, state = [scheduler], dict(vars(scheduler))

    refitted = make_cnn(callbacks=user_callbacks).fit(SEVEN, SEVEN_LABELS).fit(ids, y, weights)
    fresh = make_cnn(callbacks=user_callbacks).fit(ids, y, weights)

    assert_array_equal(refitted.predict_proba(ids), fresh.predict_proba(ids))
    assert (user_callbacks, vars(scheduler)) == ([scheduler], state)
    for argument, original in zip((ids, y, weights), originals, strict=True):
        assert_array_equal(argument, original)


@pytest.mark.parametrize("patience", [2, None])
def test_early_stopping_keeps_the_best_weights(make_cnn, texts, labels, patience):
    noisy = np.where(np.arange(320) % 2, labels, np.roll(labels, 7))
    model = make_cnn(max_epochs=15, n_iter_no_change=patience, schedule="constant")
    model.fit(texts[:240], noisy[:240], X_val=texts[240:], y_val=noisy[240:])
    losses = model.history_[:, "valid_loss"]
    assert model.best_epoch_ == np.argmin(losses) + 1 < model.n_iter_
    assert model.n_iter_ == (model.best_epoch_ + patience if patience else 15)
    assert_allclose(log_loss(noisy[240:], model.predict_proba(texts[240:])), min(losses), 1e-5)


def test_early_stopping_monitors_accuracy(make_cnn, texts, labels):
    model = make_cnn(monitor="accuracy", max_epochs=12)
    model.fit(texts[:240], labels[:240], X_val=texts[240:], y_val=labels[240:])
    assert model.score(texts[240:], labels[240:]) == max(model.history_[:, "valid_acc"])


def test_validation_fraction_is_held_out_only_for_early_stopping(make_cnn, texts, labels):
    model = make_cnn(callbacks=[CountSamples()], validation_fraction=0.25)
    assert model.fit(texts, labels).history_[-1, "n_samples"] == 320
    assert model.set_params(early_stopping=True).fit(texts, labels).history_[0, "n_samples"] == 240


def test_a_validation_set_may_be_raw_texts_in_a_pipeline(make_cnn, texts, labels):
    pipe = make_pipeline(Tokenizer(), make_cnn(early_stopping=False))
    texts = list(texts)  # A Pipeline takes a tuple for several validation sets.
    validation = {"textcnnclassifier__X_val": texts[240:], "textcnnclassifier__y_val": labels[240:]}
    pipe.fit(texts[:240], labels[:240], **validation)
    assert pipe[-1].best_epoch_ is None
    assert pipe.score(texts[240:], labels[240:]) == pipe[-1].history_[-1, "valid_acc"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_val": SEVEN}, "given together"),
        ({"X_val": SEVEN, "y_val": [0, 1]}, "inconsistent numbers"),
        ({"X_val": ["a"], "y_val": [2]}, r"not in classes_: \[2\]"),
        ({"sample_weight": [1, 2]}, "sample_weight.shape"),
        ({"sample_weight": [-1] * 7}, "must not be negative"),
        ({"sample_weight": [0] * 7}, "weight of zero"),
        ({"sample_weight": [np.nan] * 7}, "NaN"),
    ],
)
def test_invalid_fit_arguments(make_cnn, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_cnn().fit(SEVEN, SEVEN_LABELS, **arguments)


def test_samples_of_zero_weight_are_ignored(make_cnn, fitted, texts, labels):
    junk = ["junk soup goal"] * 50
    model = make_cnn().fit([*junk, *texts], ["travel"] * 50 + list(labels), [0] * 50 + [1] * 320)
    assert_array_equal(model.predict_proba(texts), fitted.predict_proba(texts))


@pytest.mark.parametrize(
    ("class_weight", "expected"), [(None, 0.25), ("balanced", 0.5), ({"2": 9}, 0.75)]
)
def test_class_weight_applies_in_batches_of_one_class(make_cnn, class_weight, expected):
    model = make_cnn(class_weight=class_weight, batch_size=1, max_epochs=20, learning_rate=0.005)
    model.set_params(label_smoothing=0, dropout=0, calibrate=False, embedding_dropout=0)
    model.fit(["same"] * 12 + ["same same"] * 8, ["1", "1", "1", "2"] * 5)
    assert model.predict_proba(["same"])[0, 1] == pytest.approx(expected, abs=0.06)


class RaiseInterrupt(callbacks.Callback):
    def on_batch_end(self, net, **kwargs):
        raise KeyboardInterrupt


def test_keyboard_interrupt_propagates_and_keeps_the_previous_model(make_cnn, texts, labels):
    model = make_cnn(early_stopping=True).fit(SEVEN, SEVEN_LABELS)
    expected = model.predict_proba(SEVEN)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=[RaiseInterrupt()]).fit(texts, labels)
    assert_array_equal(model.predict_proba(SEVEN), expected)


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_divergence_names_the_learning_rate(make_cnn, texts, labels, engine):
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        make_cnn(learning_rate=1e30, engine=engine).fit(texts, labels)


@pytest.mark.parametrize("name", CONSTRAINTS)
@pytest.mark.parametrize("value", ["nonsense", -0.5, (0,)])
def test_fit_error_names_the_invalid_parameter(name, value):
    model = TextCNNClassifier(**{name: value})
    with pytest.raises(ValueError, match=f"^{name} must be .+; got ") as error:
        model.fit(SEVEN, SEVEN_LABELS)
    assert repr(value) in str(error.value)


def test_every_parameter_has_a_constraint():
    assert set(CONSTRAINTS) == set(TextCNNClassifier().get_params())


@pytest.mark.parametrize("use_caching", [True, False])
def test_skorch_scoring_and_early_stopping(make_cnn, texts, labels, use_caching):
    scoring = callbacks.EpochScoring("accuracy", name="scored", use_caching=use_caching)
    stopping = callbacks.EarlyStopping(patience=2, threshold=0.99)
    model = make_cnn(callbacks=[scoring, ("stop", stopping)], early_stopping=False)
    model.fit(texts[:240], labels[:240], X_val=texts[240:], y_val=labels[240:])
    assert model.n_iter_ == 3
    assert model.history_[:, "scored"] == pytest.approx(model.history_[:, "valid_acc"])


class RecordNorm(callbacks.Callback):
    def on_grad_computed(self, net, **kwargs):
        gradients = [p.grad.to_dense().flatten() for p in net.module_.parameters()]
        net.history.record("norm", torch.cat(gradients).norm().item())


def test_skorch_clips_the_whole_gradient(make_cnn, texts, labels):
    model = make_cnn(callbacks=[callbacks.GradientNormClipping(0.01), RecordNorm()]).fit(
        texts, labels
    )
    assert model.history_[:, "norm"] == pytest.approx([0.01] * 6, rel=1e-3)


def test_skorch_schedules_freezes_and_checkpoints(make_cnn, texts, labels, tmp_path):
    user_callbacks = [
        callbacks.LRScheduler("StepLR", step_size=1, gamma=0.5),
        callbacks.Freezer("filters"),
        callbacks.Checkpoint(monitor=None, dirname=tmp_path, f_pickle="net.pkl"),
    ]
    saved = []
    for max_epochs in (1, 3):
        model = make_cnn(callbacks=user_callbacks, max_epochs=max_epochs, verbose=1).fit(
            texts, labels
        )
        saved.append(torch.load(tmp_path / "params.pt"))
    assert model.history_[:, "event_lr"] == [0.02, 0.01, 0.005]
    assert torch.equal(saved[0]["filters"], saved[1]["filters"])
    assert not torch.equal(saved[0]["table"], saved[1]["table"])


def test_a_progress_bar_appears_only_when_verbose(make_cnn, capfd):
    make_cnn().fit(SEVEN, SEVEN_LABELS)
    assert capfd.readouterr() == ("", "")
    make_cnn(verbose=1).fit(SEVEN, SEVEN_LABELS)
    out, err = capfd.readouterr()
    assert (out, "6/6" in err, "train_loss" in err) == ("", True, True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fit_works_with_gradients_disabled(make_cnn, fitted, texts, labels, mode):
    with mode():
        model = make_cnn().fit(texts, labels)
    assert_array_equal(model.predict_proba(texts), fitted.predict_proba(texts))


def test_no_op_callback_changes_neither_model_nor_history(make_cnn, texts, labels):
    params = {"early_stopping": True, "max_norm": 0.2, "class_weight": {"food": 3}}
    without_callback = make_cnn(**params).fit(texts, labels)
    with_callback = make_cnn(callbacks=[callbacks.Callback()], **params).fit(texts, labels)
    assert_array_equal(without_callback.predict_proba(texts), with_callback.predict_proba(texts))
    assert without_callback.history_[-1].keys() == with_callback.history_[-1].keys()
    for name in ("train_loss", "valid_loss", "train_batch_count"):
        assert_allclose(without_callback.history_[:, name], with_callback.history_[:, name])


def test_training_resumes_from_a_checkpoint(make_cnn, texts, labels, tmp_path):
    checkpoint = callbacks.Checkpoint(monitor=None, dirname=str(tmp_path))
    model = make_cnn(callbacks=[checkpoint, callbacks.LoadInitState(checkpoint)])
    first, second = (model.fit(texts, labels).history_[-1, "train_loss"] for _ in range(2))
    assert second < first


def test_checkpoint_of_another_optimizer_keeps_the_learning_rate(make_cnn, texts, labels, tmp_path):
    checkpoint = callbacks.Checkpoint(monitor=None, f_params=None, dirname=str(tmp_path))
    make_cnn(callbacks=[checkpoint], optimizer="adadelta", learning_rate=1.0).fit(texts, labels)
    resumed = make_cnn(callbacks=[callbacks.LoadInitState(checkpoint)]).fit(texts, labels)
    fresh = make_cnn().fit(texts, labels)
    assert_array_equal(resumed.predict_proba(texts), fresh.predict_proba(texts))


def test_checkpoint_with_a_smaller_vocabulary_loads(make_id_cnn, tmp_path):
    checkpoint = callbacks.Checkpoint(monitor=None, f_params=None, dirname=str(tmp_path))
    model = make_id_cnn(callbacks=[checkpoint, callbacks.LoadInitState(checkpoint)])
    for n_words in (1000, 2000):
        X, y = np.arange(1, n_words + 1).reshape(20, -1), [0, 1] * 10
        assert model.fit(X, y).score(X, y) == 1


def test_clipping_accepts_a_batch_with_no_words(make_cnn):
    clipping = callbacks.GradientNormClipping(1, float("inf"))
    model = make_cnn(callbacks=[clipping], batch_size=1).fit(["", "good", "bad"], [0, 1, 0])
    assert model.predict(["good", "bad"]).tolist() == [1, 0]


def test_unknown_class_weight_key_is_rejected(make_cnn):
    with pytest.raises(ValueError, match=r"names {'1'}, but the classes are \[0, 1\]"):
        make_cnn(class_weight={"1": 5}).fit(SEVEN, SEVEN_LABELS)


def test_callback_that_monitors_validation_gets_a_validation_set(make_cnn, texts, labels):
    model = make_cnn(callbacks=[callbacks.EarlyStopping(patience=4, threshold=0.99)])
    assert len(model.fit(texts, labels).history_[:, "valid_loss"]) == 5


@pytest.mark.parametrize(
    ("params", "samples_by_epoch"),
    [
        ({}, [3500] * 4 + [4000] * 2),
        ({"early_stopping": True, "n_iter_no_change": None}, [3600] * 6),
        ({"stop": [callbacks.EarlyStopping("train_loss", 1, threshold=0.9)]}, [3500, 3500, 4000]),
    ],
)
def test_calibration_recovers_the_true_probability(make_id_cnn, params, samples_by_epoch):
    y = np.arange(4000) % 2
    ids = np.where(np.random.default_rng(0).random(4000) < 0.9, y, 1 - y)[:, None] + 2
    ids = np.c_[ids, np.random.default_rng(1).integers(4, 14, (4000, 8))]  # So that texts differ.
    params = dict(params)
    user_callbacks = [CountSamples(), *params.pop("stop", [])]
    model = make_id_cnn(
        label_smoothing=0.5, batch_size=100, callbacks=user_callbacks, **params
    ).fit(ids, y)
    assert model.history_[:, "n_samples"] == samples_by_epoch
    assert model.predict_proba(ids).max(axis=1).mean() == pytest.approx(0.9, abs=0.04)
    model.set_params(calibrate=False).fit(ids, y)
    assert model.predict_proba(ids).max(axis=1).mean() < 0.85


def test_embedding_matrix_can_be_frozen_after_the_first_epoch(make_cnn, texts, labels, tmp_path):
    user_callbacks = [
        callbacks.Freezer("table", at=2),
        callbacks.Checkpoint(None, dirname=tmp_path),
    ]
    tables = []
    for max_epochs in (1, 3):
        make_cnn(
            callbacks=user_callbacks, max_epochs=max_epochs, schedule="constant", calibrate=False
        ).fit(texts, labels)
        tables.append(torch.load(tmp_path / "params.pt")["table"])
    assert torch.equal(*tables)


def test_members_of_a_string_enum_are_predicted_as_their_values(make_cnn):
    Mood = enum.Enum("Mood", {"GOOD": "pos", "BAD": "neg"}, type=str)
    model = make_cnn(max_epochs=30).fit(["a", "b"], [Mood.GOOD, Mood.BAD])
    assert model.predict(["a", "b"]).tolist() == [Mood.GOOD, Mood.BAD]
