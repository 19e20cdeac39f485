"""Agreement between the exported files and the fitted model, in Python and in Node.js.

python benchmarks/export_agreement.py [--datasets mr thucnews] [--vectors]

Run `npm install --ignore-scripts` in tests/node first.
"""

import argparse
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from baselines import make_textcnn
from corpora import CHINESE_CORPORA, CORPORA, add_typos

from sk_textcnn.export.files import TOLERANCE, export_directory
from sk_textcnn.export.tokenizer_json import load_tokenizer

NODE_SCRIPT = Path(__file__).parents[1] / "tests" / "node" / "score.mjs"
BATCH_SIZE = 32


def predict_in_python(directory: str, texts: list[str]) -> np.ndarray:
    import onnxruntime  # The tests also import this module on Python 3.15, where it is missing.

    tokenizer = load_tokenizer(Path(directory, "tokenizer.json").read_text("utf-8"))
    session = onnxruntime.InferenceSession(f"{directory}/model.onnx")
    probabilities = []
    for start in range(0, len(texts), BATCH_SIZE):
        encodings = tokenizer.encode_batch(texts[start : start + BATCH_SIZE])
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        probabilities += session.run(None, {"ids": ids})
    return np.concatenate(probabilities)


def predict_in_node(
    directory: str,
    texts: list[str],
    tokenizer: str = "@huggingface/tokenizers",
    runtime: str = "onnxruntime-node",
) -> np.ndarray:
    """``tokenizer`` and ``runtime`` are names of npm packages."""
    command = ["node", NODE_SCRIPT, directory, tokenizer, runtime]
    return np.array(json.loads(subprocess.check_output(command, input=json.dumps(texts).encode())))


def report_agreement(dataset: str, use_vectors: bool) -> None:
    corpus = CORPORA[dataset]()
    X, y = corpus.texts, corpus.labels
    train, test = corpus.get_splits()[0]
    texts = add_typos(X[test]) if corpus.has_typos else X[test].tolist()
    language = "chinese" if dataset in CHINESE_CORPORA else "english"
    model = make_textcnn(language if use_vectors else None, random_state=0).fit(X[train], y[train])
    expected = model.predict_proba(texts)
    with TemporaryDirectory() as directory:
        export_directory(model, directory)
        for runtime, predict in [("Python", predict_in_python), ("Node.js", predict_in_node)]:
            errors = np.abs(predict(directory, texts) - expected).max(axis=1)
            mismatches = [texts[index] for index in np.flatnonzero(errors > TOLERANCE)]
            n_matches = len(texts) - len(mismatches)
            print(f"{dataset}, {runtime}: {n_matches:,} of {len(texts):,}", *mismatches[:3])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    datasets = [name for name in CORPORA if "phrases" not in name]
    parser.add_argument("--datasets", nargs="+", choices=datasets, default=datasets)
    parser.add_argument("--vectors", action="store_true", help="use 'english' or 'chinese' vectors")
    args = parser.parse_args()
    for dataset in args.datasets:
        report_agreement(dataset, args.vectors)


if __name__ == "__main__":
    main()
