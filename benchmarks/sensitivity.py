"""Hyperparameter sensitivity of the network, one parameter at a time (Zhang and Wallace, 2015).

python benchmarks/sensitivity.py [--vectors FILE] [--plot docs/sensitivity.png]

GridSearchCV cross-validates on the training split only. Each result is cached.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from corpora import CORPORA
from result_cache import RESULTS_DIRECTORY, get_or_compute
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from tqdm import tqdm

from sk_textcnn import TextCNNClassifier, Tokenizer

DATASETS = {"mr": "MR", "trec": "TREC"}
SWEEPS = {
    "filter_sizes": [(1,), (3,), (7,), (1, 2, 3), (3, 3, 3), (3, 4, 5)],
    "n_filters": [16, 32, 64, 128, 256],
    "activation": ["relu", "tanh", "sigmoid", "softplus", "identity", "cube"],
    "pooling": ["max", "k-max", "local-max", "average"],
    "dropout": [0.0, 0.2, 0.5, 0.8],
    "embedding_dropout": [0.0, 0.2, 0.5],
    "label_smoothing": [0.0, 0.1, 0.5],
    "max_norm": [0.5, 1.5, None],
}


@cache
def load_training_ids(dataset: str, vectors: str | None) -> tuple[np.ndarray, np.ndarray]:
    corpus = CORPORA[dataset]()
    train, _ = corpus.get_splits()[0]
    ids = Tokenizer(vectors=vectors, max_vectors=0).fit_transform(corpus.texts[train])
    return ids, corpus.labels[train]


def score_params(dataset: str, vectors: str | None, params: dict, n_folds: int) -> dict[str, float]:
    search = GridSearchCV(
        TextCNNClassifier(naive_bayes=False, random_state=0),
        {name: [value] for name, value in params.items()},
        cv=StratifiedKFold(n_folds, shuffle=True, random_state=0),
        refit=False,
        error_score="raise",
    )
    return {"accuracy": 100 * search.fit(*load_training_ids(dataset, vectors)).best_score_}


def plot_gains(gains: pd.DataFrame, path: Path) -> None:
    figure, grid = plt.subplots(2, 4, figsize=(13, 6), sharey=True, layout="constrained")
    for axes, parameter in zip(grid.flat, SWEEPS, strict=True):
        gains.loc[parameter].plot.bar(ax=axes, title=parameter, rot=30, xlabel="", legend=False)
        axes.axhline(0, color="black", linewidth=0.6)
    grid[0, 0].legend()
    figure.supylabel("Accuracy relative to the defaults (points)")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vectors", help="embeddings, as in Tokenizer(vectors=...)")
    parser.add_argument("--folds", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=RESULTS_DIRECTORY / "sensitivity.png")
    parser.add_argument("--cache", type=Path, default=RESULTS_DIRECTORY / "sensitivity.jsonl")
    args = parser.parse_args()
    defaults = TextCNNClassifier().get_params()

    def get_accuracies(**params: object) -> pd.Series:
        params = {name: value for name, value in params.items() if value != defaults[name]}
        key = {"params": repr(params), "vectors": args.vectors, "folds": args.folds}
        return pd.Series(
            {
                title: get_or_compute(
                    args.cache,
                    key | {"dataset": dataset},
                    partial(score_params, dataset, args.vectors, params, args.folds),
                )["accuracy"]
                for dataset, title in DATASETS.items()
            }
        )

    settings = [(name, value) for name, values in SWEEPS.items() for value in values]
    table = pd.DataFrame(
        {
            (name, str(value)): get_accuracies(**{name: value})
            for name, value in tqdm(settings, disable=None)
        }
    ).T
    print(table.to_string(float_format="%.1f"))
    plot_gains(table - get_accuracies(), args.plot)


if __name__ == "__main__":
    main()
