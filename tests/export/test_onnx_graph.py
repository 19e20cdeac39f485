import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from sklearn.pipeline import make_pipeline

from sk_textcnn import Tokenizer, export_onnx
from sk_textcnn.export import files, onnx_graph
from sk_textcnn.inference.naive_bayes import Calibration
from sk_textcnn.kernels.naive_bayes import MAX_DENSE_CLASSES

try:
    from onnxruntime import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
except ModuleNotFoundError:  # ONNX Runtime has no wheels for Python 3.15.
    InferenceSession, InvalidArgument = ReferenceEvaluator, IndexError


@pytest.fixture
def load_graph(tmp_path, capfd):
    def load_graph(model):
        export_onnx(model, path := tmp_path / "model.onnx")
        assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [path])
        assert b"site-packages" not in path.read_bytes()
        session = InferenceSession(str(path))
        metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}

        def run_graph(ids):
            return session.run(["probabilities"], {"ids": np.asarray(ids).astype(np.int64)})[0]

        return run_graph, metadata

    return load_graph


@pytest.mark.parametrize(
    ("variant", "params", "multilabel"),
    [
        ("rand", {"filter_sizes": (2, 5, 5)}, False),
        ("static", {"pooling": "average", "activation": "softplus"}, False),
        ("non-static", {"pooling": "local-max", "activation": "cube"}, False),
        ("multichannel", {"pooling": "k-max", "filter_sizes": (2,)}, False),
        ("non-static", {"activation": "tanh", "filter_sizes": (1,)}, True),
        ("rand", {"activation": "sigmoid", "naive_bayes": False}, False),
        ("rand", {"activation": "identity", "subwords": False}, False),
    ],
)
def test_onnx_matches_predict_proba(
    make_cnn, texts, labels, vectors, load_graph, variant, params, multilabel
):
    y = np.array(labels)[:, None] == ["food", "sport"] if multilabel else labels
    tokenizer = Tokenizer(vectors=vectors, max_vectors=300, user_words=["很好吃"])
    pipe = make_pipeline(tokenizer, make_cnn(variant=variant, **params)).fit(texts[:150], y[:150])
    run_graph, metadata = load_graph(pipe)
    assert (metadata["classes"], metadata["multilabel"]) == (pipe.classes_.tolist(), multilabel)

    restored = Tokenizer.from_vocabulary(metadata["vocabulary"], **metadata["tokenizer"])
    for batch in (["", *texts, "很好吃"], [""], ["soup"], [" ".join(texts)]):
        assert_array_equal(restored.transform(batch), tokenizer.transform(batch))
        assert_allclose(run_graph(restored.transform(batch)), pipe.predict_proba(batch), atol=1e-5)
    assert_allclose(run_graph(np.zeros((1, 0))), pipe.predict_proba([""]), atol=1e-5)


@pytest.mark.parametrize("multilabel", [False, True])
def test_sparse_scores_of_many_classes_match(make_cnn, texts, load_graph, multilabel):
    y = np.arange(len(texts)) % (MAX_DENSE_CLASSES + 4)
    y = [{label, label // 2} for label in y.tolist()] if multilabel else y
    model = make_cnn().fit(texts[:150], y[:150])
    result, calibration = model._result, Calibration(words=0.3, ngrams=0.1, ridge=2)
    assert result.model.naive_bayes.coefficients.any()
    model._result = replace(result, model=replace(result.model, calibration=calibration))
    run_graph, _ = load_graph(model)
    for batch in (["", *texts[100:200], " ".join(texts[:90])], [""], ["zqx"]):
        assert_allclose(
            run_graph(model.tokenizer_.transform(batch)), model.predict_proba(batch), atol=1e-5
        )


@pytest.mark.parametrize("chunk_size", [1, 50])
def test_chunks_keep_the_order_of_the_texts(fitted, texts, load_graph, monkeypatch, chunk_size):
    monkeypatch.setattr(onnx_graph, "CHUNK_SIZE", chunk_size)
    run_graph, _ = load_graph(fitted)
    assert_allclose(
        run_graph(fitted.tokenizer_.transform(texts[:40])),
        fitted.predict_proba(texts[:40]),
        atol=1e-5,
    )


@pytest.mark.skipif(InferenceSession is ReferenceEvaluator, reason="its TopK rejects k=0")
def test_empty_batch_gives_no_rows(fitted, load_graph):
    run_graph, _ = load_graph(fitted)
    assert run_graph(np.zeros((0, 3))).shape == (0, len(fitted.classes_))


def test_oov_anagrams_count_as_different_words(fitted, load_graph):
    texts = ["shes sehs", "tart trat tart"]
    run_graph, _ = load_graph(fitted)
    assert_allclose(
        run_graph(fitted.tokenizer_.transform(texts)), fitted.predict_proba(texts), atol=1e-5
    )


def test_leading_bytes_do_not_affect_other_rows(fitted, load_graph):
    ids = fitted.tokenizer_.transform(["soupy soup", "footbal", "hotell hotel"])
    ids[:, 0] = 0  # As if the rows were truncated from the left, inside an OOV word.
    run_graph, _ = load_graph(fitted)
    assert_allclose(run_graph(ids), fitted.predict_proba(ids), atol=1e-5)


def test_plain_ids_may_be_unseen_or_padded_anywhere(make_id_cnn, load_graph):
    model = make_id_cnn().fit([[1, 2, 3], [5, 4, 0]], [7, 9])
    run_graph, metadata = load_graph(model)
    ids = [[0, 0, 1, 2], [5, 0, 4, 0], [1, 99, 2, 3]]
    assert_allclose(run_graph(ids), model.predict_proba(ids), atol=1e-5)
    assert metadata == {"classes": [7, 9], "multilabel": False, "decision_threshold": 0.5}
    with pytest.raises(InvalidArgument, match=r"out of (data )?bounds"):
        run_graph([[1, -2]])


def test_model_over_the_size_limit_is_rejected(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="max_vectors"):
        export_onnx(fitted, tmp_path / "model.onnx")


def test_missing_extra_error_has_the_install_command(fitted, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        export_onnx(fitted, tmp_path / "model.onnx")


def test_vocabulary_must_begin_with_the_special_tokens():
    with pytest.raises(ValueError, match="must begin with"):
        Tokenizer.from_vocabulary(["good", "bad"])
