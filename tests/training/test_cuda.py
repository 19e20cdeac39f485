"""These run only where there is a CUDA device."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from skorch.callbacks import GradientNormClipping

from sk_textcnn import Tokenizer, explain, save
from sk_textcnn.inference.network import VARIANTS
from sk_textcnn.inference.torch_backend import POOLINGS
from sk_textcnn.training import cuda_graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

NO_DROPOUT = {"dropout": 0, "embedding_dropout": 0, "max_epochs": 2, "learning_rate": "auto"}


def assert_cpu_matches_gpu(make, X, y):
    """Each draws its shuffling from the same generator, so without dropout they agree."""
    cpu, gpu = (make(device=device).fit(X, y) for device in ("cpu", "cuda"))
    assert_allclose(gpu.predict_proba(X), cpu.predict_proba(X), atol=1e-4)
    assert_allclose(gpu.history_[:, "train_loss"], cpu.history_[:, "train_loss"], rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["adam", "adadelta"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_graphs_train_the_same_model(make_cnn, texts, labels, vectors, variant, optimizer):
    tokenizer = Tokenizer(vectors=dict(list(vectors.items())[:800]))
    params = NO_DROPOUT | {"variant": variant, "optimizer": optimizer, "tokenizer": tokenizer}
    params |= {"class_weight": {"food": 3}, "batch_size": 30, "max_norm": 0.2}
    assert_cpu_matches_gpu(lambda device: make_cnn(device=device, **params), texts, labels)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_graphs_support_any_pooling_and_many_labels(make_cnn, texts, labels, pooling):
    y, params = np.array(labels)[:, None] == ["food", "sport"], NO_DROPOUT | {"pooling": pooling}
    assert_cpu_matches_gpu(lambda device: make_cnn(device=device, **params), texts, y)


def test_graphs_of_several_sizes_mix_with_batches_too_long_for_one(
    make_cnn, texts, labels, monkeypatch
):
    monkeypatch.setattr(cuda_graph, "MAX_PADDED_POSITIONS", 32 * 128)
    texts = ["", " ".join(texts[:4]), " ".join(texts[:9]), " ".join(texts[:40]), *texts[4:]]
    params = NO_DROPOUT | {"max_epochs": 3, "early_stopping": True}
    assert_cpu_matches_gpu(lambda device: make_cnn(device=device, **params), texts, labels)


@pytest.mark.parametrize("params", [{"engine": "torch"}, {"callbacks": [GradientNormClipping(1)]}])
def test_dropout_matches_the_cpu_without_graphs(make_cnn, texts, labels, params):
    params = params | {"max_epochs": 2, "learning_rate": "auto", "embedding_dropout": 0.2}
    assert_cpu_matches_gpu(lambda device: make_cnn(device=device, **params), texts, labels)


def test_dropout_on_the_gpu_is_seeded_privately(make_cnn, texts, labels):
    before = torch.cuda.get_rng_state()
    first, second = (make_cnn(device="cuda", dropout=0.5).fit(texts, labels) for _ in range(2))
    assert_allclose(first.predict_proba(texts), second.predict_proba(texts), atol=1e-3)
    assert first.score(texts, labels) > 0.9
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_partial_fit_continues_across_devices(make_cnn, texts, labels):
    params = NO_DROPOUT | {"schedule": "constant", "calibrate": False, "max_epochs": 3}
    model = make_cnn(**params)
    for device in ("cuda", "cpu", "cuda"):
        model.set_params(device=device).partial_fit(texts, labels, set(labels))
    expected = make_cnn(**params).fit(texts, labels).predict_proba(texts)
    assert_allclose(model.predict_proba(texts), expected, atol=1e-4)


def test_gpu_model_predicts_the_same_on_a_cpu(make_cnn, texts, labels, tmp_path, run_python):
    model = make_cnn(device="cuda", embedding_dim=300, n_filters=100).fit(texts, labels)
    np.save(tmp_path / "expected.npy", model.predict_proba(texts))
    save(model, tmp_path / "model")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    assert explain(model, texts[:1])[0].label == model.predict(texts[:1])[0]
    code = """
        import pathlib, pickle, numpy, torch
        from sk_textcnn import load, load_sample
        assert not torch.cuda.is_available()
        for model in load("model"), pickle.loads(pathlib.Path("pickle").read_bytes()):
            print(abs(model.predict_proba(load_sample()[0]) - numpy.load("expected.npy")).max())
    """
    assert max(map(float, run_python(code, CUDA_VISIBLE_DEVICES="").split())) < 1e-5
