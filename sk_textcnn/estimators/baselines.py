"""Linear baselines, on the same tokens as the TextCNN."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline
from sklearn.svm import LinearSVC

from sk_textcnn.estimators.targets import check_labels, find_classes
from sk_textcnn.inference.labels import TargetFormat
from sk_textcnn.text.chinese import HAN
from sk_textcnn.text.inputs import check_texts, to_feature_names
from sk_textcnn.text.pre_tokenization import PreTokenizer
from sk_textcnn.text.scanner import Corpus
from sk_textcnn.utils import param_validation as constraints

BASELINES = ("lr", "svm", "char-svm", "nbsvm")
MAX_CHARACTERS = 20_000_000  # For "char-svm", which takes about 3 GB of memory there.


def make_baseline(kind: str = "svm") -> Pipeline:
    """A linear text classifier on word 1-2-grams, plus character 1-2-grams for Chinese.

    Each is one-vs-rest, so it takes binary, multi-class and multi-label data. Tune it through
    ``"ngrams__ngram_range"`` and ``"clf__estimator__C"``. From scikit-learn 1.10, ``"lr"``
    takes ``"clf__estimator__alpha"`` instead, which is 1 / C.

    Parameters
    ----------
    kind : {"svm", "char-svm", "lr", "nbsvm"}, default="svm"
        A linear SVM or logistic regression on sublinear TF-IDF, or the NBSVM of Wang and Manning
        (2012). ``"char-svm"`` is the SVM with the 2-5-grams of each word's characters added. Only
        ``"lr"`` has ``predict_proba``.

    Examples
    --------
    >>> make_baseline("svm").fit(["好", "差"], ["good", "bad"]).predict(["很好"]).tolist()
    ['good']
    """
    constraints.one_of(*BASELINES).check("kind", kind)
    weighting: dict[str, Any] = {"sublinear_tf": True}
    if kind == "lr":
        # On rows of unit length, scikit-learn's C of 1 underfits badly.
        estimator = make_logistic_regression(30, solver="newton-cg")
    elif kind in ("svm", "char-svm"):
        # Two blocks of unit length make a row of twice the squared length.
        estimator = LinearSVC(C=1 if kind == "svm" else 0.5, max_iter=10_000, random_state=0)
    else:
        estimator, weighting = NBSVM(), {"binary": True, "use_idf": False, "norm": None}
    ngrams = (WordAndCharVectorizer if kind == "char-svm" else Ngrams)(
        tokenizer=PreTokenizer(),
        token_pattern=None,
        lowercase=False,
        ngram_range=(1, 2),
        **weighting,
    )
    return Pipeline([("ngrams", ngrams), ("clf", OneVsRest(estimator))])


def make_logistic_regression(C: float, **params: Any) -> LogisticRegression:
    """scikit-learn 1.10 replaces ``C`` with its inverse, but imbalanced-learn still needs 1.9."""
    penalty = {"alpha": 1 / C} if hasattr(LogisticRegression(), "alpha") else {"C": C}
    return LogisticRegression(**penalty, **params)


def make_baselines(texts: list[str]) -> dict[str, Pipeline]:
    """Return every baseline whose memory use is acceptable for ``texts``."""
    is_large = sum(map(len, texts)) > MAX_CHARACTERS
    return {kind: make_baseline(kind) for kind in BASELINES if kind != "char-svm" or not is_large}


class OneVsRest(OneVsRestClassifier):
    """Accepts and returns multi-label targets in the same formats as ``TextCNNClassifier``."""

    def fit(self, X: sparse.csr_matrix, y: Any, **params: Any) -> Self:
        labels = check_labels(y)
        self.encoding_ = None if labels.format == TargetFormat.VALUES else find_classes(labels)
        return super().fit(
            X, y if sparse.issparse(y) or not self.encoding_ else labels.array, **params
        )

    def predict(self, X: sparse.csr_matrix) -> Any:
        if not self.encoding_:
            return super().predict(X)
        predicted = self.encoding_.predict(self.decision_function(X).reshape(X.shape[0], -1))
        return sparse.csr_matrix(predicted) if self.label_binarizer_.sparse_input_ else predicted


class Ngrams(TfidfVectorizer):
    """Validates texts as ``Tokenizer`` does, and adds the n-grams of Han characters."""

    _column_names: tuple[str, ...] = ()

    @property
    def feature_names_in_(self) -> np.ndarray:
        return to_feature_names(self._column_names)

    def fit(self, raw_documents: Any, y: Any = None) -> Self:
        self.fit_transform(raw_documents)
        return self

    def fit_transform(self, raw_documents: Any, y: Any = None) -> sparse.csr_matrix:
        texts = check_texts(raw_documents)
        self._column_names = texts.column_names
        return super().fit_transform(texts)

    def transform(self, raw_documents: Any) -> sparse.csr_matrix:
        return super().transform(check_texts(raw_documents, self._column_names))

    def build_analyzer(self) -> Callable[[str], list[str]]:
        word_ngrams = super().build_analyzer()
        sizes = range(self.ngram_range[0], self.ngram_range[1] + 1)

        def analyze(text: str) -> list[str]:
            if text.isascii():
                return word_ngrams(text)
            # The leading space distinguishes them from words with the same characters.
            return word_ngrams(text) + [
                f" {run[start : start + size]}"
                for run in HAN.findall(text)
                for size in sizes
                for start in range(len(run) - size + 1)
            ]

        return analyze


class WordAndCharVectorizer(Ngrams):
    """Appends the TF-IDF of each word's character 2-5-grams to the word features."""

    def fit_transform(self, raw_documents: Any, y: Any = None) -> sparse.csr_matrix:
        texts = check_texts(raw_documents)
        self.characters_ = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5), lowercase=False)
        counts = _count_by_unique_word(texts, self.characters_.fit_transform)
        self.weighting_ = TfidfTransformer(sublinear_tf=True).fit(counts)
        return self._stack_features(super().fit_transform(texts), counts)

    def transform(self, raw_documents: Any) -> sparse.csr_matrix:
        texts = check_texts(raw_documents, self._column_names)
        counts = _count_by_unique_word(texts, self.characters_.transform)
        return self._stack_features(super().transform(texts), counts)

    def _stack_features(
        self, words: sparse.csr_matrix, counts: sparse.csr_matrix
    ) -> sparse.csr_matrix:
        return sparse.hstack([words, self.weighting_.transform(counts, copy=False)], "csr")

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return np.r_[super().get_feature_names_out(), self.characters_.get_feature_names_out()]


