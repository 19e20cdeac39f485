"""Throughput and latency from raw texts to labels, against fastText, its Rust port and TF-IDF.

python benchmarks/raw_text_speed.py [--datasets mr banking77 r8 thucnews]
python benchmarks/raw_text_speed.py --unicode

Run it on an idle machine. Each timed sk_textcnn call uses a newly loaded model and texts that it
has not processed. Runs are interleaved, and each figure is a median.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

from baselines import FastText, make_textcnn, make_tfidf_classifier
from corpora import CHINESE_CORPORA, CORPORA, load_split, make_long_documents
from timing import time_interleaved_with_setup

from sk_textcnn import Predictor, load, save
from sk_textcnn.text.scanner import get_code_point_table

DATASETS = ["mr", "banking77", "r8", "thucnews"]
N_REPEATS = 15
N_WARMUP_TEXTS = 2000
N_FIRST_CALL_TEXTS = 2000
N_LATENCY_TEXTS = 1000
N_SUFFIX_REPEATS = 7
# Appended to each MR text. The ASCII word shows what any out-of-vocabulary word costs.
SUFFIXES = {
    "none": "",
    "ASCII word": " zqxvk",
    "ellipsis": "…",
    "sharp s": " Straße",
    "soft hyphen": " won\u00adderful",
    "heart": " ❤\ufe0f",
    "skin tone": " 👍🏽",
    "flag": " 🇩🇪",
    "jamo": " ㅋㅋ",
    "superscript": " 5 m²",
    "NFD": " cafe\u0301",
    "Hindi": " अच्छी फिल्म",
    "Thai": " หนังดีมาก",
}

Predict = Callable[[list[str]], object]


def predict_batch(predict: Predict, texts: list[str]) -> None:
    predict(texts)


def predict_individually(predict: Predict, texts: list[str]) -> None:
    for text in texts:
        predict([text])


def load_predictor(path: str, n_jobs: int) -> Predict:
    return Predictor.load(path, n_jobs=n_jobs).predict


def load_pipeline(path: str, n_jobs: int) -> Predict:
    return load(path).set_params(tok__n_jobs=n_jobs, cnn__n_jobs=n_jobs).predict


def fit_baselines(dataset: str, X: list[str], y: list, path: str) -> dict[str, Predict]:
    """Return each baseline's predict function. The first is the reference for the ratios."""
    import fasttext_new
    import jieba

    if dataset in CHINESE_CORPORA:
        model = make_tfidf_classifier(tokenizer=jieba.lcut, token_pattern=None).fit(X, y)
        return {"jieba, TF-IDF + LR": model.predict}
    model = FastText().fit(X, y).model
    model.save_model(path)
    return {"fasttext-new": fasttext_new.load_model(path).predict, "fastText": model.predict}


def set_up_run(
    load_model: Callable[[], Predict], run_workload: Callable, texts: list[str], warmup_texts: list
) -> Callable[[], None]:
    get_code_point_table.cache_clear()  # A serving process starts with empty normalization tables.
    predict = load_model()
    if warmup_texts:
        predict(warmup_texts)
    return partial(run_workload, predict, texts)


def report_speed(
    title: str,
    loaders: dict[str, Callable[[], Predict]],
    run_workload: Callable[[Predict, list[str]], None],
    texts: list[str],
    warmup_texts: list[str],
) -> None:
    """Time ``run_workload`` on ``texts`` for each loader. Loading and warm-up are not timed."""
    arguments = run_workload, texts, warmup_texts
    setups = {name: partial(set_up_run, loader, *arguments) for name, loader in loaders.items()}
    times = time_interleaved_with_setup(setups, N_REPEATS)
    reference_time = next(iter(times.values()))
    print(title)
    for name, seconds in times.items():
        throughput = len(texts) / seconds
        print(
            f"  {name}: {throughput:,.0f} texts/s, {1e6 / throughput:.1f} µs/text, "
            f"{reference_time / seconds:.2f}x",
            flush=True,
        )


