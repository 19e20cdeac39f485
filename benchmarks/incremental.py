"""Incremental learning: memory, and accuracy after label shift, new classes, words and corrections.

python benchmarks/incremental.py [memory] [accuracy] [one-class] [new-classes] [new-word] [updates]
python benchmarks/incremental.py new-classes --datasets trec thucnews
"""

import argparse
import copy
import warnings
from time import perf_counter

import numpy as np
from corpora import CORPORA, make_texts, make_words
from timing import get_resident_megabytes

from sk_textcnn import TextCNNClassifier, Tokenizer

N_BATCHES, BATCH_SIZE = 100, 10_000


def report_memory() -> None:
    words = make_words(50_000)
    seeds = range(N_BATCHES)
    all_texts = (text for seed in seeds for text in make_texts(words, BATCH_SIZE, seed=seed)[0])
    model = TextCNNClassifier(tokenizer=Tokenizer().fit(all_texts))
    start = perf_counter()
    for batch_count, seed in enumerate(seeds, 1):
        model.partial_fit(*make_texts(words, BATCH_SIZE, seed=seed), classes=[0, 1])
        if batch_count in (1, 3, 10, 30, 60, 100):
            print(
                f"{batch_count * BATCH_SIZE:>9,} samples: {get_resident_megabytes():,.0f} MB, "
                f"{perf_counter() - start:.0f} s",
                flush=True,
            )


def load_shuffled(dataset: str) -> tuple[np.ndarray, ...]:
    """Return the shuffled training texts and labels, then the test texts and labels."""
    corpus = CORPORA[dataset]()
    train, test = corpus.get_splits()[0]
    train = np.random.default_rng(0).permutation(train)
    return corpus.texts[train], corpus.labels[train], corpus.texts[test], corpus.labels[test]


def fit_model(X: np.ndarray, y: np.ndarray) -> TextCNNClassifier:
    return TextCNNClassifier(random_state=0).fit(X, y)


def fit_warm_start(model: TextCNNClassifier, X: np.ndarray, y: np.ndarray) -> TextCNNClassifier:
    return copy.deepcopy(model).set_params(warm_start=True).fit(X, y)


def format_score(model: TextCNNClassifier, X: np.ndarray, y: np.ndarray) -> str:
    """Return the accuracy in percent, and the mean confidence minus the accuracy."""
    accuracy = model.score(X, y)
    return f"{100 * accuracy:.1f} ({model.predict_proba(X).max(axis=1).mean() - accuracy:+.2f})"


