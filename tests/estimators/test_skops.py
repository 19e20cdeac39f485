import copy
import datetime
import doctest
import pickle
import shlex
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from sk_textcnn import TextCNNClassifier, Tokenizer
from sk_textcnn.estimators import serialization
from sk_textcnn.inference.labels import LabelEncoding, TargetFormat
from sk_textcnn.persistence import container

TRUSTED_TYPES = ["sk_textcnn.TextCNNClassifier", "sk_textcnn.Tokenizer"]

TARGET_FORMATS = {
    "strings": lambda labels: labels,
    "objects": lambda labels: pd.Series(labels, dtype=object),
    "booleans": lambda labels: [label == "food" for label in labels],
    "integers": lambda labels: pd.factorize(pd.Series(labels))[0],
    "lists": lambda labels: [[label, "short"][: 1 + i % 2] for i, label in enumerate(labels)],
    "sets": lambda labels: [{label, str(i % 2)} for i, label in enumerate(labels)],
    "matrix": lambda labels: pd.get_dummies(labels).to_numpy(int),
    "sparse": lambda labels: sparse.csr_array(pd.get_dummies(labels).to_numpy(int)),
    "frame": pd.get_dummies,
}


def round_trip(model, trusted=TRUSTED_TYPES):
    return skops.io.loads(skops.io.dumps(model), trusted=trusted)


def assert_same_output(actual, expected, X):
    assert_array_equal(actual.classes_, expected.classes_, strict=True)
    assert_array_equal(actual.predict(X), expected.predict(X), strict=True)
    assert_array_equal(actual.predict_proba(X), expected.predict_proba(X))
    assert_array_equal(actual.decision_function(X), expected.decision_function(X))


@pytest.mark.parametrize("target_format", TARGET_FORMATS)
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_output_is_identical(make_cnn, texts, labels, vectors, target_format, is_pipeline):
    tokenizer = Tokenizer(vectors=dict(list(vectors.items())[:60]) if is_pipeline else None)
    model = make_pipeline(tokenizer, make_cnn()) if is_pipeline else make_cnn()
    model.fit(texts[:40], TARGET_FORMATS[target_format](list(labels[:40])))
    assert_same_output(round_trip(model), model, texts)


def test_only_the_two_estimators_need_trust(fitted):
    assert skops.io.get_untrusted_types(data=skops.io.dumps(fitted)) == TRUSTED_TYPES


def test_unfitted_estimator_keeps_its_parameters(make_cnn):
    model = make_cnn(class_weight={1: 2.0}, filter_sizes=(2, 3))
    assert round_trip(model).get_params() == model.get_params()


def test_model_fitted_on_ids_is_identical(make_id_cnn):
    ids = [[1, 2, 0], [3, 4, 2]]
    model = make_id_cnn().fit(ids, [0, 1])
    assert_same_output(round_trip(model), model, [*ids, [5, 1, 0]])


def test_callable_analyzer_and_date_labels_are_preserved(make_cnn):
    dates = [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]
    model = make_cnn(tokenizer=Tokenizer(analyzer=shlex.split)).fit(["'a b' c", "d"], dates)
    loaded = round_trip(model, [*TRUSTED_TYPES, "shlex.split", "datetime.date"])
    assert_same_output(loaded, model, ["'a b'", "d"])


def test_partial_fit_continues_as_after_load(make_cnn, texts, labels, reload):
    model = make_cnn().partial_fit(texts[:200], labels[:200], classes=sorted(set(labels)))
    loaded = round_trip(model)
    assert_same_output(loaded, model, texts)
    loaded.partial_fit(texts[200:], labels[200:])
    assert loaded.n_iter_ == 2
    assert_same_output(loaded, reload(model).partial_fit(texts[200:], labels[200:]), texts)


def test_shared_vectors_are_stored_once(make_cnn, texts, labels, vectors, tmp_path):
    unused = {f"unused{index}": np.ones(16) for index in range(10_000)}
    lines = (f"{word} {' '.join(map(str, row))}\n" for word, row in (vectors | unused).items())
    (path := tmp_path / "vectors.txt").write_text("".join(lines), "utf-8")
    pipeline = make_pipeline(Tokenizer(vectors=str(path)), make_cnn()).fit(texts, labels)
    content = skops.io.dumps(pipeline)
    assert content.count(pipeline[0].vectors_.tobytes()) == 1
    path.unlink()
    loaded = skops.io.loads(content, trusted=TRUSTED_TYPES)
    assert loaded[0].vectors_ is loaded[1]._result.model.network.embedding.pretrained.matrix
    assert_same_output(loaded, pipeline, texts)


def test_newer_format_version_is_rejected(fitted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 99)
        content = skops.io.dumps(fitted)
    with pytest.raises(ValueError, match=r"version '99'.*Upgrade"):
        skops.io.loads(content, trusted=TRUSTED_TYPES)


def test_pickle_copy_and_clone_do_not_encode_the_state(fitted, texts, monkeypatch):
    monkeypatch.setattr(serialization, "encode_state", Mock(side_effect=AssertionError))
    assert_same_output(pickle.loads(pickle.dumps(fitted)), fitted, texts)
    assert copy.copy(fitted)._result is fitted._result
    assert clone(fitted).get_params() == fitted.get_params()


@pytest.mark.parametrize("form", TargetFormat)
def test_label_form_is_compared_by_value(form):
    labels, logits = np.array(["a", "b"]), np.array([[1.0, -1.0]])
    actual = LabelEncoding(labels, str(form), False).predict(logits)
    assert_array_equal(actual, LabelEncoding(labels, form, False).predict(logits), strict=True)


@pytest.mark.parametrize("estimator_class", [TextCNNClassifier, Tokenizer])
def test_estimator_docstring_examples(estimator_class):
    """``--doctest-modules`` skips these classes, because their ``__module__`` is the package."""
    namespace = {estimator_class.__name__: estimator_class}
    tests = doctest.DocTestFinder().find(estimator_class, module=False, globs=namespace)
    results = [doctest.DocTestRunner().run(test) for test in tests]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
