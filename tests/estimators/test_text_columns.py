"""Several text columns, and ``feature_names_in_``."""

import enum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

from sk_textcnn import (
    Predictor,
    Tokenizer,
    compare,
    distill,
    explain,
    make_baseline,
    save,
    top_phrases,
)

NAMES = ["title", "body"]


@pytest.fixture(scope="module")
def frame(texts):
    return pd.DataFrame({"title": texts, "body": np.roll(texts, 1)})


@pytest.fixture(scope="module")
def joined(frame):
    return (frame.title + " " + frame.body).tolist()


@pytest.fixture(scope="module")
def expected(make_cnn, joined, labels):
    return make_cnn().fit(joined, labels).predict_proba(joined)


@pytest.fixture(scope="module", params=["classifier", "pipeline", "frozen", "predictor"])
def model(request, make_cnn, frame, joined, labels, tmp_path_factory):
    if request.param == "pipeline":
        return make_pipeline(Tokenizer(), make_cnn()).fit(frame, labels)
    tokenizer = FrozenEstimator(Tokenizer().fit(joined)) if request.param == "frozen" else None
    classifier = make_cnn(tokenizer=tokenizer).fit(frame, labels)
    if request.param != "predictor":
        return classifier
    save(classifier, path := tmp_path_factory.mktemp("columns") / "model")
    return Predictor.load(path)


CONTAINERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "object_array": lambda frame: frame.to_numpy(),
    "string_array": lambda frame: frame.to_numpy().astype(str),
    "pairs": lambda frame: list(zip(frame.title, frame.body, strict=True)),
    "iterator": lambda frame: zip(frame.title, frame.body, strict=True),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_columns_are_joined_in_fit(make_cnn, frame, labels, expected, container):
    convert = CONTAINERS[container]
    classifier = make_cnn().fit(convert(frame), labels)
    assert_array_equal(classifier.predict_proba(convert(frame)), expected)
    expected_names = NAMES if container in ("pandas", "polars", "arrow") else []
    assert list(getattr(classifier, "feature_names_in_", [])) == expected_names


def test_columns_are_selected_by_name(model, frame, joined, expected):
    assert model.feature_names_in_.tolist() == NAMES
    reordered = frame.assign(price=1.5)[["body", "price", "title"]]
    for X in (frame, reordered, pl.from_pandas(reordered), frame.to_numpy(), joined):
        assert_allclose(model.predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: frame[["title"]], r"Missing or duplicated: \['body'\]"),
        (lambda frame: frame[["title", "body", "body"]], r"Missing or duplicated: \['body'\]"),
        (lambda frame: frame.rename(columns={"body": "sender"}), "'sender'.*fit received.*'body'"),
        (lambda frame: frame.assign(body=["a", None]), "row 1 of column 'body' is nan"),
        (lambda frame: frame.assign(title=None, body=None), "row 0 of column 'title' is None"),
        (lambda frame: pl.DataFrame({"title": ["a"], "body": [None]}), "row 0 of column 'body'"),
        (lambda frame: frame.to_numpy()[:, :1], r"text columns \['title', 'body'\]"),
        (lambda frame: [("a", "b", "c")], r"text columns \['title', 'body'\]"),
        (lambda frame: [("a", "b"), "ab"], "row 1 is 'ab'"),
    ],
)
def test_invalid_columns_are_named(model, frame, corrupt, message):
    for call in (model.predict, lambda X: explain(model, X), lambda X: top_phrases(model, X)):
        with pytest.raises(ValueError, match=message):
            call(corrupt(frame[:2]))


def test_single_column_name_is_checked_until_refit(make_cnn, frame, labels):
    classifier, other = make_cnn().fit(frame[["body"]], labels), frame[["title"]]
    for call in (classifier.predict, lambda X: classifier.partial_fit(X, labels)):
        with pytest.raises(ValueError, match=r"\['title'\], but fit received \['body'\]"):
            call(other)
    with pytest.raises(ValueError, match=r"\['title'\], but fit received \['body'\]"):
        make_cnn().fit(frame[["body"]], labels, X_val=other, y_val=labels)
    assert not hasattr(classifier.fit(frame.body, labels), "feature_names_in_")


def test_explanations_use_the_joined_text(model, frame, joined):
    reordered = frame[["body", "title"]]
    actual, expected = explain(model, reordered[:3]), explain(model, joined[:3])
    assert [each.phrases for each in actual] == [each.phrases for each in expected]
    pd.testing.assert_frame_equal(
        top_phrases(model, reordered[:20]), top_phrases(model, joined[:20])
    )


def test_saved_pipeline_keeps_its_column_names(make_cnn, frame, labels, expected, reload):
    loaded = reload(make_pipeline(Tokenizer(), make_cnn()).fit(frame, labels))
    assert loaded.feature_names_in_.tolist() == NAMES
    assert_allclose(loaded.predict_proba(frame[["body", "title"]]), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["svm", "char-svm"])
def test_baselines_select_columns_by_name(frame, joined, labels, kind):
    baseline = make_baseline(kind).fit(frame, labels)
    expected = make_baseline(kind).fit(joined, labels).decision_function(joined)
    assert baseline.feature_names_in_.tolist() == NAMES
    assert_allclose(baseline.decision_function(frame[["body", "title"]]), expected, atol=1e-4)
    with pytest.raises(ValueError, match=r"Missing or duplicated: \['body'\]"):
        baseline.predict(frame[["title"]])


def test_compare_joins_columns(frame, joined, labels):
    actual, expected = (compare(X, labels, {"lr": make_baseline("lr")}, 2) for X in (frame, joined))
    assert actual.accuracy.tolist() == expected.accuracy.tolist()


def test_distill_joins_and_records_columns(make_cnn, frame, joined, labels):
    actual, expected = (
        distill(
            make_cnn(), X[::2], labels[::2], unlabelled=others[1::2], teacher=make_baseline("lr")
        )
        for X, others in [(frame, frame[["body", "title"]]), (joined, joined)]
    )
    assert actual.feature_names_in_.tolist() == NAMES
    assert_array_equal(actual.predict_proba(frame), expected.predict_proba(joined))


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_predictor_returns_an_empty_array_for_no_texts(make_cnn, tmp_path, is_multilabel):
    y = [["a", "b"], ["b"]] if is_multilabel else ["a", "b"]
    save(make_cnn().fit(["good", "bad"], y), tmp_path / "model")
    predictor = Predictor.load(tmp_path / "model")
    assert predictor.predict([]).shape == predictor.predict([], 0.9).shape == (0,)
    assert predictor.predict([]).dtype == predictor.predict(["good"]).dtype
    assert predictor.predict_proba([]).shape == (0, 2)


def test_string_enum_is_scored_by_its_value(fitted):
    member = enum.Enum("Review", {"AWFUL": "a great film…"}, type=str).AWFUL
    for count in (1, 2):
        expected = fitted.predict_proba([member.value] * count)
        assert_array_equal(fitted.predict_proba([member] * count), expected)
    assert explain(fitted, [member])[0].phrases == explain(fitted, [member.value])[0].phrases
