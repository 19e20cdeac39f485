"""Mean accuracy against prediction throughput on seven English corpora, as a plot.

python benchmarks/accuracy_vs_speed.py [--plot docs/speed.png]

Run it on an idle machine.
"""

import argparse
from functools import partial

import numpy as np
from baselines import (
    MINILM,
    MPNET,
    FastText,
    Model2Vec,
    make_sentence_classifier,
    make_textcnn,
    make_tfidf_classifier,
)
from corpora import CORPORA, load_split
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator
from timing import time_call, time_median

from sk_textcnn import load_sample, make_baseline

DATASETS = ("mr", "sst2", "trec", "cr", "subj", "mpqa", "banking77")
LABEL_OFFSETS = {"TF-IDF + LR": (0, -13), "TextCNN": (0, -13), "fastText": (27, -4)}  # In points.
N_TIMED_TEXTS = 200  # For the sentence transformers.


def measure_estimator(model: BaseEstimator, dataset: str) -> tuple[float, float]:
    """Return the accuracy, and the prediction time per text in seconds."""
    X, y, X_test, y_test = load_split(dataset)
    accuracy = 100 * np.mean(model.fit(X, y).predict(X_test) == y_test)
    predict = model.predict
    if isinstance(model, FastText):  # Its pre-tokenization is not timed.
        predict, X_test = model.model.predict, model.preprocess_texts(X_test)
    return accuracy, time_median(partial(predict, X_test), 7) / len(X_test)


def measure_sentence_transformer(model_name: str, dataset: str) -> tuple[float, float]:
    """Return the accuracy, and the encoding time per text in seconds."""
    corpus = CORPORA[dataset]()
    train, test = corpus.get_splits()[0]
    cached_encoder, classifier = make_sentence_classifier(model_name, use_cache=True)
    X, y = cached_encoder.transform(corpus.texts), corpus.labels
    accuracy = 100 * classifier.fit(X[train], y[train]).score(X[test], y[test])
    encode = make_sentence_classifier(model_name)[0].transform
    texts = corpus.texts[test][:N_TIMED_TEXTS]
    encode(texts[:1])  # Loads the model.
    return accuracy, time_call(partial(encode, texts)) / len(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="speed.png", help="path of the output image")
    args = parser.parse_args()
    make_textcnn().fit(*load_sample()).predict(["a"])  # Loads the kernels and jieba.
    models = {
        "TextCNN": make_textcnn(random_state=0),
        'TextCNN, "english"': make_textcnn("english", random_state=0),
        "TF-IDF + LR": make_tfidf_classifier(),
        "SVM": make_baseline("svm"),
        "Character SVM": make_baseline("char-svm"),
        "fastText": FastText(pre_tokenize=True),
        "model2vec": Model2Vec(),
        "MiniLM + LR": MINILM,
        "mpnet + LR": MPNET,
    }
    axes = Figure(figsize=(7, 3.8), layout="constrained").subplots()
    for name, model in models.items():
        measure = measure_sentence_transformer if isinstance(model, str) else measure_estimator
        accuracies, times = np.transpose([measure(model, dataset) for dataset in DATASETS])
        accuracy, throughput = accuracies.mean(), 1 / times.mean()
        print(f"{name}: accuracy {accuracy:.1f} {accuracies.round(1)}, {throughput:,.0f} texts/s")
        axes.plot(throughput, accuracy, "o", color="C0" if "CNN" in name else "gray")
        offset = LABEL_OFFSETS.get(name, (0, 7))
        axes.annotate(name, (throughput, accuracy), offset, textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Raw texts per second, on two cores")
    axes.set(ylabel="Mean accuracy on seven English corpora, %")
    axes.margins(0.16)
    axes.figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
