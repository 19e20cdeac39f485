import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from sk_textcnn import make_baseline
from sk_textcnn.estimators.baselines import BASELINES, NBSVM, make_baselines
from sk_textcnn.text.pre_tokenization import PreTokenizer


@pytest.mark.parametrize("kind", BASELINES)
def test_tunes_in_workers_and_pickles(kind, texts, labels):
    is_renamed = kind == "lr" and hasattr(LogisticRegression(), "alpha")
    penalty = "clf__estimator__alpha" if is_renamed else "clf__estimator__C"
    grid = {penalty: [0.3, 30], "ngrams__ngram_range": [(1, 1), (1, 2)]}
    search = GridSearchCV(make_baseline(kind), grid, cv=3, n_jobs=2, error_score="raise")
    restored = pickle.loads(pickle.dumps(search.fit(texts, labels).best_estimator_))
    assert search.best_score_ > 0.55
    assert restored.predict(texts).tolist() == search.predict(texts).tolist()


@pytest.mark.parametrize("kind", BASELINES)
def test_single_chinese_characters_are_features(kind):
    model = make_baseline(kind).fit(["好", "差"], ["pos", "neg"])
    assert model.predict(["好", "差", "好吃", "差劲"]).tolist() == ["pos", "neg"] * 2


def test_character_ngrams_generalize_to_related_words():
    model = make_baseline("char-svm").fit(["wonderful", "terrible"], ["pos", "neg"])
    assert model.predict(["terribly", "wonderfully"]).tolist() == ["neg", "pos"]
    assert len(model[0].get_feature_names_out()) == model[0].transform(["a"]).shape[1]


def test_character_features_match_scikit_learn(texts):
    stock = TfidfVectorizer(
        analyzer="char_wb",
        preprocessor=PreTokenizer().normalize,
        ngram_range=(2, 5),
        sublinear_tf=True,
    )
    ours = make_baseline("char-svm")[0].fit(texts[:200])
    for batch in texts[150:], [""]:
        expected = stock.fit(texts[:200]).transform(batch)
        assert abs(ours.transform(batch)[:, -expected.shape[1] :] - expected).max() < 1e-12


def test_large_corpus_skips_the_character_svm():
    assert tuple(make_baselines(["a"])) == BASELINES
    assert list(make_baselines(["a" * 10**6] * 21)) == ["lr", "svm", "nbsvm"]


def test_features_are_words_and_han_characters():
    ngrams = make_baseline()["ngrams"].fit(["A 餐厅"])
    assert set(ngrams.vocabulary_) == {"a", "餐厅", "a 餐厅", " 餐", " 厅", " 餐厅"}


def test_nbsvm_with_beta_zero_is_naive_bayes():
    X = sparse.csr_matrix([[1.0, 0, 1], [1, 0, 0], [0, 1, 1]])
    weights = NBSVM(beta=0).fit(X, np.array([1, 1, 0])).coef_[0]
    ratios = np.log(np.array([3, 1, 2]) / 6) - np.log(np.array([1, 2, 2]) / 5)
    np.testing.assert_allclose(weights / weights[0], ratios / ratios[0])


def test_an_unknown_kind_lists_the_known_ones():
    with pytest.raises(ValueError, match="'lr', 'svm', 'char-svm', 'nbsvm'; got 'bert'"):
        make_baseline("bert")
