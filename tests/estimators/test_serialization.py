import datetime
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from skorch.callbacks import GradientNormClipping

from sk_textcnn import Predictor, Tokenizer, load, save
from sk_textcnn.inference.network import VARIANTS
from sk_textcnn.persistence import container

FIXTURES = Path(__file__).parent / "fixtures"


def test_every_variant_loads_in_new_process_without_vector_file(
    make_cnn, texts, labels, vectors, tmp_path, run_python
):
    source = tmp_path / "vectors.txt"
    source.write_text(
        "".join(f"{w} {' '.join(map(str, v))}\n" for w, v in vectors.items()), "utf-8"
    )
    expected = []
    for variant in VARIANTS:
        pipe = make_pipeline(Tokenizer(vectors=source), make_cnn(variant=variant))
        expected.append(pipe.fit(texts[:200], labels[:200]).predict_proba(texts))
        save(pipe, tmp_path / variant)
    source.unlink()
    output = run_python(f"""
        from sk_textcnn import load, load_sample
        print([load(name).predict_proba(load_sample()[0]).tolist() for name in {VARIANTS}])
    """)
    assert_allclose(json.loads(output), expected, atol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_size_is_close_to_weights_plus_vocabulary(
    make_cnn, texts, labels, vectors, tmp_path, variant
):
    unused = {f"unused{n}": np.ones(16) for n in range(20_000)}
    tokenizer = Tokenizer(vectors=vectors | unused, max_vectors=2000)
    model = make_cnn(variant=variant, tokenizer=tokenizer, naive_bayes=False).fit(texts, labels)
    save(model, tmp_path / "model")
    n_values = model.summary().parameters.sum() + model.tokenizer_.vectors_.size * (
        variant == "rand"
    )
    content = 4 * n_values + len("".join(model.tokenizer_.vocabulary_).encode())
    assert (tmp_path / "model").stat().st_size < 1.2 * content


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("version_*.json")))
def test_each_format_version_predicts_identically(name):
    expected = json.loads((FIXTURES / f"{name}.json").read_text("utf-8"))
    pipe = load(FIXTURES / f"{name}.model")
    for model in pipe, Predictor.load(FIXTURES / f"{name}.model"):
        assert_allclose(
            model.predict_proba(expected["texts"]), expected["probabilities"], atol=1e-5
        )
        most_probable = np.take(expected["classes"], np.argmax(expected["probabilities"], axis=1))
        predictions = expected.get("predictions", most_probable.tolist())
        assert model.predict(expected["texts"]).tolist() == predictions
    assert pipe.classes_.tolist() == expected["classes"]
    assert pipe["tok"].tokenize("The 加热时间") == ["加热时间"]
    assert (pipe["cnn"].filter_sizes, pipe["cnn"].n_iter_) == ((1, 3), 8)


def test_version_1_model_keeps_tokenization_and_supports_warm_start(reload, texts, labels):
    pipe = load(FIXTURES / "version_1.model")
    for model in (pipe, reload(pipe)):
        assert model["tok"].tokenize("10² อร่อย") == ["102", "อร่อย"]
    assert pipe["cnn"].set_params(warm_start=True).fit(texts[:9], labels[:9]).n_iter_ > 8