def report_accuracy(dataset: str) -> None:
    """Compare fit with as many epochs of partial_fit over ten batches."""
    X, y, *test = load_shuffled(dataset)
    reference = fit_model(X, y)
    print(f"  fit, {reference.n_iter_} epochs: {format_score(reference, *test)}")
    shuffled, by_label = np.arange(len(y)), y.argsort(kind="stable")
    for name, tokenizer, order in [
        ("vocabulary of all samples", reference.tokenizer_, shuffled),
        ("vocabulary of the first batch", None, shuffled),
        ("sorted by label", reference.tokenizer_, by_label),
    ]:
        model = TextCNNClassifier(tokenizer=tokenizer, random_state=0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for batch in np.array_split(order, 10) * reference.n_iter_:
                model.partial_fit(X[batch], y[batch], reference.classes_)
        print(f"  partial_fit, {name}: {format_score(model, *test)}, {len(caught)} warnings")


def report_one_class(dataset: str) -> None:
    """Fit on up to 4,000 samples, then warm-start on up to 1,000 of the largest class."""
    X, y, *test = load_shuffled(dataset)
    classes, counts = np.unique(y, return_counts=True)
    old = np.arange(min(4000, len(y) // 2))
    new = len(old) + np.flatnonzero(y[len(old) :] == classes[counts.argmax()])[:1000]
    base = fit_model(X[old], y[old])
    print(f"  {len(old):,} samples: {format_score(base, *test)}")
    print(
        f"  warm start on {len(new):,}: {format_score(fit_warm_start(base, X[new], y[new]), *test)}"
    )
    print(f"  refit: {format_score(fit_model(X[np.r_[old, new]], y[np.r_[old, new]]), *test)}")


def report_new_classes(dataset: str) -> None:
    """Warm-start on a random eleventh of the classes alone. Scores are means of three draws."""
    X, y, X_test, y_test = load_shuffled(dataset)
    classes, refit, scores = np.unique(y), fit_model(X, y), []
    for seed in range(3):
        new_classes = np.random.default_rng(seed).permutation(classes)[: max(len(classes) // 11, 1)]
        is_new, is_new_test = np.isin(y, new_classes), np.isin(y_test, new_classes)
        base = fit_model(X[~is_new], y[~is_new])
        models = base, fit_warm_start(base, X[is_new], y[is_new]), refit
        is_correct = np.array([model.predict(X_test) == y_test for model in models])
        scores.append([is_correct[:, mask].mean(axis=1) for mask in (~is_new_test, is_new_test)])
    for name, row in zip(["old", "new"], 100 * np.mean(scores, axis=0), strict=True):
        print(f"  {name} classes: before {row[0]:.1f}, warm start {row[1]:.1f}, refit {row[2]:.1f}")


def report_new_word(dataset: str) -> None:
    """Warm-start on 500 samples, of which 60 have a new word and the first sample's label."""
    X, y, X_test, y_test = load_shuffled(dataset)
    base = fit_model(X[500:], y[500:])
    X[:60], y[:60] = X[:60] + " zorblax", y[0]
    model = fit_warm_start(base, X[:500], y[:500])
    print(f"  the word decides {np.mean(model.predict(X_test + ' zorblax') == y[0]):.1%} of texts")
    print(
        f"  others: {format_score(base, X_test, y_test)} to {format_score(model, X_test, y_test)}"
    )


def report_updates(dataset: str) -> None:
    """Ten corrections, 300 batches of one sample, and six passes over the same samples."""
    X, y, *test = load_shuffled(dataset)
    base = fit_model(X[500:], y[500:])
    print(f"  fit: {format_score(base, *test)}")
    errors = np.flatnonzero(base.predict(X[:500]) != y[:500])[:10]
    model = fit_warm_start(base, X[errors], y[errors])
    n_learned = np.sum(model.predict(X[errors]) == y[errors])
    print(f"  {n_learned} of {len(errors)} corrections learned: {format_score(model, *test)}")
    for index in range(300):
        base.partial_fit(X[index : index + 1], y[index : index + 1])
    print(f"  300 single samples: {format_score(base, *test)}")
    model = TextCNNClassifier(random_state=0)
    for _ in range(6):
        model.partial_fit(X, y, np.unique(y))
    print(f"  six passes: {format_score(model, *test)}")


BENCHMARKS = {  # Each with its default corpora.
    "accuracy": (report_accuracy, ["banking77"]),
    "one-class": (report_one_class, ["mr", "trec", "subj", "kinyarwanda"]),
    "new-classes": (report_new_classes, ["banking77"]),
    "new-word": (report_new_word, ["mr", "trec", "banking77"]),
    "updates": (report_updates, ["mr", "trec", "banking77"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = ["memory", *BENCHMARKS]
    parser.add_argument("benchmarks", nargs="*", choices=names, help="default: all")
    parser.add_argument("--datasets", nargs="+", choices=CORPORA)
    arguments = parser.parse_args()
    for name in arguments.benchmarks or names:
        if name == "memory":
            report_memory()
            continue
        report, datasets = BENCHMARKS[name]
        for dataset in arguments.datasets or datasets:
            print(f"{name}, {dataset}", flush=True)
            report(dataset)


if __name__ == "__main__":
    main()
