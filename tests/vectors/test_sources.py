import gzip
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from sk_textcnn import Tokenizer
from sk_textcnn.vectors import loading
from sk_textcnn.vectors.files import VectorFile


def get_vector(tokenizer, word):
    return tokenizer.vectors_[tokenizer.vocabulary_[word]].tolist()


def test_vocabulary_is_training_words_then_source_words():
    vectors = {"the": [1], "of": [2], "far": [3], "rare": [4]}
    tokenizer = Tokenizer(vectors=vectors, max_vectors=2).fit(["rare rare of qqq"])
    assert list(tokenizer.vocabulary_)[:-256] == ["<pad>", "<unk>", "rare", "of", "qqq", "the"]
    assert tokenizer.vectors_.ravel().tolist() == [0, 0, 4, 2, 0, 1] + [0] * 256
    assert tokenizer.coverage_ == 0.75


def test_exact_case_match_takes_precedence():
    vectors = {"Paris": [1], "Apple": [2], "apple": [3], "what": [4]}
    lower = Tokenizer(vectors=vectors).fit(["paris Apple"])
    assert (get_vector(lower, "paris"), get_vector(lower, "apple")) == ([1], [3])
    cased = Tokenizer(vectors=vectors, lowercase=False).fit(["What Apple"])
    assert (get_vector(cased, "What"), get_vector(cased, "Apple")) == ([4], [2])


def test_low_coverage_warning_has_percentage():
    with pytest.warns(UserWarning, match="cover only 25% of the training tokens"):
        Tokenizer(vectors={"ok": [1, 2]}).fit(["ok 餐厅 好吃 便宜"])


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ({}, "has no string keys"),
        ({"a": [1, 2], "b": [1]}, r"vectors\['b'\] must be numeric with shape \(2,\).*got.*\(1,\)"),
        ({"a": [1, 2], "b": [1, np.nan]}, r"vectors\['b'\] contains NaN"),
        ({"a": 0, "b": 1}, r"vectors\['a'\] must be numeric"),
    ],
)
def test_invalid_mapping_error_has_key(vectors, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer(vectors=vectors).fit(["a b"])


@pytest.fixture
def vector_file(tmp_path, vectors):
    path = tmp_path / "vectors.txt"
    lines = (" ".join([word, *map(str, vector)]) + "\n" for word, vector in vectors.items())
    path.write_text("".join(lines), encoding="utf-8")
    return path


def test_grid_search_parses_each_vector_once(
    make_cnn, texts, labels, vectors, vector_file, monkeypatch
):
    line_numbers, parse_vector = [], VectorFile._parse_vector

    def record_call(self, file, location):
        line_numbers.append(location.line_number)
        return parse_vector(self, file, location)

    monkeypatch.setattr(VectorFile, "_parse_vector", record_call)
    pipe = make_pipeline(Tokenizer(vectors=vector_file, max_vectors=0), make_cnn(max_epochs=1))
    search = GridSearchCV(pipe, {"textcnnclassifier__dropout": [0, 0.5]}, cv=2, error_score="raise")
    expected = search.fit(texts, labels).predict_proba(texts)
    assert sorted(line_numbers) == list(range(1, len(vectors) + 1))

    vector_file.unlink()
    assert_array_equal(search.predict_proba(texts), expected)


def test_clones_share_the_vectors(make_cnn):
    vectors = {"a": [1]}
    assert clone(make_cnn(tokenizer=Tokenizer(vectors=vectors))).tokenizer.vectors is vectors


def test_modified_file_is_reloaded(tmp_path):
    path = tmp_path / "vectors.txt"
    for content, expected in [("a 1 2", [1, 2]), ("a 3 4.5", [3, 4.5])]:
        path.write_text(content)
        assert get_vector(Tokenizer(vectors=str(path)).fit(["a"]), "a") == expected


@pytest.mark.parametrize(
    "name",
    [
        "glove.6B.txt",
        "vectors/glove",
        "models/all-MiniLM-L6-v2",
        "glove",
        Path("glove-twitter-25"),
        "word2vec-ruscorpora-300",
        "conceptnet-numberbatch-17-06-300",
    ],
)
def test_missing_path_never_starts_a_download(name, monkeypatch):
    monkeypatch.delattr(loading, "_import_gensim_models")
    monkeypatch.delattr(loading, "_open_hub_model")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        Tokenizer(vectors=name).fit(["a"])


@pytest.mark.parametrize("vectors", ["word2vec", "glove-twitter-25"])
def test_missing_gensim_error_has_install_command(vectors, monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim", None)
    with pytest.raises(ImportError, match=r"Python 3\.13.*3\.14.*conda-forge gensim"):
        Tokenizer(vectors=vectors).fit(["a"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("glove-twitter-25", b"1 2\nsoup 1 2\n"),
        ("word2vec-google-news-300", b"1 2\nsoup " + np.array([1, 2], "<f4").tobytes()),
    ],
    ids=["text", "binary"],
)
def test_gensim_data_file_loads_by_path_without_gensim(name, content, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim", None)
    with pytest.raises(ImportError, match=re.escape(f"/{name}/{name}.gz and pass its path")):
        Tokenizer(vectors=name).fit(["soup"])
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(content))
    assert get_vector(Tokenizer(vectors=path).fit(["soup"]), "soup") == [1, 2]