def test_parameters_and_fitted_attributes_are_restored(make_cnn, texts, labels, reload):
    tokenizer = Tokenizer(
        user_words={"加热时间", "new york", "a\ud800"}, stop_words=("the",), max_length=np.int64(9)
    )
    classifier = make_cnn(
        class_weight={"food": 2.5},
        filter_sizes=[2, 2],
        early_stopping=True,
        dropout=np.float32(0.1),
    )
    pipe = Pipeline([("words", tokenizer), ("net", classifier)]).set_output(transform="pandas")
    loaded = reload(pipe.fit(texts, labels))

    assert list(loaded.named_steps) == ["words", "net"]
    for step, original in zip(loaded, pipe, strict=True):
        assert step.get_params() == original.get_params()
        assert list(map(type, step.get_params().values())) == [
            type(value) for value in original.get_params().values()
        ]
    pd.testing.assert_frame_equal(loaded[0].transform(texts), pipe[0].transform(texts))
    assert loaded[0].tokenize("the New York 加热时间") == ["new york", "加热时间"]
    assert (loaded[1].history_, loaded[1].best_epoch_) == (pipe[1].history_, pipe[1].best_epoch_)
    assert_array_equal(loaded.predict_proba(texts), pipe.predict_proba(texts))
    assert_array_equal(loaded[1].predict(pipe[0].transform(texts)), pipe.predict(texts))


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["007", "NA"]),
        np.array([5, 2**62]),
        np.array([5, 7], np.uint8),
        np.array([False, True]),
        np.array([1.0, 2.0]),
        np.array([b"a", b"\xff"]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]"),
        np.eye(2, dtype=int),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_keep_their_type(make_cnn, reload, classes):
    model = make_cnn(max_epochs=30).fit(["a", "b"], classes)
    assert_array_equal(reload(model).predict(["a", "b"]), classes, strict=True)


@pytest.mark.parametrize("pooling", ["max", "k-max"])
@pytest.mark.parametrize("embeddings", [None, np.arange(96.0).reshape(16, 6).T / 99])
def test_plain_ids_and_transposed_arrays_round_trip(make_cnn, reload, embeddings, pooling):
    ids = [[1, 2, 0], [3, 4, 2]]
    variant = "rand" if embeddings is None else "auto"
    model = make_cnn(variant=variant, embeddings=embeddings, pooling=pooling).fit(ids, [0, 1])
    weights = model._result.model.network.weights
    weights["filters"] = np.asfortranarray(weights["filters"])
    loaded, rows = reload(model), [*ids, [5, 1, 0]]
    expected = model.predict_proba(rows)
    # torch adds in another order for a transposed matrix.
    assert_allclose(loaded.predict_proba(rows), expected, rtol=1e-5)
    assert_allclose(clone(loaded).fit(ids, [0, 1]).predict_proba(rows), expected, rtol=1e-5)


def test_loaded_model_refits_with_stored_vectors(make_cnn, texts, labels, vectors, reload):
    model = make_cnn(tokenizer=Tokenizer(vectors=vectors), device=torch.device("cpu"))
    refitted = clone(reload(model.fit(texts, labels))).fit(texts, labels)
    assert_array_equal(refitted.predict_proba(texts), model.predict_proba(texts))


def test_loaded_model_supports_partial_fit(fitted, texts, labels, reload):
    loaded = reload(fitted).partial_fit(texts, labels)
    assert loaded.n_iter_ == fitted.n_iter_ + 1
    assert loaded.score(texts, labels) > 0.9


@pytest.mark.parametrize(
    ("params", "y", "name"),
    [
        ({"tokenizer": Tokenizer(analyzer=str.split)}, [0, 1], "analyzer"),
        ({"callbacks": [GradientNormClipping(1)]}, [0, 1], "callbacks"),
        ({}, [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)], "classes_"),
    ],
)
def test_unserializable_value_error_suggests_joblib(make_cnn, tmp_path, params, y, name):
    model = make_cnn(**params).fit(["a", "b"], y)
    with pytest.raises(ValueError, match=f"{name} holds .* joblib.dump"):
        save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())
    joblib.dump(model, tmp_path / "model")
    assert_array_equal(joblib.load(tmp_path / "model").predict(["a"]), model.predict(["a"]))


def split_with_jieba(text):
    return import_jieba().lcut(text)


def import_jieba():
    """jieba's import emits warnings on current Python versions, which pytest turns into errors."""
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module("jieba")


