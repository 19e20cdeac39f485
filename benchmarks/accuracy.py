"""Accuracy and expected calibration error (ECE) against the baselines, on public corpora.

python benchmarks/accuracy.py [--vectors FILE] [--samples 500] [--seeds 2] [--models textcnn svm]
python benchmarks/accuracy.py --oov
python benchmarks/accuracy.py --all-folds --datasets nlupp [--vectors english]
python benchmarks/accuracy.py --out-of-scope [--vectors english] [--seeds 8]

The first two forms score one split of each corpus, and cache each result so that an interrupted
run resumes. Choose defaults with --validation, which scores 25% of the training split and never
reads the test split.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from baselines import MINILM, FastText, Model2Vec, make_sentence_classifier, make_textcnn
from corpora import CHINESE_CORPORA, CORPORA, add_typos, load_hint3
from result_cache import RESULTS_DIRECTORY, get_or_compute
from sklearn.base import BaseEstimator
from sklearn.model_selection import train_test_split
from tqdm import tqdm

from sk_textcnn import compare, make_baseline
from sk_textcnn.cli.compare import format_scores
from sk_textcnn.estimators.baselines import BASELINES
from sk_textcnn.tools.comparison import clone_with_seed
from sk_textcnn.tools.evaluation import compute_calibration_error

SHORT_TEXT = ("mr", "sst2", "trec", "cr", "subj", "mpqa", "banking77", "thucnews", "waimai")
LONG_TEXT = ("r8", "csldcp")  # Excluded from the mean.
HIGH_OOV_RATE = ("names", "amharic", "kinyarwanda", "curekart", "powerplay11", "typos")
IN_SCOPE_REJECTION_RATE = 0.05


def make_models(is_chinese: bool, english_vectors: str | None) -> dict[str, BaseEstimator]:
    language = "chinese" if is_chinese else "english"
    models = {
        "textcnn": make_textcnn(),
        "network": make_textcnn(naive_bayes=False),
        language: make_textcnn(language),
    }
    if english_vectors and not is_chinese:
        models["vectors"] = make_textcnn(english_vectors)
    models |= {kind: make_baseline(kind) for kind in BASELINES}
    models["fasttext"] = FastText(pre_tokenize=True)
    models["char-fasttext"] = FastText(pre_tokenize=True, char_ngrams=True)
    if not is_chinese:
        models["model2vec"] = Model2Vec()
        models["minilm"] = make_sentence_classifier(MINILM, use_cache=True)
    return models


def score_model(
    model: BaseEstimator, dataset: str, seed: int, validation: bool, n_samples: int | None
) -> dict[str, float]:
    """Fit on the first split of ``dataset``, subsampled to ``n_samples``; return the metrics."""
    corpus = CORPORA[dataset]()
    X, y = corpus.texts, corpus.labels
    train, test = corpus.get_splits()[0]
    if validation:
        has_singleton_class = np.unique(y[train], return_counts=True)[1].min() == 1
        strata = None if has_singleton_class else y[train]
        train, test = train_test_split(train, test_size=0.25, stratify=strata, random_state=1)
    if n_samples:
        train, _ = train_test_split(
            train, train_size=n_samples, stratify=y[train], random_state=seed
        )
    model = clone_with_seed(model, seed).fit(X[train], y[train])
    X_test = add_typos(X[test]) if corpus.has_typos else X[test]
    is_correct = model.predict(X_test) == y[test]
    metrics = {"accuracy": 100 * is_correct.mean()}
    if hasattr(model, "predict_proba"):
        metrics["ece"] = compute_calibration_error(
            model.predict_proba(X_test).max(axis=1), is_correct
        )
    return metrics


def report_first_split(args: argparse.Namespace) -> None:
    results = []
    for dataset, seed in tqdm(list(product(args.datasets, range(args.seeds))), disable=None):
        run = {
            "dataset": dataset,
            "seed": seed,
            "validation": args.validation,
            "n_samples": args.samples,
        }
        for name, model in make_models(dataset in CHINESE_CORPORA, args.vectors).items():
            is_selected = not args.models or name in args.models
            is_stochastic = name == "model2vec" or "cnn" in getattr(model, "named_steps", ())
            depends_on_seed = args.samples or is_stochastic
            if is_selected and (depends_on_seed or seed == 0):
                key = run | {"model": name, "vectors": args.vectors if name == "vectors" else None}
                results.append(get_or_compute(args.cache, key, partial(score_model, model, **run)))

    results = pd.DataFrame(results)
    for metric, n_digits in [("accuracy", 1), ("ece", 3)]:
        if metric not in results:  # None of the selected models has predict_proba.
            continue
        table = results.pivot_table(metric, "model", "dataset", sort=False)
        means = table.drop(columns=list(LONG_TEXT), errors="ignore").mean(axis=1)
        table = table.round(n_digits).assign(mean=means.round(n_digits + 1))
        print(f"\n{metric}\n{table.to_string()}")


def report_all_folds(args: argparse.Namespace) -> None:
    """Run ``compare`` on every split of each corpus. A single split is repeated for each seed."""
    for dataset in args.datasets:
        corpus = CORPORA[dataset]()
        splits = corpus.get_splits(args.folds)
        if len(splits) == 1:
            splits *= args.seeds
        models = {"textcnn": make_textcnn(args.vectors)}
        models |= {kind: make_baseline(kind) for kind in BASELINES}
        scores = compare(corpus.texts, corpus.labels, models, splits)
        print(f"{dataset}: {len(splits)} runs\n\n{format_scores(scores)}")


def measure_rejection(chatbot: str, vectors: str | None, seed: int) -> tuple[float, float]:
    """Return the threshold that rejects 5% of in-scope texts, and its out-of-scope recall."""
    corpus, out_of_scope_texts = load_hint3(chatbot)
    X, y = corpus.texts, corpus.labels
    train, test = corpus.get_splits()[0]
    model = make_textcnn(vectors, random_state=seed).fit(X[train], y[train])
    threshold = np.quantile(model.predict_proba(X[test]).max(axis=1), IN_SCOPE_REJECTION_RATE)
    return threshold, np.mean(model.predict_proba(out_of_scope_texts).max(axis=1) < threshold)


def report_out_of_scope(args: argparse.Namespace) -> None:
    for chatbot in ("curekart", "powerplay11"):
        runs = [measure_rejection(chatbot, args.vectors, seed) for seed in range(args.seeds)]
        threshold, recall = np.mean(runs, axis=0)
        print(f"{chatbot}: threshold {threshold:.2f} rejects {recall:.1%} of out-of-scope texts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_option = parser.add_argument
    add_option("--vectors", help="English embeddings, as in Tokenizer(vectors=...)")
    add_option("--datasets", nargs="+", choices=CORPORA, default=SHORT_TEXT + LONG_TEXT)
    add_option(
        "--oov",
        action="store_const",
        const=HIGH_OOV_RATE,
        dest="datasets",
        help="use the six corpora with many out-of-vocabulary test words",
    )
    add_option("--models", nargs="+", help="score only these models")
    add_option("--samples", type=int, help="subsample the training split to this size")
    add_option("--seeds", type=int, default=2)
    add_option("--validation", action="store_true", help="score 25%% of the training split")
    add_option("--cache", type=Path, default=RESULTS_DIRECTORY / "accuracy.jsonl")
    add_option("--all-folds", action="store_true", help="run compare() on every split instead")
    add_option("--folds", type=int, default=5, help="for --all-folds, if no split is predefined")
    add_option("--out-of-scope", action="store_true", help="measure rejection on HINT3 instead")
    args = parser.parse_args()
    if args.out_of_scope:
        report_out_of_scope(args)
    elif args.all_folds:
        report_all_folds(args)
    else:
        report_first_split(args)


if __name__ == "__main__":
    main()
