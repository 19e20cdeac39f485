"""Texts, labels and ids as users bring them."""

import datetime
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sk_textcnn import Tokenizer, make_baseline

PAIR = ["good film", "bad film"]


@pytest.fixture(params=["classifier", "tokenizer", "baseline"])
def estimator(request, make_cnn):
    return {"classifier": make_cnn(), "tokenizer": Tokenizer(), "baseline": make_baseline()}[
        request.param
    ]


@pytest.mark.parametrize(
    "y",
    [
        ["pos", "neg"],
        [7, 5],
        ["2", "1"],
        [True, False],
        [2.0, -1.0],
        [datetime.date(2020, 1, 2), datetime.date(2020, 1, 1)],
        pd.Series(["pos", "neg"], dtype="category"),
        pd.Series([7, 5], dtype="Int64", index=[3, 9]),
        pd.Series([True, False], dtype="boolean"),
        pl.Series(["pos", "neg"]),
    ],
)
def test_predictions_keep_the_label_type(make_cnn, y):
    model = make_cnn(max_epochs=40).fit(PAIR, y)
    predicted, given = model.predict(PAIR).tolist(), y if isinstance(y, list) else y.to_list()
    assert [(type(label), label) for label in predicted] == [(type(x), x) for x in given]
    assert model.classes_[model.predict_proba(PAIR).argmax(1)].tolist() == predicted


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize("text", ["bad", "", "   ", "qqq zzz"])
def test_short_empty_and_unknown_texts_get_a_label(make_cnn, text, engine):
    for training in (PAIR, [text, "good film"], [text, text]):
        model = make_cnn(engine=engine).fit(training, ["a", "b"])
        assert model.predict([text])[0] in ("a", "b")
        assert_allclose(model.predict_proba([text]).sum(), 1)


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_predictions_are_independent_of_batch_and_padding(make_cnn, texts, labels, engine):
    model = make_cnn(engine=engine).fit(texts, labels)
    alone, ids = model.predict_proba(texts[:1]), model.tokenizer_.transform(texts[:1])
    assert_allclose(model.predict_proba([texts[0], "soup " * 200])[:1], alone, atol=1e-5)
    assert_allclose(model.predict_proba(np.pad(ids, [(0, 0), (4, 50)])), alone, atol=1e-5)


def test_a_word_at_position_5000_counts(make_cnn):
    model = make_cnn(max_epochs=60).fit(["the the good", "the the bad"], ["pos", "neg"])
    long_texts = ["the " * 5000 + word for word in ("good", "bad")]
    assert model.predict(long_texts).tolist() == ["pos", "neg"]


@pytest.mark.parametrize(
    "container",
    [
        list,
        iter,
        np.array,
        lambda texts: np.array(texts, dtype=object),
        lambda texts: np.array(texts, dtype=np.dtypes.StringDType()),
        lambda texts: pd.Series(texts, index=range(2 * len(texts), 0, -2)),
        lambda texts: pd.Series(texts, dtype="string[pyarrow]"),
        lambda texts: pd.Series(texts, dtype="category"),
        lambda texts: pd.DataFrame({"text": texts}),
        pa.array,
        pl.Series,
        lambda texts: pl.DataFrame({"text": texts}),
    ],
)
def test_every_container_gives_the_same_result(container, make_cnn, fitted, texts, labels):
    model = make_cnn().fit(container(texts), labels)
    assert_array_equal(model.predict_proba(container(texts)), fitted.predict_proba(texts))
    assert_array_equal(
        Tokenizer().fit_transform(container(texts)), Tokenizer().fit_transform(texts)
    )


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("ab", r"single string\. Pass \[text\]"),
        (np.array([[PAIR], [PAIR]]), r"got shape \(2, 1, 2\)"),
        ({"a": "good", "b": "bad"}, "Expected a list of texts, got dict"),
        (None, "Expected a list of texts"),
        (["好", float("nan")], "row 1 is nan"),
        (["好", None], "row 1 is None"),
        ([3, "好"], "row 0 is 3"),
        (["好", b"bad"], "row 1 is b'bad'.*Decode the texts"),
        (pd.Series(["好", None]), "row 1"),
        (pd.DataFrame({"text": ["好", None]}), "row 1"),
        ([["good", "film"], ["bad"]], "row 1 is .*join"),
        (pd.DataFrame({"text": [None, None]}), "row 0 is None"),
        ([], "0 sample"),
    ],
)
def test_invalid_texts_are_named(estimator, X, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, [0, 1])
    estimator.fit(PAIR, [0, 1])
    with pytest.raises(ValueError, match=message):
        (getattr(estimator, "predict", None) or estimator.transform)(X)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", None], "row 1 has no label"),
        (["a", float("nan")], "row 1 has no label"),
        (pd.Series([pd.NA, 1], dtype="Int64"), "row 0 has no label"),
        (["a", 1], "mix strings with other types.* row 1"),
        ([0, 1, 0], "inconsistent numbers of samples"),
        (["a", "a"], "only one class"),
        ([0.5, 1.7], "Unknown label type: continuous"),
        ([["a"], "b"], "Row 1 is 'b'"),
        ([[], []], "No sample in y has a label"),
        ([[0.2, 0.8], [0.9, 0.1]], "continuous"),
        (np.array([[0, 2], [1, 0]]), "matrix of 0 and 1"),
        ([[0, 0, 2], [1, 0, 0]], "matrix of 0 and 1"),
        (None, "requires y to be passed"),
    ],
)
def test_invalid_labels_are_named(make_cnn, y, message):
    with pytest.raises(ValueError, match=message):
        make_cnn().fit(PAIR, y)


