"""``Tokenizer(vectors=[a, b])``."""

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from vectors.test_sources import get_vector

from sk_textcnn import Tokenizer, load, save
from sk_textcnn.cli import main

# Both have a root mean square of 1, so neither is rescaled.
FIRST = {"good": [1, -1], "bad": [-1, 1], "fine": [1, 1]}
SECOND = {"awful": [-1], "good": [1], "poor": [-1]}


@pytest.mark.parametrize("container", [list, tuple])
def test_word_missing_from_one_source_keeps_the_other_vector(container):
    tokenizer = Tokenizer(vectors=container([FIRST, SECOND])).fit(["good bad awful qqq"])
    actual = [get_vector(tokenizer, word) for word in ("good", "bad", "awful", "qqq")]
    assert actual == [[1, -1, 1], [-1, 1, 0], [0, 0, -1], [0, 0, 0]]
    assert tokenizer.coverage_ == 0.75


def test_max_vectors_applies_to_each_source():
    tokenizer = Tokenizer(vectors=[FIRST, SECOND], max_vectors=1).fit(["poor"])
    assert list(tokenizer.vocabulary_)[2:-256] == ["poor", "good", "awful"]
    assert get_vector(tokenizer, "good") == [1, -1, 1]


@pytest.mark.parametrize("scale", [1e-25, 1e-3, 1e25])
def test_sources_are_scaled_to_the_first(scale):
    scaled = {word: np.multiply(vector, scale) for word, vector in SECOND.items()}
    expected = Tokenizer(vectors=[FIRST, SECOND]).fit(["good"]).vectors_
    assert_allclose(Tokenizer(vectors=[FIRST, scaled]).fit(["good"]).vectors_, expected, 1e-6)


def test_source_without_matching_words_contributes_zeros():
    tokenizer = Tokenizer(vectors=[SECOND, FIRST], max_vectors=0).fit(["bad"])
    assert get_vector(tokenizer, "bad") == [0, -1, 1]


def test_list_of_one_source_equals_that_source(vectors, texts):
    expected = Tokenizer(vectors=vectors).fit(texts).vectors_
    assert_array_equal(Tokenizer(vectors=[vectors]).fit(texts).vectors_, expected)


@pytest.mark.parametrize("vectors", [[], [FIRST, None], [[FIRST]], [[0.5, 1]], {"a.txt", "b.txt"}])
def test_invalid_list_is_rejected(vectors):
    with pytest.raises(ValueError, match=r"vectors must be.*list"):
        Tokenizer(vectors=vectors).fit(["good"])


@pytest.mark.parametrize("has_mapping", [False, True])
def test_save_and_load_keep_predictions_and_allow_a_refit(make_cnn, tmp_path, has_mapping):
    (first_path := tmp_path / "first.txt").write_text("good 1 -1\nbad -1 1\n")
    (second_path := tmp_path / "second.txt").write_text("good 3\nawful -2\n")
    sources = [first_path, SECOND if has_mapping else str(second_path)]
    texts, labels = ["good", "bad"], [1, 0]
    model = make_cnn(tokenizer=Tokenizer(vectors=sources), embedding_dim=None).fit(texts, labels)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.predict_proba(["awful"]), model.predict_proba(["awful"]))
    if not has_mapping:
        assert loaded.tokenizer.vectors == sources
    refitted = clone(loaded.tokenizer).fit(texts)
    assert get_vector(refitted, "awful") == get_vector(clone(model.tokenizer).fit(texts), "awful")


def test_repeated_cli_option_concatenates_the_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.vec").write_text("good 1 -1\nbad -1 1\n")
    (tmp_path / "b.vec").write_text("good 1\n")
    (tmp_path / "data.csv").write_text("text,label\n" + "good,pos\nbad,neg\n" * 2)
    result = CliRunner().invoke(main, "train data.csv -o model --vectors a.vec --vectors b.vec")
    assert result.exit_code == 0, result.stderr
    assert get_vector(load("model").tokenizer_, "good") == [1, -1, 1]