def test_both_steps_in_the_error_for_jieba_lcut_work(make_cnn, texts, labels, reload, tmp_path):
    def fit_model(**parameters):
        return make_cnn(tokenizer=Tokenizer(**parameters)).fit(texts[:60], labels[:60])

    model = fit_model(analyzer=import_jieba().lcut)
    with pytest.raises(ValueError, match=r"segmenter='jieba'.*joblib\.dump.*module-level wrapper"):
        save(model, tmp_path / "model")

    loaded = reload(fit_model(segmenter="jieba"))
    assert loaded.tokenizer_.tokenize("这家餐厅很好吃") == model.tokenizer_.tokenize(
        "这家餐厅很好吃"
    )

    joblib.dump(fit_model(analyzer=split_with_jieba), tmp_path / "model")
    loaded = joblib.load(tmp_path / "model")
    assert_array_equal(loaded.predict_proba(texts), model.predict_proba(texts))


def test_version_is_available_without_further_imports(run_python):
    output = run_python("""
        import sys, sk_textcnn
        print(sk_textcnn.__version__, "importlib.metadata" in sys.modules, "numpy" in sys.modules)
    """)
    assert re.fullmatch(r"\d+\.\d+\.\d+\S* False False\n", output)


def test_save_requires_fitted_and_matching_steps(make_cnn, texts, labels, tmp_path):
    with pytest.raises(NotFittedError):
        save(make_cnn(), tmp_path / "model")
    with pytest.raises(TypeError, match="best_estimator_"):
        save(GridSearchCV(make_cnn(), {}), tmp_path / "model")
    pipe = make_pipeline(Tokenizer(), make_cnn()).fit(texts, labels)
    with pytest.raises(FileNotFoundError, match="missing"):
        save(pipe, tmp_path / "missing" / "model")
    pipe[0].fit(["other words"])
    with pytest.raises(ValueError, match="different tokenizer"):
        save(pipe, tmp_path / "model")


def test_full_disk_preserves_previous_file(fitted, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "model").write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save(fitted, path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"previous")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_write_preserves_previous_file(tmp_path):
    (path := tmp_path / "model").write_bytes(b"previous")
    code = f"""if True:
        import os, signal
        from sk_textcnn.utils.files import atomic_write
        with atomic_write({str(path)!r}) as file:
            file.write(bytes(10**6))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"previous"


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes and links")
def test_overwrite_preserves_symlink_and_permissions(fitted, tmp_path):
    (target := tmp_path / "private").touch(mode=0o600)
    (link := tmp_path / "latest").symlink_to(target)
    save(fitted, link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    assert load(target).n_iter_ == fitted.n_iter_


@pytest.mark.parametrize("variant", ["rand", "non-static"])
def test_quantized_file_is_smaller_and_predicts_similarly(
    make_cnn, texts, labels, tmp_path, variant
):
    vectors = {f"w{n}": row for n, row in enumerate(np.random.default_rng(0).random((3000, 64)))}
    tokenizer = Tokenizer(
        vectors=vectors | dict.fromkeys(Tokenizer().fit(texts).vocabulary_, np.ones(64))
    )
    model = make_cnn(variant=variant, tokenizer=tokenizer, embedding_dim=64).fit(
        texts[:200], labels[:200]
    )
    save(model, uncompressed := tmp_path / "float32")
    save(model, compact := tmp_path / "compact", compact=True)
    assert compact.stat().st_size < 0.35 * uncompressed.stat().st_size
    for loaded in load(compact), Predictor.load(compact):
        assert_allclose(loaded.predict_proba(texts), model.predict_proba(texts), atol=0.02)
    assert load(compact).partial_fit(texts, labels).score(texts, labels) > 0.9


def test_english_in_an_older_file_loads_as_the_model_that_it_named(tmp_path, monkeypatch):
    version, manifest_json, arrays = container.read_file(FIXTURES / "version_3.model")
    manifest = json.loads(manifest_json)
    manifest["pipeline"]["tokenizer"]["parameters"]["vectors"] = "english"
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", version)
        container.write_file(tmp_path / "old.model", manifest, arrays)
    pipe = load(tmp_path / "old.model")
    assert pipe[0].vectors == "all-MiniLM-L6-v2"
    save(pipe.set_params(**{f"{pipe.steps[0][0]}__vectors": "english"}), tmp_path / "new.model")
    assert load(tmp_path / "new.model")[0].vectors == "english"
