"""The estimators inside scikit-learn's machinery."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.semi_supervised import SelfTrainingClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from sk_textcnn import TextCNNClassifier, Tokenizer, explain, load, save


class OnIds(TextCNNClassifier):
    """Tagged so that the checks, which skip text estimators, run on arrays of ids."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.string = False
        tags.input_tags.two_d_array = tags.input_tags.categorical = True
        tags.input_tags.positive_only = True
        return tags


ANY_WIDTH = "rows of ids may have any width, so there is no n_features_in_"
FRACTIONS = "the check ignores the tags and passes fractions, which are not ids"
EXPECTED_FAILURES = {
    "check_classifiers_train": ANY_WIDTH,
    "check_class_weight_classifiers": FRACTIONS,
    "check_classifiers_one_label_sample_weights": FRACTIONS,
    "check_decision_proba_consistency": FRACTIONS,
    "check_sample_weight_equivalence_on_dense_data": FRACTIONS,
    "check_estimators_partial_fit_n_features": ANY_WIDTH,
    "check_n_features_in": ANY_WIDTH,
    "check_n_features_in_after_fitting": ANY_WIDTH,
}


@parametrize_with_checks(
    [OnIds(variant="rand", embedding_dim=8, n_filters=8, max_epochs=20, learning_rate=0.02)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture
def pipe(make_cnn):
    return Pipeline([("tok", Tokenizer()), ("cnn", make_cnn())])


def test_clone_pickle_and_fitted_state(fitted, texts):
    fresh = clone(fitted)
    assert is_classifier(fresh)
    assert fresh.get_params() == fitted.get_params()
    for method in ("predict", "predict_proba", "decision_function", "embed"):
        with pytest.raises(NotFittedError):
            getattr(fresh, method)(texts)

    size_before = len(pickle.dumps(fitted))
    expected = fitted.predict_proba(texts)
    assert len(pickle.dumps(fitted)) == size_before
    assert b"torch" not in pickle.dumps(fitted)
    assert_allclose(pickle.loads(pickle.dumps(fitted)).predict_proba(texts), expected, atol=1e-6)


def test_a_pipeline_is_the_same_model_as_raw_texts(pipe, fitted, texts, labels):
    assert_allclose(pipe.fit(texts, labels).predict_proba(texts), fitted.predict_proba(texts), 1e-5)


def test_grid_search_gives_the_same_scores_in_workers(pipe, texts, labels):
    grid = {"cnn__filter_sizes": [(2, 3), (3, 4, 5)], "tok__min_count": [1, 2]}
    serial, parallel = (
        GridSearchCV(pipe, grid, cv=2, n_jobs=n_jobs, scoring="neg_log_loss", error_score="raise")
        .fit(texts, labels)
        .cv_results_["mean_test_score"]
        for n_jobs in (1, 2)
    )
    assert len(set(serial)) == 4
    assert_allclose(parallel, serial, atol=1e-4)


@pytest.fixture(params=["texts", "ids", "bare ids"])
def X(request, texts):
    if request.param == "texts":
        return list(texts)
    ids = Tokenizer(max_length=1300).fit_transform(texts)
    assert ids.nbytes > 1.5 * 2**20  # joblib hands workers such an array read-only.
    return ids if request.param == "ids" else ids.view(np.int32)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda cnn: GridSearchCV(cnn, {"dropout": [0.1]}, cv=2, n_jobs=2, error_score="raise"),
        lambda cnn: CalibratedClassifierCV(cnn, cv=2, n_jobs=2),
        lambda cnn: VotingClassifier([("a", cnn), ("b", cnn)], voting="soft", n_jobs=2),
        lambda cnn: StackingClassifier([("a", cnn)], cv=2, n_jobs=2),
        lambda cnn: OneVsRestClassifier(cnn, n_jobs=2),
    ],
    ids=["grid", "calibrated", "voting", "stacking", "one-vs-rest"],
)
def test_meta_estimators(wrap, make_id_cnn, X, labels):
    assert wrap(make_id_cnn()).fit(X, list(labels)).score(X, labels) > 0.75


def test_cross_val_score(make_id_cnn, X, labels):
    assert (
        cross_val_score(make_id_cnn(), X, labels, n_jobs=2, error_score="raise").mean() > 0.4
    )  # Chance is 0.25.


def test_bagging(make_cnn, texts, labels):
    pipe = make_pipeline(Tokenizer(max_length=30), BaggingClassifier(make_cnn(), 3, random_state=0))
    assert pipe.fit(texts, labels).score(texts, labels) > 0.8


