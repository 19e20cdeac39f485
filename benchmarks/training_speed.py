"""Training time against PyTorch implementations and the linear baselines.

python benchmarks/training_speed.py torch [--datasets mr thucnews long] [--device cuda]
python benchmarks/training_speed.py defaults english grid-search
python benchmarks/training_speed.py vector-file

torch        Kim's architecture in textbook PyTorch, tuned PyTorch, ONNX Runtime and sk_textcnn:
             epoch time, and prediction throughput from token ids.
defaults     A default fit against the SVM.
english      A fit with vectors="english" against the SVM, MiniLM and model2vec, and the size and
             accuracy of its quantized file.
grid-search  GridSearchCV with n_jobs=2 against one thread.
vector-file  Reading 2% of a text embedding file against gensim, which requires Python 3.13.

Run it on an idle machine. Runs are interleaved, and each figure is a median.
"""

import argparse
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from baselines import MINILM, Model2Vec, make_sentence_classifier, make_textcnn
from corpora import CORPORA, load_split, make_long_documents, make_words
from sklearn.model_selection import GridSearchCV
from timing import time_call, time_interleaved, time_median
from torch_baselines import EMBEDDING_DIM, LEARNING_RATE, TextbookCNN, TunedCNN, export_to_onnx

from sk_textcnn import TextCNNClassifier, Tokenizer, load, load_sample, make_baseline, save
from sk_textcnn.vectors import loading

DATASETS = {"mr": CORPORA["mr"], "thucnews": CORPORA["thucnews"], "long": make_long_documents}
PREDICTION_BATCH_SIZES = (10, 50, 200, 1000)
N_EPOCHS = 3


def make_kim_classifier(variant: str, **params: object) -> TextCNNClassifier:
    """Return Kim's architecture with the training settings of the PyTorch baselines."""
    defaults = {"optimizer": "adam", "learning_rate": LEARNING_RATE, "max_epochs": N_EPOCHS}
    return TextCNNClassifier.kim2014(
        variant, max_norm=None, early_stopping=False, **defaults | params
    )


def prepare_epoch(module: TextbookCNN, ids: np.ndarray, y: np.ndarray) -> Callable[[], None]:
    """Warm up ``module``, and return a function that trains it for one epoch."""
    optimizers = module.create_optimizers()
    module.train_epoch(ids[:200], y[:200], optimizers)
    return partial(module.train_epoch, ids, y, optimizers)


def tune_batch_size(predict: Callable, ids: np.ndarray) -> Callable[[], np.ndarray]:
    """Return a function that predicts ``ids`` at the fastest batch size."""
    candidates = {size: partial(predict, ids, size) for size in PREDICTION_BATCH_SIZES}
    times = time_interleaved(candidates, 2)
    return candidates[min(times, key=times.get)]


def report_torch_dataset(dataset: str, device: str, n_repeats: int) -> None:
    corpus, tokenizer = DATASETS[dataset](), Tokenizer()
    ids = tokenizer.fit_transform(corpus.texts)
    int64_ids = ids.astype(np.int64)
    classes, y = np.unique(corpus.labels, return_inverse=True)
    vocabulary_size = len(tokenizer.vocabulary_)
    print(f"\n{dataset}: {len(ids):,} texts, {np.count_nonzero(ids) / len(ids):.0f} tokens each")
    model = make_kim_classifier("rand", device=device)
    tuned = TunedCNN(vocabulary_size, len(classes)).to(device)
    modules = {"tuned torch": tuned}
    if dataset == "mr" or device != "cpu":  # The other corpora would take minutes on a CPU.
        modules["textbook torch"] = TextbookCNN(vocabulary_size, len(classes)).to(device)

    epoch_times: list[float] = []
    fit_name = "sk_textcnn with setup"
    functions = {fit_name: lambda: epoch_times.extend(model.fit(ids, y).history_[:, "dur"])}
    functions |= {name: prepare_epoch(module, int64_ids, y) for name, module in modules.items()}
    times = time_interleaved(functions, n_repeats)
    times[fit_name] /= N_EPOCHS
    for name, seconds in ({"sk_textcnn": median(epoch_times)} | times).items():
        print(f"  epoch, {name}: {seconds:.3f} s, {seconds / median(epoch_times):.2f}x")

    functions = {"tuned torch": tune_batch_size(tuned.predict, int64_ids)}
    if device == "cpu":
        predict_onnx = partial(tuned.predict, compute_logits=export_to_onnx(tuned))
        functions["ONNX Runtime"] = tune_batch_size(predict_onnx, int64_ids)
    copies = (pickle.loads(pickle.dumps(model)) for _ in range(n_repeats))
    first_call_time = median(time_call(partial(copy.predict, ids)) for copy in copies)
    model.predict(ids)
    times = time_interleaved({"sk_textcnn": partial(model.predict, ids), **functions}, n_repeats)
    for name, seconds in (times | {"sk_textcnn, first call": first_call_time}).items():
        throughput, ratio = len(ids) / seconds, seconds / times["sk_textcnn"]
        print(f"  prediction, {name}: {throughput:,.0f} texts/s, {ratio:.1f}x")

    if dataset == "mr":
        embeddings = np.random.default_rng(0).normal(size=(vocabulary_size, EMBEDDING_DIM))
        params = {"embeddings": embeddings, "max_epochs": 1, "device": device}
        functions = {
            variant: partial(make_kim_classifier(variant, **params).fit, ids, y)
            for variant in ("non-static", "multichannel")
        }
        times = time_interleaved(functions, n_repeats)
        print(f"  multichannel / non-static: {times['multichannel'] / times['non-static']:.2f}x")


