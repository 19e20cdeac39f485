import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import f1_score
from sklearn.model_selection import KFold, cross_val_score

from sk_textcnn import compare, make_baseline
from sk_textcnn.text import chinese
from sk_textcnn.tools import comparison
from sk_textcnn.tools.comparison import compute_margin, compute_sample_scores


def test_scores_match_scikit_learn(texts, labels):
    model, cv = make_baseline(), KFold(3)
    row = compare(texts, labels, {"svm": model}, cv).loc["svm"]
    for column, scoring in [("accuracy", "accuracy"), ("macro_f1", "f1_macro")]:
        scores = cross_val_score(model, texts, labels, cv=cv, scoring=scoring)
        assert row[[column, f"{column}_std"]].tolist() == pytest.approx(
            [scores.mean(), scores.std(ddof=1)]
        )
    assert not hasattr(model["clf"], "classes_")


def test_models_share_folds_and_seeds_in_parallel(make_cnn, texts, labels):
    models = {"b": make_cnn(random_state=None), "a": make_cnn(random_state=None)}
    series = pd.Series(labels, index=range(640, 0, -2))
    scores = compare(iter(texts), series, models, cv=2)
    assert scores.index.tolist() == ["b", "a"]
    assert scores.macro_f1["a"] == scores.macro_f1["b"]
    in_workers = compare(texts, labels, models, cv=2, n_jobs=2)
    assert in_workers.macro_f1.tolist() == pytest.approx(scores.macro_f1.tolist())


def test_single_custom_split(texts, labels):
    scores = compare(texts, labels, cv=[(range(250), range(250, 320))])
    assert scores.index.tolist() == ["textcnn", "lr", "svm", "char-svm", "nbsvm"]
    assert scores.accuracy.min() > 0.5
    assert scores.accuracy_std.isna().all()


def test_models_must_be_named(texts, labels):
    with pytest.raises(ValueError, match="models must be a dict"):
        compare(texts, labels, [make_baseline()])


def test_cv_none_means_five_shuffled_folds(texts, labels):
    order, models = np.argsort(labels), {"svm": make_baseline()}
    X, y = np.array(texts)[order], np.array(labels)[order]
    default, five = (compare(X, y, models, cv).accuracy["svm"] for cv in (None, 5))
    assert default == five > 0.6


def test_duplicates_share_a_fold_and_count_once_in_the_margin(texts):
    random_labels = np.random.default_rng(0).integers(2, size=320)
    models = {kind: make_baseline(kind) for kind in ("svm", "nbsvm")}
    unique = compare(texts, random_labels, models)
    duplicates = [*texts, *(f" {text.upper()}" for text in texts), *texts, *texts]
    duplicated = compare(duplicates, np.tile(random_labels, 4), models)
    assert duplicated.accuracy.max() < 0.6
    assert duplicated.noise.max() > 0.7 * unique.noise.max()
    assert (unique.attrs["repeated_texts"], duplicated.attrs["repeated_texts"]) == (0, 960)


def test_fold_count_is_limited_by_unique_texts():
    with pytest.raises(ValueError, match="from 2 to 2, the number of unique texts"):
        compare(["a", "b"] * 9, [0, 1] * 9)


def test_frozen_model_is_not_refitted(fitted, texts, labels):
    scores = compare(texts, labels, {"frozen": FrozenEstimator(fitted)}, cv=2)
    assert scores.accuracy.item() == pytest.approx(fitted.score(texts, labels))


def test_macro_f1_margin_matches_bootstrap():
    rng = np.random.default_rng(0)
    y_true = rng.choice(3, 2000, p=[0.85, 0.1, 0.05])
    predictions = [
        np.where(rng.random(2000) < p, y_true, rng.integers(3, size=2000)) for p in (0.9, 0.8)
    ]
    one_hot = sparse.eye_array(3, format="csr")
    first, second = (
        compute_sample_scores(one_hot[y_true], one_hot[each])["macro_f1"] for each in predictions
    )
    gaps = [
        np.subtract(*(f1_score(y_true[rows], each[rows], average="macro") for each in predictions))
        for rows in rng.integers(2000, size=(300, 2000))
    ]
    assert compute_margin(first - second, np.arange(2000)) == pytest.approx(
        1.96 * np.std(gaps), rel=0.15
    )


def test_macro_f1_ignores_classes_absent_from_the_test_samples():
    model = FrozenEstimator(make_baseline().fit(["a", "b"], ["x", "y"]))
    texts, labels = ["b", "a", "a", "a", "b"], ["y", "x", "x", "x", "x"]
    scores = compare(texts, labels, {"frozen": model}, cv=[([0], [1, 2, 3, 4])])
    assert scores.macro_f1.item() == pytest.approx(6 / 7)  # As in the evaluate command's test.


def test_near_duplicates_share_a_fold(texts):
    random_labels = np.random.default_rng(0).integers(2, size=320)
    variants = [*texts, *(f"{text} !" for text in texts)]
    variants += [f"＃{index} {text}" for index, text in enumerate(texts)]
    scores = compare(variants, np.tile(random_labels, 3), {"svm": make_baseline()})
    assert scores.accuracy.item() < 0.6
    assert scores.attrs["repeated_texts"] == 640


def test_chinese_is_segmented_once_and_timed_for_every_model(make_cnn, monkeypatch, request):
    runs = []

    def segment_run(run):
        runs.append(run)
        return [run[:2], run[2:]]

    monkeypatch.setitem(chinese.SEGMENTERS, "jieba", lambda user_words: segment_run)
    chinese.load_segmenter.cache_clear()
    request.addfinalizer(chinese.load_segmenter.cache_clear)
    ticks = itertools.count()  # The clock advances by one second for each segmented run.
    monkeypatch.setattr(comparison, "perf_counter", lambda: len(runs) + 1e-9 * next(ticks))
    texts = [f"{'很好' if index % 2 else '很差'}{chr(0x4E00 + index)}" for index in range(30)]
    models = {"lr": make_baseline("lr"), "svm": make_baseline("svm"), "cnn": make_cnn()}
    scores = compare(texts, [0, 1] * 15, models, cv=3)
    assert sorted(runs) == sorted(texts)
    assert scores.accuracy.tolist() == [1, 1, 1]
    assert scores.fit_seconds.tolist() == pytest.approx([20, 20, 20])
    assert scores.texts_per_second[["lr", "svm"]].tolist() == pytest.approx([1, 1])

    make_baseline().fit(texts, [0, 1] * 15)  # The cache ends with the comparison.
    assert len(runs) == 60
