"""The state that ``partial_fit`` and ``warm_start`` carry between calls."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from skorch.callbacks import EarlyStopping

from sk_textcnn import Tokenizer

CONSTANT_SCHEDULE = {"schedule": "constant", "calibrate": False}


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize("optimizer", ["adam", "adadelta"])
def test_incremental_calls_equal_one_fit(make_cnn, texts, labels, optimizer, engine):
    params = CONSTANT_SCHEDULE | {"optimizer": optimizer, "learning_rate": "auto", "engine": engine}
    reference = make_cnn(max_epochs=4, **params).fit(texts, labels)
    warm = make_cnn(max_epochs=2, warm_start=True, **params).fit(texts, labels).fit(texts, labels)
    incremental_model = make_cnn(**params)
    for _ in range(4):
        incremental_model = pickle.loads(
            pickle.dumps(incremental_model.partial_fit(texts, labels, set(labels)))
        )
    for model in (warm, incremental_model):
        assert_allclose(model.predict_proba(texts), reference.predict_proba(texts), atol=1e-6)
        assert (model.n_iter_, model.history_[:, "epoch"]) == (4, [1, 2, 3, 4])


def test_fit_reinitializes_and_keeps_no_optimizer_state(make_cnn, fitted, texts, labels):
    model = make_cnn().partial_fit(texts, labels, np.unique(labels))
    size_with_state = len(pickle.dumps(model))
    assert_array_equal(model.fit(texts, labels).predict_proba(texts), fitted.predict_proba(texts))
    assert len(pickle.dumps(model)) < 0.6 * size_with_state


def test_fitted_tokenizer_provides_ids_for_later_batches(make_cnn):
    batches = [(["a", "b"], [0, 1]), (["c", "d"], [0, 1])]
    tokenizer = Tokenizer().fit(text for texts, _ in batches for text in texts)
    full_vocabulary, first_vocabulary = make_cnn(tokenizer=tokenizer), make_cnn()
    for texts, y in batches * 50:
        full_vocabulary.partial_fit(texts, y, classes=[0, 1])
        first_vocabulary.partial_fit(texts, y, classes=[0, 1])
    assert full_vocabulary.predict(list("abcd")).tolist() == [0, 1, 0, 1]
    assert_array_equal(first_vocabulary.predict_proba(["c"]), first_vocabulary.predict_proba(["d"]))


@pytest.mark.parametrize("variant", ["non-static", "multichannel", "static"])
def test_pretrained_words_in_a_later_call_are_fine_tuned(make_cnn, variant):
    embeddings = {"a": np.ones(16), "b": -np.ones(16), "c": np.eye(16)[0], "d": np.eye(16)[0]}
    model = make_cnn(variant=variant, tokenizer=Tokenizer(vectors=embeddings), warm_start=True)
    model.set_params(max_epochs=60, naive_bayes=False).fit(["a", "b"], [0, 1]).fit(
        ["c", "d"], [0, 1]
    )
    assert (model.predict(["c", "d"]).tolist() == [0, 1]) == (variant != "static")


def test_external_ids_in_a_later_call_are_learned(make_id_cnn):
    model = make_id_cnn(warm_start=True, max_epochs=40).fit([[1], [3]], [0, 1])
    model.fit([[1], [3], [2], [8], [9]], [0, 1, 1, 0, 1]).partial_fit([[1]], [0])
    assert model.predict([[1], [3], [2], [8], [9]]).tolist() == [0, 1, 1, 0, 1]


def test_batches_may_lack_classes_or_be_multilabel(make_cnn):
    model = make_cnn().partial_fit(["a"], ["x"], classes=["z", "y", "x"]).partial_fit(["a"], ["z"])
    assert model.classes_.tolist() == ["x", "y", "z"]
    assert make_cnn().partial_fit(["a"], [[0, 1, 1]]).predict_proba(["a"]).shape == (1, 3)


def test_partial_fit_on_new_samples_is_calibrated(make_id_cnn):
    rng, model = np.random.default_rng(0), make_id_cnn(learning_rate=0.003)
    for _ in range(10):
        y = rng.integers(2, size=1000)
        model.partial_fit(np.where(rng.random(1000) < 0.9, y, 1 - y)[:, None] + 2, y, [0, 1])
    assert model.predict_proba([[2], [3]]).diagonal().mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({}, {"y": ["food", "new"]}, r"not in classes_: \['new'\]"),
        ({}, {"classes": ["food", "sport"]}, "not the same as on the first call"),
        ({"n_filters": 9}, {}, "n_filters was 8 in the previous fit"),
        ({"embedding_dim": 9}, {}, "embedding_dim was 16"),
        ({"early_stopping": True}, {}, "early_stopping must be False or .auto. for partial_fit"),
        ({"class_weight": "balanced"}, {}, "class_weight must be a dict or None"),
        ({"callbacks": [EarlyStopping()]}, {}, "samples can be held out"),
        ({"learning_rate": 1e38, "batch_size": 1}, {}, "diverged"),
    ],
)
def test_failed_partial_fit_leaves_the_model_unchanged(
    make_cnn, fitted, texts, labels, params, arguments, message
):
    model = copy.deepcopy(fitted).partial_fit(texts, labels)
    before = model.predict_proba(texts)
    with pytest.raises(ValueError, match=message):
        model.set_params(**params).partial_fit(texts[:2], **{"y": ["food", "sport"]} | arguments)
    assert_array_equal(model.predict_proba(texts), before)
    model.set_params(**make_cnn().get_params()).partial_fit(texts, labels)
    expected = copy.deepcopy(fitted).partial_fit(texts, labels).partial_fit(texts, labels)
    assert_array_equal(model.predict_proba(texts), expected.predict_proba(texts))


def test_first_partial_fit_requires_classes(make_cnn):
    with pytest.raises(ValueError, match="classes must be passed on the first call"):
        make_cnn().partial_fit(["a", "b"], [0, 1])


def test_error_for_a_refitted_tokenizer_names_the_next_step(make_cnn, texts, labels):
    pipeline = (
        make_pipeline(Tokenizer(), make_cnn(warm_start=True)).fit(texts, labels).fit(texts, labels)
    )
    with pytest.raises(ValueError, match=r"raw texts to the classifier itself \(pipe\[-1\]\)"):
        pipeline.fit(texts[:99], labels[:99])
    assert pipeline[-1].fit(texts[:99], labels[:99]).n_iter_ == 18


def test_batch_with_zero_weights_leaves_the_model_unchanged(fitted, texts, labels):
    model = copy.deepcopy(fitted).partial_fit(texts, labels, sample_weight=np.zeros(320))
    assert_array_equal(model.predict_proba(texts), fitted.predict_proba(texts))


def test_warm_start_validates_on_untrained_samples(make_id_cnn):
    ids, random_labels = (
        np.arange(1, 401)[:, None],
        np.random.default_rng(0).integers(2, size=400),
    )
    model = make_id_cnn(
        warm_start=True, early_stopping=True, validation_fraction=0.25, random_state=None
    )
    model.set_params(n_iter_no_change=None, monitor="accuracy").fit(ids, random_labels).fit(
        ids, random_labels
    )
    assert max(model.history_[:, "valid_acc"]) < 0.7