def report_torch(args: argparse.Namespace) -> None:
    model = make_kim_classifier("rand", device=args.device)
    seconds = time_call(lambda: model.fit([[1], [2]], [0, 1]).predict([[1]]))
    print(f"{torch.get_num_threads()} threads. Compiling or loading kernels: {seconds:.1f} s")
    for dataset in args.datasets:
        report_torch_dataset(dataset, args.device, args.repeats)


def report_defaults(args: argparse.Namespace) -> None:
    for dataset in ("mr", "thucnews"):
        X, y, *_ = load_split(dataset)
        models = {"textcnn": make_textcnn(), "svm": make_baseline("svm")}
        functions = {name: partial(model.fit, X, y) for name, model in models.items()}
        cnn_time, svm_time = time_interleaved(functions, 9).values()
        print(
            f"Default fit on {dataset}: {cnn_time:.2f} s; SVM {svm_time:.2f} s, "
            f"{cnn_time / svm_time:.2f}x"
        )


def report_english(args: argparse.Namespace) -> None:
    X, y, X_test, y_test = load_split("mr")
    model = make_textcnn("english", random_state=0).fit(X, y)
    minilm = make_sentence_classifier(MINILM).fit(*load_sample())

    def fit_uncached() -> None:
        loading._open_hub_model.cache_clear()  # Includes reading the embeddings in the time.
        model.fit(X, y)

    functions = {"svm": partial(make_baseline("svm").fit, X, y), "cnn": partial(model.fit, X, y)}
    svm_time, cnn_time = time_interleaved(functions, 5).values()
    print(
        f"'english' on MR, embeddings in memory: {cnn_time:.2f} s; SVM {svm_time:.2f} s, "
        f"{cnn_time / svm_time:.2f}x"
    )
    cnn_time, minilm_time = time_median(fit_uncached, 3), time_call(partial(minilm.fit, X, y))
    print(
        f"'english' on MR: {cnn_time:.1f} s; MiniLM + LR {minilm_time:.1f} s, "
        f"{cnn_time / minilm_time:.2f}x"
    )
    model2vec = Model2Vec().fit(X[::20], y[::20])  # Downloads the model.
    model2vec_time = time_call(partial(model2vec.fit, X, y))
    print(f"  model2vec {model2vec_time:.1f} s, {cnn_time / model2vec_time:.2f}x")
    with TemporaryDirectory() as directory:
        path = Path(directory, "model")
        for compact in (False, True):
            save(model, path, compact=compact)
            accuracy = 100 * load(path).score(X_test, y_test)
            print(f"  {compact=}: {path.stat().st_size / 1e6:.1f} MB, accuracy {accuracy:.2f}")


def report_grid_search(args: argparse.Namespace) -> None:
    X, y, *_ = load_split("mr")
    grid = {"cnn__dropout": [0.1, 0.3, 0.5], "cnn__activation": ["relu", "tanh"]}
    serial = GridSearchCV(make_textcnn(n_jobs=1), grid, cv=2, refit=False)
    parallel = GridSearchCV(make_textcnn(), grid, cv=2, refit=False, n_jobs=2)
    functions = {"serial": partial(serial.fit, X, y), "parallel": partial(parallel.fit, X, y)}
    cold_time = time_call(functions["parallel"])
    serial_time, parallel_time = time_interleaved(functions, 3).values()
    print(f"12 fits on MR: {serial_time:.1f} s on one thread, {parallel_time:.1f} s at n_jobs=2")
    print(
        f"  {serial_time / parallel_time:.2f}x; {serial_time / cold_time:.2f}x with worker startup"
    )


def report_vector_file(args: argparse.Namespace) -> None:
    from gensim.models import KeyedVectors

    words, rng = make_words(100_000), np.random.default_rng(0)
    rows = [" ".join(f"{value:.4f}" for value in row) for row in rng.normal(0, 0.3, (1000, 300))]
    texts = list(rng.choice(words, len(words) // 50, replace=False))
    lines = (f"{word} {rows[index % len(rows)]}\n" for index, word in enumerate(words))
    with TemporaryDirectory() as directory:
        path = Path(directory, "words.vec")
        path.write_text(f"{len(words)} 300\n" + "".join(lines))

        def read_uncached() -> None:
            path.touch()  # A new modification time invalidates the cache.
            Tokenizer(vectors=path, max_vectors=0).fit(texts)

        seconds = time_median(read_uncached, 5)
        gensim_seconds = time_median(partial(KeyedVectors.load_word2vec_format, path), 3)
    print(
        f"2% of a vector file: {seconds:.2f} s; gensim {gensim_seconds:.1f} s, "
        f"{gensim_seconds / seconds:.0f}x"
    )


BENCHMARKS = {
    "torch": report_torch,
    "defaults": report_defaults,
    "english": report_english,
    "grid-search": report_grid_search,
    "vector-file": report_vector_file,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS, help="default: torch")
    torch_options = parser.add_argument_group("options of the torch benchmark")
    torch_options.add_argument("--datasets", nargs="+", choices=DATASETS, default=DATASETS)
    torch_options.add_argument("--device", default="cpu")
    torch_options.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    for name in args.benchmarks or ["torch"]:
        if name != "torch":  # The torch benchmark times this step itself.
            make_textcnn().fit(*load_sample()).predict(["a"])  # Loads the kernels and jieba.
        BENCHMARKS[name](args)


if __name__ == "__main__":
    main()
