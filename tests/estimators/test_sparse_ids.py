"""``Tokenizer(sparse_output=...)``, and sparse ids as input."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from joblib import Parallel, delayed
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union

from sk_textcnn import Tokenizer
from sk_textcnn.estimators.token_ids import get_attached_encoder


def generate_oov_text(word_count):
    letters = np.random.default_rng(0).integers(97, 123, (word_count, 13), np.uint8)
    letters[:, -1] = ord(" ")
    return letters.tobytes().decode()


@pytest.fixture(scope="module")
def uneven_texts(texts):
    return [*texts[:-1], generate_oov_text(200) * 100]


@pytest.fixture
def sparse_ids(fitted, texts):
    tokenizer = copy.copy(fitted.tokenizer_)
    return tokenizer.set_params(sparse_output=True).transform(["", *texts, "unheardof", ""])


@pytest.mark.parametrize("max_length", [None, 3, 500])
def test_sparse_output_equals_dense_output(texts, max_length):
    tokenizer = Tokenizer(max_length=max_length, sparse_output=True).fit(texts[:50])
    ids = tokenizer.transform(["", *texts])
    dense = tokenizer.set_params(sparse_output=False).transform(["", *texts])
    assert (type(ids), ids.dtype) == (sparse.csr_array, np.int32)
    assert_array_equal(ids.toarray(), dense)
    assert tokenizer.inverse_transform(ids) == tokenizer.inverse_transform(dense)


def test_auto_is_sparse_only_for_a_large_array_of_mostly_padding(texts, uneven_texts):
    tokenizer = Tokenizer().fit(uneven_texts)
    assert sparse.issparse(tokenizer.transform(uneven_texts))
    for dense_input in (texts, ["a " * 1000, *"a" * 100], ["a " * 2100] * 2100):
        assert type(tokenizer.transform(dense_input)) is np.ndarray


def test_pipeline_predicts_more_than_2_to_the_30_padded_ids(make_cnn, fitted, texts, labels):
    X = [*texts * 32, generate_oov_text(9000)]
    pipeline = make_pipeline(Tokenizer(), make_cnn()).fit(texts, labels)
    assert np.prod(pipeline[0].transform(X).shape) > 2**30
    assert_allclose(pipeline.predict_proba(X), fitted.predict_proba(X), atol=1e-6)


def test_grid_search_on_uneven_texts_matches_raw_texts(make_cnn, uneven_texts, labels):
    pipeline = make_pipeline(Tokenizer(), make_cnn(max_epochs=2))
    grid = {"textcnnclassifier__dropout": [0.1]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(uneven_texts, labels)
    expected = make_cnn(max_epochs=2, dropout=0.1).fit(uneven_texts, labels)
    assert_allclose(
        search.predict_proba(uneven_texts), expected.predict_proba(uneven_texts), atol=1e-5
    )


def test_worker_processes_receive_the_vocabulary(fitted, texts):
    tokenizer = copy.copy(fitted.tokenizer_).set_params(sparse_output=True)
    ids = tokenizer.transform(texts)
    # With max_nbytes=0, the worker receives every array as a read-only memory map.
    (encoder,) = Parallel(2, max_nbytes=0)([delayed(get_attached_encoder)(ids)])
    assert encoder.vocabulary.fingerprint == tokenizer.encoder_.vocabulary.fingerprint
    ids.data.flags.writeable = False
    assert_array_equal(fitted.predict(ids), fitted.predict(texts))


@pytest.mark.parametrize("wrap", [lambda step: step, make_union], ids=["plain", "union"])
def test_cached_pipeline_keeps_the_vocabulary(make_cnn, fitted, texts, labels, tmp_path, wrap):
    pipeline = make_pipeline(wrap(Tokenizer(sparse_output=True)), make_cnn(), memory=str(tmp_path))
    for _ in range(2):
        pipeline.fit(texts, labels)
        assert_allclose(pipeline.predict_proba(texts), fitted.predict_proba(texts), atol=1e-6)


@pytest.mark.parametrize("fit_is_sparse", [False, True])
def test_column_transformer_predicts_both_even_and_uneven_texts(
    make_cnn, texts, uneven_texts, labels, fit_is_sparse
):
    training = uneven_texts if fit_is_sparse else texts
    pipeline = make_pipeline(make_column_transformer((Tokenizer(), "text")), make_cnn(max_epochs=1))
    pipeline.fit(pd.DataFrame({"text": training}), labels)
    expected = make_cnn(max_epochs=1).fit(training, labels)
    for X in (texts[:2], uneven_texts[-70:]):
        actual = pipeline.predict_proba(pd.DataFrame({"text": X}))
        assert_allclose(actual, expected.predict_proba(X), atol=1e-5)


def reverse_storage_order(ids):
    order = np.lexsort((-ids.indices, ids.tocoo().row))
    return sparse.csr_array((ids.data[order], ids.indices[order], ids.indptr), ids.shape)


def add_explicit_zeros(ids):
    padded = sparse.csr_array(np.ones(ids.shape, np.int32))
    padded.data = ids.toarray().ravel()
    return padded


@pytest.mark.parametrize(
    "convert",
    [
        reverse_storage_order,
        add_explicit_zeros,
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.coo_array,
        sparse.lil_array,
        lambda ids: ids.astype(np.int64),
        lambda ids: sparse.vstack([ids[:9], ids[9:]]),
    ],
)
def test_storage_format_does_not_change_predictions(fitted, sparse_ids, convert):
    converted = convert(sparse_ids)
    serialized = pickle.dumps(converted.data)
    assert_array_equal(fitted.predict_proba(converted), fitted.predict_proba(sparse_ids.toarray()))
    assert pickle.dumps(converted.data) == serialized


def test_sparse_ids_without_metadata_need_their_tokenizer(make_cnn, fitted, texts, labels):
    tokenizer = Tokenizer(sparse_output=True)
    ids = tokenizer.fit_transform(texts).tocsc()
    with pytest.raises(ValueError, match=r"carry no vocabulary.*tocsc"):
        make_cnn().fit(ids, labels)
    restored = make_cnn(tokenizer=tokenizer).fit(ids, labels)
    assert_array_equal(restored.predict_proba(texts), fitted.predict_proba(texts))


def test_invalid_sparse_ids_are_rejected(fitted, sparse_ids):
    with pytest.raises(ValueError, match="different tokenizer"):
        fitted.predict(Tokenizer(sparse_output=True).fit_transform(["a b"]))
    with pytest.raises(ValueError, match=r"at least one row; got shape \(0,"):
        fitted.predict(sparse_ids[:0])
    sparse_ids.data[0] = 10**6
    with pytest.raises(ValueError, match="must be below"):
        fitted.predict(sparse_ids)


@pytest.mark.parametrize(
    "vectorizer",
    [
        CountVectorizer(),
        TfidfVectorizer(),
        make_union(Tokenizer(sparse_output=True), Tokenizer(min_count=2)),
    ],
)
def test_other_sparse_matrices_are_rejected(make_id_cnn, fitted, texts, labels, vectorizer):
    X = vectorizer.fit_transform(texts)
    for call in (
        lambda X: make_id_cnn().fit(X, labels),
        fitted.predict,
        fitted.tokenizer_.inverse_transform,
    ):
        with pytest.raises(TypeError, match="bag-of-words matrix, or it mixes"):
            call(X)


def test_pandas_output_is_dense(uneven_texts):
    tokenizer = Tokenizer().set_output(transform="pandas")
    assert isinstance(tokenizer.fit_transform(uneven_texts), pd.DataFrame)
    with pytest.raises(ValueError, match="pandas output does not support sparse_output=True"):
        tokenizer.set_params(sparse_output=True).transform(["a"])


def test_column_transformer_with_polars_output_names_the_cause(make_cnn, texts, labels):
    pipeline = make_pipeline(make_column_transformer((Tokenizer(), "text")), make_cnn())
    with pytest.raises(ValueError, match="ColumnTransformer with polars output"):
        pipeline.set_output(transform="polars").fit(pl.DataFrame({"text": texts}), labels)
