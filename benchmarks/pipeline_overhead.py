"""A Pipeline's time and memory relative to raw-text input, on corpora with one very long text.

python benchmarks/pipeline_overhead.py [--grid-search]

Each form fits and predicts in a separate process. Linux only.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from baselines import make_textcnn
from corpora import load_split, make_long_documents
from sklearn.model_selection import GridSearchCV
from timing import get_peak_megabytes, time_median

from sk_textcnn import TextCNNClassifier, load_sample

OOV_WORD_COUNT, OOV_WORD_LENGTH = 100_000, 12
Dataset = tuple[list[str], list, list[str]]  # Training texts, training labels, test texts.


def load_skewed_corpus() -> Dataset:
    """Return 10,000 texts of 300 words, of which the first has 40,000 words instead."""
    corpus = make_long_documents(10_000, 300)
    texts = [" ".join(" ".join(corpus.texts[:200]).split()[:40_000]), *corpus.texts[1:]]
    return texts, list(corpus.labels), texts


def load_r8_with_oov_text() -> Dataset:
    """Return R8, with one text of random words added to each of its two splits."""
    training_texts, labels, test_texts, _ = load_split("r8")
    shape = 2, OOV_WORD_COUNT, OOV_WORD_LENGTH + 1
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, shape, np.uint8)
    letters[..., -1] = ord(" ")
    training_text, test_text = (text.tobytes().decode() for text in letters)
    return [*training_texts, training_text], [*labels, labels[0]], [*test_texts, test_text]


DATASETS = {"skewed lengths": load_skewed_corpus, "R8 + OOV text": load_r8_with_oov_text}
FORMS = {"raw texts": TextCNNClassifier, "Pipeline": make_textcnn}


def measure_form(dataset: str, form: str) -> tuple[np.ndarray, np.ndarray]:
    """Return (fit seconds, predict seconds, peak megabytes), and the predictions."""
    texts, labels, test_texts = DATASETS[dataset]()
    model = FORMS[form](max_epochs=1, random_state=0)
    model.fit(*load_sample())  # Loads the kernels.
    fit_seconds = time_median(partial(model.fit, texts, labels), 3)
    predict_seconds = time_median(partial(model.predict, test_texts), 9)
    return np.array([fit_seconds, predict_seconds, get_peak_megabytes()]), model.predict(test_texts)


def compare_forms(dataset: str) -> None:
    results = []
    for form in FORMS:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            results.append(pool.submit(measure_form, dataset, form).result())
        fit, predict, peak = results[-1][0]
        print(f"{dataset}, {form}: fit {fit:.2f} s, predict {predict:.3f} s, peak {peak:,.0f} MB")
    (raw_costs, expected), (pipeline_costs, predictions) = results
    fit, predict, peak = pipeline_costs / raw_costs
    print(
        f"{dataset}, Pipeline / raw texts: fit {fit:.2f}, predict {predict:.2f}, "
        f"peak {peak:.2f}; {np.mean(predictions == expected):.2%} of predictions are equal"
    )


def run_grid_search() -> None:
    texts, labels, test_texts = load_r8_with_oov_text()
    pipeline, grid = make_textcnn(max_epochs=1, random_state=0), {"cnn__dropout": [0.2, 0.5]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(texts, labels)
    expected = TextCNNClassifier(**search.best_estimator_["cnn"].get_params()).fit(texts, labels)
    agreement = np.mean(search.predict(test_texts) == expected.predict(test_texts))
    print(f"GridSearchCV: {agreement:.2%} of predictions equal those from raw texts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid-search", action="store_true", help="run GridSearchCV instead")
    if parser.parse_args().grid_search:
        run_grid_search()
    else:
        for name in DATASETS:
            compare_forms(name)


if __name__ == "__main__":
    main()
