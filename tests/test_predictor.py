import json
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

from sk_textcnn import Predictor, Tokenizer, explain, load, save

BLOCK_TRAINING_DEPENDENCIES = """
    import sys
    for name in ("torch", "skorch", "sklearn", "scipy", "pandas", "joblib", "gensim"):
        sys.modules[name] = None
    from sk_textcnn import Predictor
"""


@pytest.fixture
def path(tmp_path, fitted):
    save(fitted, tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("pooling", ["max", "average"])
@pytest.mark.parametrize("multilabel", [False, True])
def test_predictor_matches_estimator(make_cnn, texts, labels, vectors, path, pooling, multilabel):
    y = np.array(labels)[:, None] == ["food", "sport"] if multilabel else labels
    pipe = make_pipeline(Tokenizer(vectors=vectors, max_length=9), make_cnn(pooling=pooling))
    save(pipe.fit(texts[:200], y[:200]), path)
    predictor = pickle.loads(pickle.dumps(Predictor.load(path)))
    assert_array_equal(predictor.predict(iter(texts)), pipe.predict(texts), strict=True)
    assert_allclose(predictor.predict_proba(texts), pipe.predict_proba(texts), atol=1e-6)
    assert_array_equal(predictor.classes_, pipe.classes_)


def test_predicts_and_explains_without_training_dependencies(fitted, texts, path, run_python):
    code = f"""
    from sk_textcnn.cli import main
    print(Predictor.load("model").predict_proba({texts[:9]}).tolist())
    open("new.txt", "w").write("soup")
    main("predict model new.txt --explain -o out.csv".split())
    """
    printed = run_python(BLOCK_TRAINING_DEPENDENCIES + code)
    assert_array_equal(json.loads(printed), fitted.predict_proba(texts[:9]))
    assert "soup (+" in path.with_name("out.csv").read_text()
    assert str(explain(Predictor.load(path), texts)) == str(explain(fitted, texts))


def test_other_pooling_reports_missing_torch(make_cnn, path, run_python):
    save(make_cnn(pooling="k-max").fit(["a", "b"], [0, 1]), path)
    code = """
    try:
        Predictor.load("model").predict(["a"])
    except ImportError as error:
        print(error)
    """
    assert "pooling='k-max'" in run_python(BLOCK_TRAINING_DEPENDENCIES + code)


def test_loaded_or_unpickled_estimator_predicts_without_torch(
    make_cnn, texts, labels, path, run_python
):
    streamed = make_cnn().partial_fit(texts, labels, set(labels))
    path.with_name("pickle").write_bytes(pickle.dumps(streamed))
    code = """
        import pathlib, pickle, sys
        from sk_textcnn import explain, load
        for model in load("model"), pickle.loads(pathlib.Path("pickle").read_bytes()):
            model.predict(["soup"]), model.embed(["soup"]), explain(model, ["soup"])
        print("torch" in sys.modules)
    """
    assert run_python(code) == "False\n"


def capture_error(call, *arguments):
    with pytest.raises((ValueError, OSError)) as error:
        call(*arguments)
    return error.type, str(error.value)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-9],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: re.sub(rb'"version":"\d"', b'"version":"9"', content),
        lambda content: pickle.dumps(1),
    ],
)
def test_corrupt_file_raises_same_error_as_load(path, corrupt):
    path.write_bytes(corrupt(path.read_bytes()))
    assert capture_error(Predictor.load, path) == capture_error(load, path)


@pytest.mark.parametrize("X", ["soup", [None], ["a", b"b"], {"a": 1}, None, [["a"], "b"]])
def test_invalid_input_raises_same_error_as_estimator(fitted, path, X):
    assert capture_error(Predictor.load(path).predict, X) == capture_error(fitted.predict, X)


def test_empty_batch_gives_empty_result(path):
    assert Predictor.load(path).predict_proba([]).shape == (0, 4)


