"""Accuracy under the protocol of Kim (2014), next to his Table 2.

python benchmarks/paper_accuracy.py --vectors FILE [--models rand static] [--datasets mr trec]

Each fold's result is cached, so an interrupted run resumes. Delete the cache to start over.
"""

import argparse
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from corpora import CORPORA, Corpus, Split
from result_cache import RESULTS_DIRECTORY, get_or_compute
from tqdm import tqdm

from sk_textcnn import TextCNNClassifier, Tokenizer

DATASETS = ("mr", "sst1-phrases", "sst2-phrases", "subj", "trec", "cr", "mpqa")
PUBLISHED_ACCURACY = {
    "rand": (76.1, 45.0, 82.7, 89.6, 91.2, 79.8, 83.4),
    "static": (81.0, 45.5, 86.8, 93.0, 92.8, 84.7, 89.6),
    "non-static": (81.5, 48.0, 87.2, 93.4, 93.6, 84.3, 89.5),
    "multichannel": (81.1, 47.4, 88.1, 93.2, 92.2, 85.0, 89.4),
}
MODELS = [*PUBLISHED_ACCURACY, "defaults"]
N_TREC_SEEDS = 5  # TREC's test set has only 500 samples.


@cache
def load_dataset(dataset: str) -> tuple[Corpus, list[Split]]:
    corpus = CORPORA[dataset]()
    return corpus, corpus.get_splits(10) * (N_TREC_SEEDS if dataset == "trec" else 1)


def score_run(model: str, dataset: str, run: int, vectors: str | None) -> dict[str, float]:
    """Score ``model`` on split number ``run``, which is also the seed."""
    corpus, splits = load_dataset(dataset)
    X, y = corpus.texts, corpus.labels
    train, test = splits[run]
    if model == "defaults":
        classifier = TextCNNClassifier(tokenizer=Tokenizer(vectors=vectors), random_state=run)
    else:
        # As in the paper, the vocabulary includes the test words and TREC is not lowercased.
        vectors = None if model == "rand" else vectors
        X = Tokenizer(lowercase=dataset != "trec", vectors=vectors, max_vectors=0).fit_transform(X)
        classifier = TextCNNClassifier.kim2014(model, random_state=run)
    dev = corpus.dev_indices
    validation_data = {} if dev is None else {"X_val": X[dev], "y_val": y[dev]}
    classifier.fit(X[train], y[train], **validation_data)
    return {"accuracy": 100 * classifier.score(X[test], y[test])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vectors", help="embeddings, as in Tokenizer(vectors=...)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=DATASETS)
    parser.add_argument("--cache", type=Path, default=RESULTS_DIRECTORY / "paper_accuracy.jsonl")
    args = parser.parse_args()
    if args.vectors is None and args.models != ["rand"]:
        parser.error(f"--models {' '.join(args.models)} requires --vectors; only rand does not")

    runs = [
        {"model": model, "dataset": dataset, "run": run}
        for model, dataset in product(args.models, args.datasets)
        for run in range(len(load_dataset(dataset)[1]))
    ]
    results = pd.DataFrame(
        get_or_compute(
            args.cache,
            run | {"vectors": None if run["model"] == "rand" else Path(args.vectors).name},
            partial(score_run, **run, vectors=args.vectors),
        )
        for run in tqdm(runs, disable=None)
    )
    measured = results.pivot_table("accuracy", "model", "dataset", sort=False)
    published = pd.DataFrame.from_dict(PUBLISHED_ACCURACY, orient="index", columns=DATASETS)
    table = pd.concat({"measured": measured, "published": published[measured.columns]})
    table = table.swaplevel().loc[args.models]
    print(table.assign(mean=np.mean(table, axis=1)).to_string(float_format="%.1f"))


if __name__ == "__main__":
    main()
