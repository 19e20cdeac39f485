"""Time and memory as the sample count and vocabulary grow, on synthetic texts.

python benchmarks/scaling.py growth
python benchmarks/scaling.py classes
python benchmarks/scaling.py features --samples 100
python benchmarks/scaling.py features --samples 1000000

"growth" measures epoch time and peak memory (Linux only). "classes" compares fits on 5,000 classes
with fastText's hierarchical softmax. "features" times every feature once, with one-epoch fits, and
each command's cold start. Features with a large output per sample get at most 100,000 samples.
"""

import argparse
import os
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from baselines import FastText, make_textcnn
from corpora import make_texts, make_words
from sklearn.base import clone
from timing import get_peak_megabytes, time_call

from sk_textcnn import (
    TextCNNClassifier,
    Tokenizer,
    compare,
    explain,
    load,
    load_sample,
    make_baseline,
    save,
)

MILLION = 1_000_000
MAX_SUBSET_SIZE = 100_000
N_VECTORS = 200_000


def time_epoch(n_samples: int, n_words: int) -> float:
    """Return the median epoch time. The batch size is fixed so that steps are comparable."""
    words = make_words(n_words)
    texts, y = make_texts(words, n_samples)
    ids = Tokenizer().fit([*texts, *words]).transform(texts)
    model = TextCNNClassifier(max_epochs=3, batch_size=32, calibrate=False).fit(ids, y)
    return median(model.history_[:, "dur"])


def report_large_fit() -> None:
    seconds = time_call(partial(make_textcnn().fit, *make_texts(make_words(100_000), MILLION)))
    print(f"Default fit, 1,000,000 samples: {seconds:.0f} s, peak {get_peak_megabytes():,.0f} MB")


def save_large_model(path: str) -> None:
    words = make_words(N_VECTORS)
    matrix = np.random.default_rng(0).standard_normal((len(words), 300), np.float32)
    tokenizer = Tokenizer(vectors=dict(zip(words, matrix, strict=True)), max_vectors=None)
    save(TextCNNClassifier(tokenizer=tokenizer, max_epochs=1).fit(*make_texts(words, 10_000)), path)