def test_model_fitted_on_ids_refers_to_load(make_id_cnn, path):
    save(make_id_cnn().fit([[1], [2]], [0, 1]), path)
    with pytest.raises(ValueError, match=r"bare ids.*sk_textcnn\.load"):
        Predictor.load(path)


def test_predictor_is_thread_safe(fitted, texts, path):
    predictor = Predictor.load(path)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda text: predictor.predict_proba([text])[0], texts))
    assert_array_equal(results, fitted.predict_proba(texts))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_predictor_is_fork_safe(fitted, texts, path, run_python):
    code = f"""
    import multiprocessing
    predictor = Predictor.load("model")
    def predict_copies(n_copies):
        return predictor.predict({texts[:3]} * n_copies)[:3].tolist()
    predict_copies(3000)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(predict_copies, [1, 3000]))
    """
    assert (
        run_python(BLOCK_TRAINING_DEPENDENCIES + code)
        == f"{[fitted.predict(texts[:3]).tolist()] * 2}\n"
    )


def test_load_from_bytes_and_file_object(fitted, path, texts):
    with path.open("rb") as file:
        for loaded in (
            Predictor.load(path.read_bytes()),
            Predictor.load(file),
            load(path.read_bytes()),
        ):
            assert loaded.predict(texts).tolist() == fitted.predict(texts).tolist()
    with pytest.raises(ValueError, match="The given file is truncated"):
        Predictor.load(path.read_bytes()[:-9])
    with path.open(encoding="latin-1") as file, pytest.raises(ValueError, match="mode 'rb'"):
        Predictor.load(file)


def test_label_below_threshold_is_none(fitted, path, texts):
    predictor, confidences = Predictor.load(path), fitted.predict_proba(texts).max(axis=1)
    median, labels = float(np.median(confidences)), fitted.predict(texts).astype(object)
    assert (
        predictor.predict(texts, median).tolist()
        == np.where(confidences >= median, labels, None).tolist()
    )
    without_food = np.where(labels == "food", None, labels).tolist()
    for thresholds in {"food": 1}, [1, 0, 0, 0], pd.Series({"sport": 0, "food": 1}):
        assert predictor.predict(texts, min_probability=thresholds).tolist() == without_food
    assert predictor.predict([""], 0.99).tolist() == [None]


def test_multilabel_threshold_replaces_default(make_cnn, path):
    save(make_cnn(max_epochs=40).fit(["a", "b", "a b"], [["x"], ["y"], ["x", "y"]]), path)
    predict = Predictor.load(path).predict
    assert [predict(["a"], p).tolist() for p in (0, 1, {"y": 0})] == [
        [["x", "y"]],
        [[]],
        [["x", "y"]],
    ]


@pytest.mark.parametrize("invalid", [90, "0.5", [0.5], {"fod": 0.5}, {"food": None}, float("nan")])
def test_invalid_threshold_names_parameter(path, invalid):
    with pytest.raises(ValueError, match="min_probability"):
        Predictor.load(path).predict(["a"], invalid)


def test_new_code_points_need_only_the_fused_kernel(path, run_python):
    code = """
        from sk_textcnn import Predictor
        from sk_textcnn.kernels.prediction import compute_logits
        Predictor.load("model").predict(["The SOUP was good."])
        print(compute_logits.signatures)
    """
    assert run_python(code) == "[]\n"


def test_new_process_uses_kernel_for_uppercase_text(fitted, path, run_python):
    texts = ["The SOUP was good", "这家店，很好吃！"]
    code = f"""
        from sk_textcnn import Predictor
        from sk_textcnn.text.pre_tokenization import PreTokenizer
        predictor = Predictor.load("model")
        PreTokenizer.__call__ = None  # The reference implementation.
        print(predictor.predict_proba({texts!a}).tolist())
    """
    assert_allclose(json.loads(run_python(code)), fitted.predict_proba(texts), atol=1e-6)
