"""Kim's variants and the options that Zhang and Wallace vary."""

import io
import pickle
from functools import partial

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from skorch.callbacks import Callback

from sk_textcnn import TextCNNClassifier, Tokenizer
from sk_textcnn.inference.network import ACTIVATIONS, VARIANTS
from sk_textcnn.inference.torch_backend import POOLINGS
from sk_textcnn.training.initialization import INITIALIZERS


@pytest.fixture(scope="module")
def make_cnn(make_cnn):
    """The network alone, since counts would learn these texts whatever it did."""
    return partial(make_cnn, naive_bayes=False)


class RecordWeights(Callback):
    """Puts the word vectors and the weights, before training and after, into the history."""

    def on_train_begin(self, net, **kwargs):
        self.before_ = self.copy_weights(net.module_)

    def on_train_end(self, net, **kwargs):
        net.history.record("weights", (self.before_, self.copy_weights(net.module_)))

    def copy_weights(self, module):
        ids = np.arange(len(module.embedding.bags))
        weights = {name: value.numpy().copy() for name, value in module.state_dict().items()}
        return weights | {
            "words": module.embedding.compute_vectors(ids, module.embedding.bags, weights["table"])
        }


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize(
    ("variant", "channels"), [("rand", 0), ("static", 1), ("non-static", 1), ("multichannel", 2)]
)
def test_variant_determines_the_trainable_weights(variant, channels, engine):
    rng = np.random.default_rng(0)
    vectors = {word: rng.normal(size=6).astype("f4") for word in ("good", "bad", "unseen")}
    tokenizer = Tokenizer(vectors=vectors)
    model = TextCNNClassifier.kim2014(variant, callbacks=[RecordWeights()], engine=engine)
    model.set_params(standardize_vectors=False)
    model.fit(tokenizer.fit_transform(["good vectorless", "bad"]), [1, 0])
    before, after = model.history_[-1, "weights"]

    words = np.array(list(tokenizer.vocabulary_))
    moved = set(words[(before["words"] != after["words"]).any(axis=1)])
    assert moved == (set() if variant == "static" else {"good", "bad", "vectorless"})
    assert all((before[name] != after[name]).any() for name in ("filters", "output"))
    for word, vector in vectors.items():
        assert_array_equal(tokenizer.vectors_[tokenizer.vocabulary_[word]], vector)
        if channels:  # Channels that share their filters add up.
            assert_allclose(before["words"][tokenizer.vocabulary_[word]], channels * vector)


def test_kim2014_initialization_and_training_match_the_paper(texts, labels):
    model = TextCNNClassifier.kim2014("rand", callbacks=[RecordWeights()], random_state=0)
    model.fit(texts[:100], labels[:100])
    before, _ = model.history_[-1, "weights"]
    assert (before["table"].shape[1], before["filters"].shape) == (300, (1200, 300))
    limits = [abs(before[name]).max() for name in ("table", "filters", "output")]
    assert limits == pytest.approx([0.25, 0.01, 0], rel=1e-3)
    assert model.n_iter_ == 25
    assert model.best_epoch_ == np.argmax(model.history_[:, "valid_acc"]) + 1


def test_max_norm_bounds_each_class_weight_vector(make_cnn, texts, labels):
    model = make_cnn(max_norm=0.3, callbacks=[RecordWeights()]).fit(texts, labels)
    assert_allclose(np.linalg.norm(model.history_[-1, "weights"][1]["output"], axis=1), 0.3, 1e-3)


