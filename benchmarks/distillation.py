"""Knowledge distillation: the student's accuracy gain, and the teacher's throughput.

python benchmarks/distillation.py [--teacher all-mpnet-base-v2] [--seeds 3]

The teacher encodes 29,000 texts once, which takes about 15 minutes on one core.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from baselines import MPNET, make_sentence_classifier, make_textcnn
from corpora import CORPORA
from sklearn.model_selection import train_test_split
from timing import time_median

from sk_textcnn import distill
from sk_textcnn.tools.evaluation import compute_calibration_error

N_LABELED_SAMPLES = {"sst2": 500, "trec": 500, "banking77": 770}
N_TIMED_TEXTS = 400


def score_distillation(dataset: str, teacher: str, seed: int) -> dict:
    corpus = CORPORA[dataset]()
    X, y = corpus.texts, corpus.labels
    train, test = corpus.get_splits()[0]
    labeled, unlabeled = train_test_split(
        train, train_size=N_LABELED_SAMPLES[dataset], stratify=y[train], random_state=seed
    )
    encoder, head = make_sentence_classifier(teacher, use_cache=True)
    embeddings = encoder.transform(X)
    soft_labels = head.fit(embeddings[labeled], y[labeled]).predict_proba(embeddings[unlabeled])
    supervised = make_textcnn("english", random_state=seed).fit(X[labeled], y[labeled])
    student = distill(
        supervised, X[labeled], y[labeled], unlabelled=X[unlabeled], teacher=soft_labels
    )
    is_correct = student.predict(X[test]) == y[test]
    result = {
        "dataset": dataset,
        "labeled samples only": 100 * supervised.score(X[test], y[test]),
        "student": 100 * is_correct.mean(),
        "teacher": 100 * head.score(embeddings[test], y[test]),
        "student ECE": compute_calibration_error(
            student.predict_proba(X[test]).max(axis=1), is_correct
        ),
    }
    if seed == 0:
        workloads = {
            "teacher": (make_sentence_classifier(teacher)[0].transform, X[test][:N_TIMED_TEXTS]),
            "student": (student.predict, np.resize(X[test], 20 * N_TIMED_TEXTS)),
        }
        for name, (function, texts) in workloads.items():
            result[f"{name} texts/s"] = len(texts) / time_median(partial(function, texts), 3)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--teacher", default=MPNET, help="name of a sentence transformer")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    results = [
        score_distillation(dataset, args.teacher, seed)
        for dataset in N_LABELED_SAMPLES
        for seed in range(args.seeds)
    ]
    table = pd.DataFrame(results).groupby("dataset", sort=False).mean().T
    print(table.assign(mean=table.mean(axis=1)).to_string(float_format="%.3f"))


if __name__ == "__main__":
    main()
