import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from sk_textcnn import TextCNNClassifier


def test_engines_agree_on_trained_model(texts, labels):
    model = TextCNNClassifier(max_epochs=10, random_state=0).fit(texts[:200], labels[:200])
    actual = model.predict_proba(texts)
    assert_allclose(model.set_params(engine="torch").predict_proba(texts), actual, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "adadelta"])
def test_engines_train_same_model(make_cnn, texts, labels, optimizer):
    params = {"optimizer": optimizer, "learning_rate": "auto", "max_epochs": 2}
    actual, reference = (make_cnn(engine=e, **params).fit(texts, labels) for e in ("auto", "torch"))
    assert_allclose(actual.predict_proba(texts), reference.predict_proba(texts), atol=1e-5)


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize("n_cached", [5, 60, 10_000])
def test_small_buffers_and_threads_match_serial_result(
    fitted, texts, monkeypatch, n_cached, engine
):
    texts = ["", *texts, "", ""]
    expected = fitted.predict_proba(texts)
    for name, value in {
        "inference.backend.MAX_CACHE_BYTES": n_cached * 4 * 8 * sum(fitted.filter_sizes),
        "inference.backend.CACHE_BLOCK_SIZE": 9,
        "inference.model.SLICE_TOKENS": 100,
        "inference.torch_backend.CPU_BATCH_SIZE": 7,
        "inference.torch_backend.MAX_PADDED_POSITIONS": 50,
    }.items():
        monkeypatch.setattr(f"sk_textcnn.{name}", value)
    model = copy.deepcopy(fitted).set_params(engine=engine, n_jobs=3)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda start: model.predict_proba(texts[start:]), range(0, 320, 40))
    for start, result in zip(range(0, 320, 40), results, strict=True):
        assert_allclose(result, expected[start:], atol=1e-5)


def test_scores_do_not_depend_on_batch(fitted, texts):
    individual = [copy.deepcopy(fitted).decision_function([text])[0] for text in texts[:20]]
    assert_array_equal(individual, fitted.decision_function(texts)[:20])


def test_scores_and_probabilities_are_consistent(make_cnn, fitted, texts, labels):
    probabilities = fitted.predict_proba(texts)
    assert_allclose(softmax(fitted.decision_function(texts), axis=1), probabilities)
    assert_allclose(fitted.predict_log_proba(texts), np.log(probabilities))
    binary = make_cnn().fit(texts, np.array(labels) == "food")
    assert_allclose(expit(binary.decision_function(texts)), binary.predict_proba(texts)[:, 1])


def test_scores_are_linear_in_embed_features(make_cnn, texts, labels):
    fitted = make_cnn(naive_bayes=False).fit(texts, labels)
    features = fitted.embed(texts)
    assert features.shape == (320, 8 * len(fitted.filter_sizes))
    with_bias, scores = np.c_[features, np.ones(320)], fitted.decision_function(texts)
    assert_allclose(with_bias @ np.linalg.lstsq(with_bias, scores)[0], scores, atol=1e-4)


def test_summary_counts_parameters_per_layer(make_cnn):
    model = make_cnn(filter_sizes=(2, 3), subwords=False).fit(["a b", "c"], [0, 1])
    summary = model.summary()
    assert summary.weight_shape.tolist() == [(4, 16), (8, 3, 16), (8, 2, 16), (), (2, 16), (3, 2)]
    assert summary.parameters.tolist() == [64, 392, 264, 0, 34, 3]
    assert "naive Bayes" in summary.index[-1]


def test_missing_device_fails_fit_but_not_predict(fitted, texts, labels):
    model = copy.deepcopy(fitted).set_params(device="cuda:99")
    assert_array_equal(model.predict(texts), fitted.predict(texts))
    with pytest.raises(ValueError, match="device must be"):
        model.fit(texts, labels)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function", "embed"])
def test_blockwise_input_gives_same_result(fitted, texts, monkeypatch, method):
    predict = getattr(fitted, method)
    expected = predict(texts)
    monkeypatch.setattr("sk_textcnn.text.inputs.BLOCK_TEXTS", 70)
    monkeypatch.setattr("sk_textcnn.inference.model.SLICE_TOKENS", 100)
    series = pd.Series(texts, index=np.arange(320.0)[::-1])
    for X in (iter(texts), series, series.to_frame(), fitted.tokenizer_.transform(texts)):
        assert predict(X) == pytest.approx(expected, abs=1e-5)