@pytest.mark.parametrize("variant", ["static", "auto"])
def test_a_word_unseen_in_training_keeps_its_vector(make_cnn, variant):
    good, bad, film = np.random.default_rng(0).normal(size=(3, 16))
    vectors = {"good": good, "bad": bad, "film": film, "great": good, "awful": bad}
    pipe = make_pipeline(Tokenizer(vectors=vectors), make_cnn(variant=variant, max_epochs=40))
    pipe.fit(["good film", "bad film"], ["pos", "neg"])
    assert pipe.predict(["great film", "awful film"]).tolist() == ["pos", "neg"]
    if variant == "static":
        assert_allclose(*pipe.predict_proba(["great film", "good film"]), atol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_pretrained_variants_require_vectors(make_cnn, variant):
    with pytest.raises(ValueError, match=r"Tokenizer\(vectors=\.\.\.\)"):
        make_cnn(variant=variant).fit(["a", "b"], [0, 1])


def test_sizes_must_match_the_vectors(make_cnn, vectors, texts, labels):
    with pytest.raises(ValueError, match="embedding_dim must be None or 16"):
        make_cnn(embedding_dim=8, tokenizer=Tokenizer(vectors=vectors)).fit(texts, labels)
    with pytest.raises(ValueError, match="a row for each of the tokenizer's"):
        make_cnn(embeddings=np.ones((5, 16))).fit(texts, labels)


def test_embeddings_parameter_applies_to_external_ids(make_cnn):
    matrix = np.random.default_rng(0).normal(size=(5, 16))
    matrix[4] = matrix[2]
    model = make_cnn(embeddings=matrix, variant="static").fit([[1, 2], [1, 3]], [0, 1])
    assert_allclose(*model.predict_proba([[1, 2], [1, 4]]), atol=1e-6)
    with pytest.raises(ValueError, match="must be below 5"):
        model.predict([[5]])


@pytest.mark.parametrize("dump", [pickle.dump, joblib.dump])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_pipeline_stores_the_matrix_once(make_cnn, variant, dump, tmp_path):
    rows = np.random.default_rng(0).random((5000, 200), np.float32)
    path = tmp_path / "vectors.bin"
    path.write_bytes(b"5000 200\n" + b"".join(b"%d " % n + r.tobytes() for n, r in enumerate(rows)))
    pipe = make_pipeline(Tokenizer(vectors=path), make_cnn(variant=variant, embedding_dim=None))
    dump(pipe.fit(["1 2", "3"], [0, 1]), file := io.BytesIO())
    assert file.tell() < 1.1 * pipe[0].vectors_.nbytes
    file.seek(0)
    assert_allclose(joblib.load(file).predict_proba(["4 1"]), pipe.predict_proba(["4 1"]))


def test_subwords_generalize_to_related_words(make_cnn):
    tokenizer = Tokenizer().fit(["wonderful wonderfully terrible terribly"])
    ids, related = (
        tokenizer.transform(words)
        for words in (["wonderful", "terrible"], ["wonderfully", "terribly"])
    )
    assert make_cnn(max_epochs=40).fit(ids, [1, 0]).predict(related).tolist() == [1, 0]
    assert (
        np.ptp(make_cnn(max_epochs=40, subwords=False).fit(ids, [1, 0]).decision_function(related))
        < 1
    )


@pytest.mark.parametrize(
    "params",
    [
        *({"activation": name} for name in ACTIVATIONS if name != "relu"),
        *({"pooling": name} for name in POOLINGS if name != "max"),
        *({"init": name} for name in INITIALIZERS if name != "xavier"),
        *({"variant": name, "with_vectors": True} for name in VARIANTS[1:]),
        {"filter_sizes": (2, 2, 2)},
        {"filter_sizes": np.array([1, 9])},
        {"dropout": 0},
        {"embedding_dropout": 0.3},
        {"label_smoothing": 0},
        {"schedule": "constant"},
        {"optimizer": "adadelta", "learning_rate": 10},
    ],
    ids=str,
)
def test_each_option_changes_the_model_and_still_learns(make_cnn, texts, labels, vectors, params):
    params = dict(params)
    tokenizer = Tokenizer(vectors=vectors) if params.pop("with_vectors", False) else None
    # A variant is compared with another that has the same vectors, so that only it differs.
    other_variant = "static" if params.get("variant") == "non-static" else "auto"
    baseline = make_cnn(max_epochs=12, n_filters=24, tokenizer=tokenizer, variant=other_variant)
    baseline.fit(texts, labels)
    model = make_cnn(max_epochs=12, n_filters=24, tokenizer=tokenizer, **params).fit(texts, labels)
    assert model.score(texts, labels) > 0.6
    assert abs(model.predict_proba(texts) - baseline.predict_proba(texts)).max() > 0.01