def report_dataset(dataset: str, path: str) -> None:
    X, y, X_test, _ = load_split(dataset)
    # fastText rejects newlines.
    X, X_test = ([text.replace("\n", " ") for text in texts] for texts in (X, X_test))
    save(make_textcnn(random_state=0).fit(X, y), path)
    baselines = fit_baselines(dataset, X, y, f"{path}.bin")
    loaders = {name: lambda predict=predict: predict for name, predict in baselines.items()}
    loaders["Predictor"] = partial(load_predictor, path, 1)
    loaders["Pipeline"] = partial(load_pipeline, path, 1)
    all_loaders = loaders | {
        "Predictor, two threads": partial(load_predictor, path, 2),
        "Pipeline, two threads": partial(load_pipeline, path, 2),
    }
    warmup_texts = X[:N_WARMUP_TEXTS]
    title = f"{dataset}, batch of {len(X_test):,} texts"
    report_speed(title, all_loaders, predict_batch, X_test, warmup_texts)
    title = f"{dataset}, first call after loading"
    report_speed(title, loaders, predict_batch, X_test[:N_FIRST_CALL_TEXTS], [])
    title = f"{dataset}, one text per call"
    report_speed(title, loaders, predict_individually, X_test[:N_LATENCY_TEXTS], warmup_texts)


def fit_unicode_loaders(X: list[str], y: list, path: str) -> dict[str, Callable[[], Predict]]:
    import fasttext_new

    fasttext_new.install_as_fasttext()  # The port trains its own model.
    predict = FastText().fit(X, y).model.predict
    save(make_textcnn(random_state=0).fit(X, y), path)
    return {"fasttext-new": lambda: predict, "Predictor": partial(load_predictor, path, 1)}


def load_documents() -> tuple[list, ...]:
    """Return a split of 400-word documents in which "ss" is "ß" and each ends in "…"."""
    corpus = make_long_documents(n_documents=2000, n_words=400)
    X, y = [text.replace("ss", "ß") + "…" for text in corpus.texts], corpus.labels.tolist()
    return X[::2], y[::2], X[1::2], y[1::2]


def report_suffixes(path: str) -> None:
    X, y, X_test, _ = load_split("mr")
    loaders = fit_unicode_loaders(X, y, path)
    for title, run_workload in [("batch", predict_batch), ("one text", predict_individually)]:
        setups = {}
        for name, suffix in SUFFIXES.items():
            parts = [[text + suffix for text in part] for part in (X_test, X[:N_WARMUP_TEXTS])]
            for model, loader in loaders.items():
                setups[name, model] = partial(set_up_run, loader, run_workload, *parts)
        times = time_interleaved_with_setup(setups, N_SUFFIX_REPEATS)
        print(f"mr with a suffix, {title}: time over plain mr's; rate over fasttext-new's")
        for name in SUFFIXES:
            seconds = times[name, "Predictor"]
            ratios = seconds / times["none", "Predictor"], times[name, "fasttext-new"] / seconds
            print(f"  {name}: {ratios[0]:.2f}x; {ratios[1]:.2f}x", flush=True)


def report_unicode(path: str) -> None:
    for dataset in ("kinyarwanda", "amharic", "documents"):
        X, y, X_test, _ = load_documents() if dataset == "documents" else load_split(dataset)
        loaders, warmup_texts = fit_unicode_loaders(X, y, path), X[:N_WARMUP_TEXTS]
        title = f"{dataset}, batch of {len(X_test):,} texts"
        report_speed(title, loaders, predict_batch, X_test, warmup_texts)
        title = f"{dataset}, one text per call"
        report_speed(title, loaders, predict_individually, X_test[:N_LATENCY_TEXTS], warmup_texts)
    report_suffixes(path)


def main() -> None:
    os.environ["RAYON_NUM_THREADS"] = "1"  # For fasttext-new.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", nargs="+", choices=CORPORA, default=DATASETS)
    parser.add_argument(
        "--unicode", action="store_true", help="time tweets, long documents and MR with suffixes"
    )
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        if args.unicode:
            report_unicode(f"{directory}/model")
        for dataset in [] if args.unicode else args.datasets:
            report_dataset(dataset, f"{directory}/model")


if __name__ == "__main__":
    main()
