import json
import pickle
from contextlib import suppress
from functools import reduce
from operator import getitem
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

from sk_textcnn import Tokenizer, load, save
from sk_textcnn.persistence import container, schema

FREE_FORM_KEYS = {"classes", "classifier", "parameters", "history"}  # Not schema sections.

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.fixture(scope="module")
def saved(make_cnn, texts, labels, vectors, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "valid.model"
    pipe = make_pipeline(Tokenizer(vectors=vectors, max_vectors=0), make_cnn(subwords=True))
    save(pipe.fit(texts[:12], labels[:12]), path)
    return path


@seeded
@given(st.data())
def test_corrupt_file_is_rejected_or_predicts_identically(saved, texts, data):
    content, path = saved.read_bytes(), saved.with_name("damaged.model")
    start = data.draw(st.integers(0, 1200) | st.integers(0, len(content)))
    n_deleted = data.draw(st.integers(0, 9) | st.just(len(content)))
    inserted = data.draw(
        st.binary(max_size=9) | st.binary(min_size=n_deleted % 10, max_size=n_deleted % 10)
    )
    path.write_bytes(content[:start] + inserted + content[start + n_deleted :])
    outcome = load(saved).predict_proba(texts[:20])
    try:
        assert_array_equal(load(path).predict_proba(texts[:20]), outcome)
    except ValueError as error:
        outcome = str(error)
    assert isinstance(outcome, np.ndarray) or outcome.startswith(str(path))


def iterate_paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from iterate_paths(value[key], (*path, key))


@pytest.mark.parametrize("invalid", [None, -1, 10**12, 0.5, "words", [], {"tuple": 1}], ids=str)
def test_invalid_manifest_value_is_rejected_or_harmless(saved, texts, invalid):
    """The checksum is valid, so only the reader's validation protects the kernels."""
    _, manifest_json, arrays = container.read_file(saved)
    path, n_rejected = saved.with_name("forged.model"), 0
    for *parents, last in iterate_paths(json.loads(manifest_json)):
        if "history" in parents:
            continue
        manifest = json.loads(manifest_json)
        reduce(getitem, parents, manifest)[last] = invalid
        container.write_file(path, manifest, arrays)
        try:
            model = load(path)
        except ValueError as error:
            n_rejected += "is damaged" in str(error)
            continue
        with suppress(ValueError):
            assert model.predict_proba(texts[:5]).shape == (5, len(model.classes_))
    assert n_rejected > 20


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array[:-1],
        lambda array: array[:0],
        lambda array: array[None],
        lambda array: np.full(array.shape, 2**32 - 1, np.uint32),
        lambda array: np.full(array.shape, np.nan, np.float32),
    ],
)
def test_invalid_array_is_rejected(saved, change):
    _, manifest_json, arrays = container.read_file(saved)
    for name, array in arrays.items():
        changed = change(array)
        if name == "row_hashes" and changed.dtype.kind == "u" and changed.ndim == 1:
            continue  # Any unsigned values are valid hashes.
        container.write_file(
            path := saved.with_name(name), json.loads(manifest_json), arrays | {name: changed}
        )
        with pytest.raises(ValueError, match="is damaged"):
            load(path)


def test_each_missing_key_or_array_is_reported_by_name(saved):
    _, manifest_json, arrays = container.read_file(saved)
    path = saved.with_name("incomplete.model")
    for *parents, key in iterate_paths(json.loads(manifest_json)):
        if isinstance(key, int) or FREE_FORM_KEYS & set(parents):
            continue
        manifest = json.loads(manifest_json)
        del reduce(getitem, parents, manifest)[key]
        container.write_file(path, manifest, arrays)
        with pytest.raises(ValueError, match=f"is damaged: the key '{key}' is missing"):
            load(path)
    for name in arrays:
        remaining = {key: array for key, array in arrays.items() if key != name}
        container.write_file(path, json.loads(manifest_json), remaining)
        with pytest.raises(ValueError, match=f"is damaged: the array '{name}' is missing"):
            load(path)


@pytest.mark.parametrize("error_type", [AttributeError, KeyError, TypeError])
def test_programming_error_is_not_reported_as_corruption(saved, monkeypatch, error_type):
    monkeypatch.setattr(schema, "Calibration", Mock(side_effect=error_type))
    with pytest.raises(error_type):
        load(saved)


class FileToucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickle_is_rejected_without_execution(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(FileToucher(tmp_path / "ran")))
    with pytest.raises(ValueError, match=r"looks like a pickle.*joblib\.load"):
        load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def test_newer_format_version_is_rejected(fitted, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 99)
        save(fitted, tmp_path / "model")
    with pytest.raises(ValueError, match=r"version '99'.*Upgrade"):
        load(tmp_path / "model")


@pytest.mark.parametrize(
    "content", [b"", b"text,label\n", safetensors.numpy.save({"a": np.ones(2)})]
)
def test_other_file_format_is_rejected(tmp_path, content):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(ValueError, match="not a model written by save"):
        load(tmp_path / "model")