def report_large_prediction(path: str) -> None:
    model = load(path)
    texts, _ = make_texts(make_words(N_VECTORS), MILLION, seed=1)
    seconds = time_call(partial(model.predict, texts))
    print(
        f"Prediction, 1,000,000 samples, {N_VECTORS:,} vectors: {seconds:.1f} s, "
        f"peak {get_peak_megabytes():,.0f} MB"
    )
    for batch in (texts[: MILLION // 5], texts):
        tracemalloc.start()
        predictions = model.predict(batch)
        working_bytes = tracemalloc.get_traced_memory()[1] - predictions.nbytes
        tracemalloc.stop()
        print(f"  working memory for {len(batch):,} samples: {working_bytes / 1e6:.0f} MB")


def report_growth() -> None:
    time_epoch(100, 100)  # Loads the kernels.
    base_time = time_epoch(10_000, 20_000)
    print(f"10x the samples: {time_epoch(100_000, 20_000) / base_time:.1f}x the epoch time")
    ratio = time_epoch(10_000, 200_000) / base_time
    print(f"10x the vocabulary: {ratio:.2f}x the step time", flush=True)
    # Each task runs in a new process, so that its peak memory is measured separately.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with TemporaryDirectory() as directory, pool:
        pool.submit(save_large_model, f"{directory}/model").result()
        pool.submit(report_large_prediction, f"{directory}/model").result()
        pool.submit(report_large_fit).result()


def report_many_classes(n_classes: int = 5000, samples_per_class: int = 3) -> None:
    """Compare on one thread. Each text is Zipf-distributed words and its class keyword."""
    words, n_train = make_words(50_000 + n_classes), n_classes * samples_per_class
    texts, _ = make_texts(words[n_classes:], n_train + n_classes)
    classes = np.arange(len(texts)) % n_classes
    texts = [f"{text} {keyword}" for text, keyword in zip(texts, words[classes], strict=True)]
    labels = classes.astype(str)
    models = {
        "sk_textcnn": TextCNNClassifier(n_jobs=1, random_state=0),
        "sk_textcnn, 2 epochs": TextCNNClassifier(max_epochs=2, n_jobs=1, random_state=0),
        "fastText, hierarchical softmax": FastText(loss="hs"),
    }
    for name, model in models.items():
        fit_seconds = time_call(partial(model.fit, texts[:n_train], labels[:n_train]))
        model.predict(texts[:n_train])  # Fills the caches.
        predict_seconds = time_call(partial(model.predict, texts[n_train:]))
        accuracy = np.mean(model.predict(texts[n_train:]) == labels[n_train:])
        print(
            f"{name:32}fit {fit_seconds:6.1f} s, predict "
            f"{1e6 * predict_seconds / n_classes:5.1f} µs/sample, accuracy {accuracy:.1%}",
            flush=True,
        )


def report_time(name: str, n_samples: int, function: Callable, *arguments, **options) -> None:
    seconds = time_call(partial(function, *arguments, **options))
    microseconds = 1e6 * seconds / n_samples
    print(
        f"{name:32}{n_samples:>10,} samples{seconds:9.3f} s{microseconds:12,.1f} µs/sample",
        flush=True,
    )


def report_features(n_samples: int, n_train: int, directory: str) -> None:
    """Time the Python API, and write ``model`` and ``samples.csv`` to ``directory``."""
    words = make_words(50_000)
    texts, y = make_texts(words, n_samples, n_classes=5000)
    tokenizer = Tokenizer()
    report_time("Tokenizer.fit", n_samples, tokenizer.fit, texts)
    report_time("Tokenizer.transform", n_samples, tokenizer.transform, texts)

    make_classifier = partial(TextCNNClassifier, max_epochs=1)
    vectors = dict(zip(words, np.random.default_rng(0).normal(size=(len(words), 300)), strict=True))
    model, y_binary = make_classifier(), y % 2
    cases = {
        "defaults": (model, y_binary),
        "no subwords": (make_classifier(subwords=False), y_binary),
    }
    for variant in ("static", "non-static", "multichannel"):
        classifier = make_classifier(variant=variant, tokenizer=Tokenizer(vectors=vectors))
        cases[variant] = classifier, y_binary
    cases["77 classes"] = make_classifier(), y % 77
    cases["5,000 classes"] = make_classifier(), y
    cases["50 labels"] = make_classifier(), y[:, None] % np.arange(2, 52) == 0
    X_train, y_train = texts[:n_train], y_binary[:n_train]
    for name, (classifier, labels) in cases.items():
        report_time(f"fit, {name}", n_train, classifier.fit, X_train, labels[:n_train])
        report_time(f"predict, {name}", n_samples, classifier.predict, texts)

    short_texts, _ = make_texts(words, 83_300, seed=1)  # 12 words each, on average.
    long_texts = [" ".join(short_texts[start::100]) for start in range(100)]
    long_text_model = make_classifier()
    report_time("fit, 10,000-word texts", 100, long_text_model.fit, long_texts, y_binary[:100])
    report_time("predict, 10,000-word texts", 100, long_text_model.predict, long_texts)
    report_time("explain, 10,000-word texts", 100, explain, long_text_model, long_texts)

    subset = texts[:MAX_SUBSET_SIZE]
    report_time("partial_fit", n_train, clone(model).partial_fit, X_train, y_train, [0, 1])
    report_time("embed", len(subset), model.embed, subset)
    report_time("explain", len(subset), explain, model, subset)
    report_time("save", n_train, save, model, f"{directory}/model")
    report_time("load", n_train, load, f"{directory}/model")
    models = {"textcnn": make_classifier(), "svm": make_baseline("svm")}
    report_time("compare, 2 folds", n_train, compare, X_train, y_train, models, cv=2)
    pd.DataFrame({"text": texts, "label": y_binary}).to_csv(f"{directory}/samples.csv", index=False)


def report_cold_starts(n_samples: int, directory: str) -> None:
    def run_python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, check=True)

    for name in ("Predictor", "TextCNNClassifier"):
        report_time(f"import {name}", 1, run_python, "-c", f"from sk_textcnn import {name}")
    commands = {
        "--help": "--help",
        "predict": "predict model samples.csv",
        "predict --explain": "predict model samples.csv --explain",
        "evaluate": "evaluate model samples.csv",
    }
    if n_samples <= MAX_SUBSET_SIZE:
        commands |= {"train": "train samples.csv --output model", "compare": "compare samples.csv"}
    for name, command in commands.items():
        arguments = "-m", "sk_textcnn", *command.split()
        report_time(f"sk-textcnn {name}", n_samples, run_python, *arguments)

    os.environ["NUMBA_CACHE_DIR"] = directory
    code = "import sk_textcnn as s; s.TextCNNClassifier().fit(*s.load_sample()).predict(['a'])"
    cold_time, warm_time = (time_call(partial(run_python, "-c", code)) for _ in range(2))
    print(f"JIT compilation, once after installation: {cold_time - warm_time:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=["growth", "classes", "features"])
    parser.add_argument("--samples", type=int, default=100, help="sample count for 'features'")
    parser.add_argument("--train-samples", type=int, help="fit on only this many of the samples")
    args = parser.parse_args()
    if args.benchmark == "growth":
        report_growth()
        return
    TextCNNClassifier().fit(*load_sample()).predict(["a"])  # Loads the kernels.
    if args.benchmark == "classes":
        report_many_classes()
        return
    with TemporaryDirectory() as directory:
        report_features(args.samples, args.train_samples or args.samples, directory)
        report_cold_starts(args.samples, directory)


if __name__ == "__main__":
    main()
