"""The models that the benchmarks compare, each with ``fit`` and ``predict`` on raw texts."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import joblib
import numpy as np
from result_cache import RESULTS_DIRECTORY
from sklearn.base import BaseEstimator
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sk_textcnn import TextCNNClassifier, Tokenizer
from sk_textcnn.estimators.baselines import make_logistic_regression
from sk_textcnn.text.pre_tokenization import PreTokenizer
from sk_textcnn.tools.distillation import INVERSE_PENALTY

MINILM, MPNET = "all-MiniLM-L6-v2", "all-mpnet-base-v2"
POTION = "minishlab/potion-base-32M"


def make_textcnn(vectors: str | None = None, **params: object) -> Pipeline:
    return Pipeline([("tok", Tokenizer(vectors=vectors)), ("cnn", TextCNNClassifier(**params))])


def make_tfidf_classifier(**vectorizer_params: object) -> Pipeline:
    """Return scikit-learn's own ``TfidfVectorizer`` with logistic regression."""
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, **vectorizer_params)
    return make_pipeline(vectorizer, make_logistic_regression(30, max_iter=1000))


def make_sentence_classifier(model_name: str, use_cache: bool = False) -> Pipeline:
    """Return a sentence transformer with logistic regression.

    ``use_cache=True`` caches the embeddings on disk, so that pipeline must not be timed.
    """
    encode = _encode_texts
    if use_cache:
        encode = joblib.Memory(RESULTS_DIRECTORY, verbose=0).cache(encode)
    encoder = FunctionTransformer(lambda texts: encode(model_name, list(texts)))
    return make_pipeline(encoder, make_logistic_regression(INVERSE_PENALTY, max_iter=1000))


def _encode_texts(model_name: str, texts: list[str]) -> np.ndarray:
    return _load_sentence_transformer(model_name).encode(texts, normalize_embeddings=True)


@cache
def _load_sentence_transformer(model_name: str) -> object:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(model_name, device="cpu")


class Model2Vec(BaseEstimator):
    """model2vec's own classifier, with its default settings, on potion-base-32M.

    It fine-tunes the static embeddings and an MLP head, with early stopping on 10% of the samples.
    Predictions come from its inference pipeline, which does not use torch.
    """

    def __init__(self, random_state: int | None = None) -> None:
        self.random_state = random_state

    def fit(self, texts: list[str], labels: list[str]) -> Self:
        from model2vec import StaticModel
        from model2vec.train import StaticModelForClassification

        encoder = StaticModel.from_pretrained(POTION, force_download=False)
        classifier = StaticModelForClassification.from_static_model(model=encoder)
        labels = np.asarray(labels).tolist()
        classifier.fit(list(texts), labels, device="cpu", random_seed=self.random_state or 0)
        self.pipeline = classifier.to_pipeline()
        return self

    def predict(self, texts: list[str]) -> np.ndarray:
        return self.pipeline.predict(list(texts))

    def predict_proba(self, texts: list[str]) -> np.ndarray:
        return self.pipeline.predict_proba(list(texts))


class FastText(BaseEstimator):
    """Supervised fastText with word bigrams.

    Parameters
    ----------
    pre_tokenize : bool
        Split texts with sk_textcnn's pre-tokenizer, which fastText needs for its best accuracy.
        Otherwise split on whitespace, as fastText itself does; timings use that form.
    char_ngrams : bool
        Add each word's character 2- to 5-grams, as in the character SVM.
    loss : {"softmax", "hs"}
        ``"hs"`` is the hierarchical softmax, whose cost is logarithmic in the class count.
    """

    def __init__(
        self, pre_tokenize: bool = False, char_ngrams: bool = False, loss: str = "softmax"
    ) -> None:
        self.pre_tokenize = pre_tokenize
        self.char_ngrams = char_ngrams
        self.loss = loss

    def fit(self, texts: list[str], labels: list[str]) -> Self:
        import fasttext

        # With more threads, fastText leaves most of its input matrix at zero.
        params = {"wordNgrams": 2, "epoch": 25, "lr": 0.5, "thread": 1, "loss": self.loss}
        if self.char_ngrams:  # Each update is averaged over more embeddings, so train for longer.
            params |= {"minn": 2, "maxn": 5, "epoch": 50, "lr": 1.0}
        texts = self.preprocess_texts(texts)
        order = np.random.default_rng(0).permutation(len(texts))
        lines = (f"__label__{labels[index]} {texts[index]}\n" for index in order)
        with TemporaryDirectory() as directory:
            path = Path(directory, "train")
            path.write_text("".join(lines), "utf-8")
            self.model = fasttext.train_supervised(str(path), verbose=0, **params)
        return self

    def predict(self, texts: list[str]) -> np.ndarray:
        labels, _ = self.model.predict(self.preprocess_texts(texts))
        return np.array([label.removeprefix("__label__") for (label,) in labels])

    def preprocess_texts(self, texts: list[str]) -> list[str]:
        split_text = PreTokenizer() if self.pre_tokenize else str.split
        return [" ".join(split_text(text)) for text in texts]
