"""Cold start, latency, memory and install size of a saved model, against TF-IDF and fastText.

python benchmarks/serving.py [--models tfidf export]

Each model gets a separate virtual environment with only the packages that it needs. Linux only.
With `export`, the graph also scores 1,000 Banking77 texts, of which one has 500 words.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import joblib
import numpy as np
import tokenizers
from baselines import FastText, make_tfidf_classifier
from corpora import load_split
from timing import time_interleaved

from sk_textcnn import Predictor, TextCNNClassifier, save
from sk_textcnn.export.files import export_directory
from sk_textcnn.export.tokenizer_json import load_tokenizer

PROJECT_DIRECTORY = str(Path(__file__).parents[1])
N_REPEATS = 9
FIRST_PREDICTION_CODE = """
predict(['a fine film'])
print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
"""
LATENCY_CODE = """
import time
texts, start = open('texts.txt', encoding='utf-8').read().splitlines(), time.perf_counter()
for text in texts:
    predict([text])
print((time.perf_counter() - start) / len(texts))
"""
BATCH_MEMORY_CODE = """
import numpy, onnxruntime
def read_status(key):
    return int(open('/proc/self/status').read().split(key)[1].split()[0]) * 1024 / 1e6
session, ids = onnxruntime.InferenceSession('batch/model.onnx'), numpy.load('batch.npy')
before = read_status('VmRSS:')
session.run(None, {'ids': ids})
print(read_status('VmHWM:') - before)
"""

# The arguments of each pip install, and the code that defines the function `predict`.
DEPLOYMENTS = {
    "tfidf": (
        [["scikit-learn"]],
        "import joblib; predict = joblib.load('tfidf.model').predict",
    ),
    "fasttext": (
        [["fasttext"]],
        "import fasttext; predict = fasttext.load_model('fasttext.model').predict",
    ),
    "cnn": (
        [["numpy", "numba", "regex", "safetensors"], ["--no-deps", PROJECT_DIRECTORY]],
        "from sk_textcnn import Predictor; predict = Predictor.load('cnn.model').predict",
    ),
    "export": (
        [["onnxruntime"], ["--no-deps", "tokenizers"]],
        "import numpy, onnxruntime, tokenizers\n"
        "tokenizer = tokenizers.Tokenizer.from_file('export.model/tokenizer.json').compile()\n"
        "session = onnxruntime.InferenceSession('export.model/model.onnx')\n"
        "def predict(texts):\n"
        "    ids = numpy.array([tokenizer.encode(text).ids for text in texts], numpy.int64)\n"
        "    return session.run(None, {'ids': ids})[0].argmax(1)",
    ),
}


def write_models(names: list[str]) -> None:
    texts, labels, test_texts, _ = load_split("mr")
    lines = (" ".join(text.split()) for text in test_texts)
    Path("texts.txt").write_text("\n".join(lines), "utf-8")
    joblib.dump(make_tfidf_classifier().fit(texts, labels), "tfidf.model")
    if "fasttext" in names:
        quantized = FastText().fit(texts, labels).model
        quantized.quantize(cutoff=100_000, qnorm=True)
        quantized.save_model("fasttext.model")
    model = TextCNNClassifier(random_state=0).fit(texts, labels)
    save(model, "cnn.model")
    export_directory(model, "export.model")


def create_environment(name: str) -> float:
    """Install the packages of ``name``, and return their size in megabytes, pip included."""
    subprocess.run([sys.executable, "-m", "venv", f"env-{name}"], check=True)
    for arguments in DEPLOYMENTS[name][0]:
        pip = [f"env-{name}/bin/pip", "install", *arguments]
        subprocess.run(pip, check=True, capture_output=True)
    return sum(path.lstat().st_size for path in Path(f"env-{name}").glob("lib/**/*")) / 1e6


def measure_process(name: str) -> tuple[float, float, float]:
    """Return (seconds to the first prediction, peak megabytes, µs per text) of a new process."""
    code = DEPLOYMENTS[name][1] + FIRST_PREDICTION_CODE + LATENCY_CODE
    start = perf_counter()
    with subprocess.Popen(
        [f"env-{name}/bin/python", "-uc", code], stdout=subprocess.PIPE
    ) as process:
        kibibytes, seconds = int(process.stdout.readline()), perf_counter() - start
        return seconds, kibibytes * 1024 / 1e6, float(process.stdout.readline()) * 1e6


def report_padded_batch() -> None:
    """Print the exported graph's added memory, and its time over Predictor's on one thread."""
    texts, labels, test_texts, _ = load_split("banking77")
    batch = [*test_texts[:999], " ".join(" ".join(test_texts[999:]).split()[:500])]
    model = TextCNNClassifier(random_state=0).fit(texts, labels)
    save(model, "batch.model")
    export_directory(model, "batch")
    predictor = Predictor.load("batch.model", n_jobs=1)
    tokenizer = load_tokenizer(Path("batch/tokenizer.json").read_text("utf-8"))
    import onnxruntime  # The tests also import this module on Python 3.15, where it is missing.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("batch/model.onnx", options)

    def encode_batch() -> np.ndarray:
        return np.array([encoding.ids for encoding in tokenizer.encode_batch(batch)], np.int64)

    ids = encode_batch()
    np.save("batch.npy", ids)
    megabytes = float(subprocess.check_output(["env-export/bin/python", "-c", BATCH_MEMORY_CODE]))
    functions = {
        "Predictor, from the texts": lambda: predictor.predict_proba(batch),
        "graph": lambda: session.run(None, {"ids": ids}),
        f"tokenizers {tokenizers.__version__}, to a padded array": encode_batch,
    }
    seconds = time_interleaved(functions, N_REPEATS)
    print(f"padded batch of shape {ids.shape}: the graph adds {megabytes:.0f} MB")
    for name, duration in seconds.items():
        ratio = duration / seconds["Predictor, from the texts"]
        print(f"  {name}: {duration * 1e3:.1f} ms ({ratio:.1f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=DEPLOYMENTS, default=list(DEPLOYMENTS))
    names = parser.parse_args().models
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        write_models(names)
        sizes = {name: create_environment(name) for name in names}
        first_run, *runs = (
            {name: measure_process(name) for name in names} for _ in range(1 + N_REPEATS)
        )
        latencies = {name: median(run[name][2] for run in runs) for name in names}
        for name in names:
            startup, peak, latency = map(median, zip(*(run[name] for run in runs), strict=True))
            path = Path(f"{name}.model")
            files = [path, *path.glob("*")]
            print(
                f"{name}: start {startup:.2f} s, first start {first_run[name][0]:.2f} s, "
                f"peak {peak:.0f} MB, latency {latency:.0f} µs, installed {sizes[name]:.0f} MB, "
                f"file {sum(file.stat().st_size for file in files) / 1e6:.1f} MB"
            )
        if {"export", "tfidf"} <= set(names):
            print(f"export's latency over tfidf's: {latencies['export'] / latencies['tfidf']:.2f}")
        if "export" in names:
            report_padded_batch()


if __name__ == "__main__":
    main()