@pytest.mark.parametrize("container", [list, pl.Series])
def test_one_long_text_does_not_pad_the_other_rows(make_cnn, container):
    texts = container(["good film " * 500_000] + ["good", "bad"] * 50_000)
    labels = ["pos"] + ["pos", "neg"] * 50_000
    model = make_cnn(max_epochs=2, batch_size=5000)
    tracemalloc.start()
    accuracy = model.fit(texts, labels).score(texts, labels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert accuracy > 0.999
    assert peak < 1e9  # One padded batch would take 20 GB.


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[2, -1], [3, 0]], "Negative values"),
        ([[2, 1.5], [3, 0]], "whole numbers"),
        ([[2, np.nan], [3, 0]], "NaN"),
        ([[2, 2**32 + 2], [3, 0]], "must be below"),
    ],
)
def test_invalid_ids_are_rejected(make_id_cnn, fitted, ids, message):
    with pytest.raises(ValueError, match=message):
        make_id_cnn().fit(ids, [0, 1])
    for model in (fitted, make_id_cnn().fit([[2], [3]], [0, 1])):
        with pytest.raises(ValueError, match=message):
            model.predict(np.array(ids))


def test_out_of_range_id_is_rejected(fitted):
    with pytest.raises(ValueError, match="must be below"):
        fitted.predict([[len(fitted.tokenizer_.vocabulary_)]])


def test_unseen_external_ids_share_one_vector(make_id_cnn):
    model = make_id_cnn().fit([[2, 5], [3, 0]], [0, 1])
    assert_array_equal(model.predict_proba([[2, 99]]), model.predict_proba([[2, 4]]))
    with pytest.raises(ValueError, match="ids without a vocabulary"):
        model.predict(PAIR)


@pytest.mark.parametrize(
    ("output", "handle"),
    [("default", np.asarray), ("default", list), ("pandas", lambda frame: frame.astype("int64"))],
)
def test_ids_from_another_tokenizer_are_rejected(fitted, output, handle):
    with pytest.raises(ValueError, match="different tokenizer"):
        fitted.predict(handle(Tokenizer().set_output(transform=output).fit_transform(PAIR)))


def test_column_names_identify_the_tokenizer(make_cnn):
    frame = Tokenizer().set_output(transform="pandas").fit_transform(PAIR)
    other = Tokenizer().set_output(transform="pandas").fit_transform(["a", "b"])
    with pytest.raises(ValueError, match="mixes one tokenizer's ids"):
        make_cnn().fit(pd.concat([frame, other], axis=1).copy(), [0, 1])
    with pytest.raises(ValueError, match="carry no vocabulary"):
        make_cnn().fit(frame.astype("int64"), [0, 1])


@pytest.mark.parametrize("width", [3, 6, 40])
def test_zeros_scattered_among_ids_are_only_padding(make_id_cnn, width):
    ids = np.random.default_rng(0).integers(6, size=(500, width))
    packed = np.take_along_axis(ids, np.argsort(ids == 0, axis=1, kind="stable"), axis=1)
    model = make_id_cnn(max_epochs=1).fit(ids, np.arange(500) % 2)
    assert_array_equal(model.predict_proba(ids), model.predict_proba(packed))


@pytest.mark.parametrize("dtype", ["float16", "longdouble", ">i4", ">f8", ">U3", ">M8[D]"])
def test_labels_of_any_size_and_byte_order_work(make_cnn, dtype):
    y = np.array([7, 5]).astype(dtype)
    assert make_cnn(max_epochs=40).fit(PAIR, y).predict(PAIR).tolist() == y.tolist()


def oversample(ids, y):
    sampler = pytest.importorskip("imblearn.over_sampling").RandomOverSampler()
    return sampler.fit_resample(ids, np.array(y))


LOSSES = {
    "vstack": lambda ids, y: (np.vstack([ids[:9], ids[9:]]), y),
    "astype": lambda ids, y: (ids.astype(np.int64), y),
    "resampler": oversample,
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_ids_that_lost_their_vocabulary_need_their_tokenizer(
    make_cnn, texts, labels, vectors, lose
):
    tokenizer = Tokenizer(vectors=vectors)
    ids = tokenizer.fit_transform(texts)
    bare, y = lose(ids, labels)
    for given in (None, Tokenizer()):
        with pytest.raises(ValueError, match=r"tokenizer=.*variant='rand' or embeddings="):
            make_cnn(tokenizer=given).fit(bare, y)
    restored = make_cnn(tokenizer=tokenizer).fit(bare, y)
    assert_array_equal(restored.predict_proba(texts), make_cnn().fit(ids, y).predict_proba(ids))
    with pytest.raises(ValueError, match="different tokenizer"):
        restored.predict(Tokenizer().fit_transform(PAIR))


def test_a_bag_of_words_is_rejected(make_cnn):
    with pytest.raises(TypeError, match="use Tokenizer"):
        make_cnn().fit(sparse.eye(2, format="csr"), [0, 1])


def test_external_ids_may_have_interior_padding(make_id_cnn):
    ids = np.array([[1, 0, 0, 0, 3, 4, 0], [2, 0, 0, 0, 3, 0, 0]] * 5)
    assert make_id_cnn(max_epochs=30).fit(ids, [0, 1] * 5).predict(ids).tolist() == [0, 1] * 5