def test_a_cached_pipeline(pipe, fitted, texts, labels, tmp_path):
    pipe.set_params(memory=str(tmp_path))
    for _ in range(2):
        assert_allclose(
            pipe.fit(texts, labels).predict_proba(texts), fitted.predict_proba(texts), 1e-5
        )


@pytest.mark.parametrize("output", ["default", "pandas", "polars"])
def test_set_output_gives_the_same_model(pipe, fitted, texts, labels, output):
    expected = fitted.predict_proba(texts[:3])
    with config_context(transform_output=output):
        assert_allclose(pipe.fit(texts, labels).predict_proba(texts[:3]), expected, 1e-5)
    pipe.set_output(transform=output)
    assert_allclose(pipe.fit(texts, labels).predict_proba(texts[:3]), expected, 1e-5)


@pytest.fixture
def frame(texts):
    return pd.DataFrame({"title": texts, "body": texts[::-1], "price": range(320)})


@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize("column", ["title", ["title"]])
def test_column_transformer_gives_the_same_model(make_cnn, fitted, frame, labels, column, output):
    pipe = make_pipeline(make_column_transformer((Tokenizer(), column)), make_cnn())
    pipe.set_output(transform=output).fit(frame, labels)
    assert_allclose(pipe.predict_proba(frame[:3]), fitted.predict_proba(frame.title[:3]), 1e-5)


@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize(
    "second",
    [(Tokenizer(min_count=2), "body"), ("passthrough", ["price"])],
    ids=["ids", "other"],
)
@pytest.mark.parametrize("max_length", [None, 16])
def test_ids_merged_with_other_columns_are_rejected(
    make_cnn, frame, labels, output, second, max_length
):
    first = (Tokenizer(max_length=max_length), "title")
    pipe = make_pipeline(make_column_transformer(first, second), make_cnn())
    with pytest.raises(ValueError, match="mixes one tokenizer's ids"):
        pipe.set_output(transform=output).fit(frame, labels)


def test_metadata_routing(pipe, make_cnn, texts, labels):
    weights = np.linspace(0.1, 2, len(texts))
    with config_context(enable_metadata_routing=True):
        pipe["cnn"].set_fit_request(sample_weight=True)
        pipe.fit(texts, labels, sample_weight=weights)
    expected = make_cnn().fit(texts, labels, sample_weight=weights).predict_proba(texts)
    assert_array_equal(pipe.predict_proba(texts), expected)


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_frozen_tokenizer_keeps_its_vocabulary(make_cnn, texts, labels, tmp_path, in_pipeline):
    frozen = FrozenEstimator(Tokenizer().fit([*texts, "aardvark"]))
    model = make_pipeline(frozen, make_cnn()) if in_pipeline else make_cnn(tokenizer=frozen)
    model = clone(model).fit(texts[:50], labels[:50])
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.predict_proba(texts), model.predict_proba(texts))
    assert explain(model, texts[:1])[0].label == model.predict(texts[:1])[0]
    for each in (model, clone(loaded).fit(texts[:9], labels[:9])):
        assert (each[0] if in_pipeline else each.tokenizer_).vocabulary_ == frozen.vocabulary_


def test_nested_parameters_apply_to_the_default_tokenizer(make_cnn, texts, labels):
    search = GridSearchCV(make_cnn(), {"tokenizer__min_count": [1, 50]}, cv=2, error_score="raise")
    assert search.fit(texts, labels).best_params_ == {"tokenizer__min_count": 1}
    assert search.estimator.tokenizer is None


def test_an_analyzer_that_holds_a_lock_is_cloned_and_fitted(make_cnn, run_python):
    code = """
        import jieba
        from sklearn.base import clone
        from sk_textcnn import TextCNNClassifier, Tokenizer
        jieba.setLogLevel(40)
        model = clone(TextCNNClassifier(tokenizer=clone(Tokenizer(analyzer=jieba.lcut))))
        print(model.fit(["很好吃", "太难吃"], [1, 0]).predict(["很好吃"]))
    """
    assert run_python(code, "-W", "ignore") == "[1]\n"


@pytest.mark.parametrize("wrapper", [OneVsOneClassifier, SelfTrainingClassifier])
@pytest.mark.filterwarnings("ignore:y contains no unlabeled")
def test_meta_estimators_accept_fixed_width_ids(make_cnn, texts, labels, wrapper):
    guide = (Path(__file__).parents[2] / "docs" / "guide.md").read_text("utf-8")
    assert any(wrapper.__name__ in row and "max_length" in row for row in guide.splitlines())
    pipe = make_pipeline(Tokenizer(max_length=30), wrapper(make_cnn()))
    assert pipe.fit(texts, np.array(labels, object)).predict(texts[:1])[0] == labels[0]
