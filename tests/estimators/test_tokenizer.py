import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array

from sk_textcnn import Tokenizer
from sk_textcnn.estimators.token_ids import get_attached_encoder
from sk_textcnn.text import inputs


def test_ids_are_an_int32_ndarray_ordered_by_frequency():
    tokenizer = Tokenizer().fit(["b a b", "c"])
    ids = tokenizer.transform(["a b z", "", "c"])
    assert list(tokenizer.vocabulary_)[:6] == ["<pad>", "<unk>", "b", "a", "c", "<0x00>"]
    assert (type(ids), ids.dtype) == (np.ndarray, np.int32)
    assert ids.tolist() == [[3, 2, 1, tokenizer.vocabulary_["<0x7A>"]], [0] * 4, [4, 0, 0, 0]]
    assert tokenizer.transform([""]).tolist() == [[0]]


def test_a_row_does_not_depend_on_the_others(texts):
    tokenizer = Tokenizer().fit(texts[:100])
    for text, row in zip(texts, tokenizer.transform(texts), strict=True):
        assert tokenizer.transform([text])[0].tolist() == row[row > 0].tolist()


@pytest.mark.parametrize("word", ["terrific", "cancer", "хорошо", "영화가", "😀", "𠀀"])
def test_oov_word_round_trips_through_byte_ids(word):
    tokenizer = Tokenizer().fit(["terrible cancel хороший 영화"])
    ids = tokenizer.transform([f"{word} cancel"])
    assert tokenizer.inverse_transform(ids) == [[word, "cancel"]]
    assert ids.max() < len(tokenizer.vocabulary_)


def test_long_oov_word_is_truncated():
    assert Tokenizer().fit(["a"]).transform(["x" * 10**6]).shape == (1, 31)


def test_max_length_pads_and_truncates():
    tokenizer = Tokenizer(max_length=3).fit(["a b c d"])
    assert tokenizer.transform(["a b c d"]).tolist() == [[2, 3, 4]]
    assert tokenizer.transform(["d"]).tolist() == [[5, 0, 0]]
    assert len(tokenizer.get_feature_names_out()) == 3


@pytest.mark.parametrize(
    ("params", "expected"), [({"min_count": 2}, ["z", "b"]), ({"max_words": 3}, ["z", "b", "a"])]
)
@pytest.mark.parametrize("step", [1, -1])
def test_pruning_does_not_depend_on_row_order(params, expected, step):
    assert (
        list(Tokenizer(**params).fit(["z z z y", "b b", "a"][::step]).vocabulary_)[2:-256]
        == expected
    )


def test_special_token_in_text_is_an_ordinary_word():
    tokenizer, words = (
        Tokenizer(analyzer="whitespace", lowercase=False),
        ["<pad>", "<unk>", "<0x41>"],
    )
    assert tokenizer.inverse_transform(tokenizer.fit_transform([" ".join(words)])) == [words]
    assert len(tokenizer.vocabulary_) == 2 + 256


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_ids_are_independent_of_block_size_and_n_jobs(texts, monkeypatch, n_jobs):
    expected = Tokenizer().fit_transform(texts)
    monkeypatch.setattr(inputs, "BLOCK_TEXTS", 70)
    tokenizer = Tokenizer(n_jobs=n_jobs)
    np.testing.assert_array_equal(tokenizer.fit_transform(iter(texts)), expected)
    np.testing.assert_array_equal(tokenizer.fit(iter(texts)).transform(iter(texts)), expected)
    with pytest.raises(ValueError, match="row 320 is None"):
        tokenizer.fit([*texts, None])


def test_oversized_dense_array_raises():
    with pytest.raises(ValueError, match=r"over the limit.*max_length"):
        Tokenizer(sparse_output=False).fit_transform(["a " * 1_000_000] + ["b"] * 100_000)


def test_estimator_contract(texts):
    tokenizer = Tokenizer(user_words=["new york"], min_count=2)
    params = tokenizer.get_params()
    for method in (tokenizer.transform, tokenizer.inverse_transform):
        with pytest.raises(NotFittedError):
            method(texts)
    assert not hasattr(tokenizer, "vocabulary_")

    ids = tokenizer.fit(["an earlier corpus"] * 2).fit(texts).transform(texts)
    assert tokenizer.get_params() == clone(tokenizer).get_params() == params
    assert not hasattr(clone(tokenizer), "vocabulary_")
    np.testing.assert_array_equal(clone(tokenizer).fit_transform(texts), ids)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tokenizer)).transform(texts), ids)


def test_pandas_output_keeps_the_index():
    tokenizer = clone(Tokenizer().set_output(transform="pandas"))
    frame = tokenizer.fit_transform(pd.Series(["a b", "b"], index=[7, 3]))
    assert (frame.index.tolist(), frame.to_numpy().tolist()) == ([7, 3], [[3, 2], [2, 0]])


@pytest.mark.parametrize(
    "operation",
    [
        lambda ids: ids[[1, 0]],
        lambda ids: ids[:, :1].copy(),
        lambda ids: pickle.loads(pickle.dumps(ids)),
        check_array,
        pd.DataFrame,
        lambda ids: pd.DataFrame(ids).iloc[[1, 0]],
    ],
)
def test_array_operations_preserve_the_attached_encoder(operation):
    """NumPy only partly supports dtype metadata, so this checks the operations that we need."""
    ids = Tokenizer().fit_transform(["a b", "b"])
    assert get_attached_encoder(operation(ids)).vocabulary.words[:4] == ["<pad>", "<unk>", "b", "a"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("analyzer", "words"),
        ("lowercase", "no"),
        ("strip_accents", True),
        ("stop_words", "chinese"),
        ("user_words", "加热时间"),
        ("min_count", 0),
        ("max_words", 2.5),
        ("max_length", -1),
        ("vectors", 300),
        ("max_vectors", -1),
        ("sparse_output", "yes"),
        ("n_jobs", 0),
        ("random_state", "seed"),
    ],
)
def test_invalid_parameter_is_named_at_fit(name, value):
    tokenizer = Tokenizer(**{name: value})
    with pytest.raises(ValueError, match=f"^{name} must be .+; got {value!r}"):
        tokenizer.fit(["a"])