def _count_by_unique_word(texts: list[str], count: Callable[[list[str]], Any]) -> sparse.csr_matrix:
    """Sum the words' n-gram counts for each text, so that each word is analyzed only once."""
    corpus = Corpus.from_texts(PreTokenizer("whitespace"), texts)
    entries = np.ones(len(corpus.texts.values)), corpus.texts.values, corpus.texts.offsets
    return sparse.csr_matrix(entries, (len(texts), len(corpus.words))) @ count(corpus.words)


class NBSVM(ClassifierMixin, BaseEstimator):
    """A binary SVM on features scaled by their naive Bayes log-count ratios.

    ``alpha`` smooths the counts. ``beta`` interpolates between the SVM's weights (1) and their mean
    magnitude (0), which is naive Bayes.
    """

    def __init__(self, *, C: float = 1.0, alpha: float = 1.0, beta: float = 0.25) -> None:
        self.C = C
        self.alpha = alpha
        self.beta = beta

    def fit(self, X: sparse.csr_matrix, y: np.ndarray) -> Self:
        fraction = constraints.number(
            "a number from 0 to 1", int | float, lambda value: 0 <= value <= 1
        )
        constraints.check_parameters(self, {"alpha": constraints.POSITIVE, "beta": fraction})
        self.classes_ = np.unique(y)
        negative, positive = (self.alpha + (y == label) @ X for label in self.classes_)
        ratios = np.log(positive / positive.sum()) - np.log(negative / negative.sum())
        svm = LinearSVC(C=self.C, max_iter=10_000, random_state=0).fit(X @ sparse.diags(ratios), y)
        weights = (1 - self.beta) * np.abs(svm.coef_).mean() + self.beta * svm.coef_
        self.coef_, self.intercept_ = weights * ratios, self.beta * svm.intercept_
        return self

    def decision_function(self, X: sparse.csr_matrix) -> np.ndarray:
        return X @ self.coef_[0] + self.intercept_[0]

    def predict(self, X: sparse.csr_matrix) -> np.ndarray:
        return self.classes_[(self.decision_function(X) > 0).astype(int)]
