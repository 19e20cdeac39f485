import gc
import os
import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import pytest

from sk_textcnn import TextCNNClassifier, Tokenizer, load, load_sample, save

os.environ["HF_HUB_OFFLINE"] = "1"  # No test may download a model.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would send telemetry.


@pytest.fixture(autouse=True)
def unfreeze_gc():
    """The predict command freezes the garbage collector's objects, which misleads Hypothesis."""
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def texts():
    return tuple(load_sample()[0])


@pytest.fixture(scope="session")
def labels():
    return tuple(load_sample()[1])


@pytest.fixture(scope="session")
def make_cnn():
    """Returns a factory of seeded classifiers that fit the sample in a fraction of a second."""
    return partial(
        TextCNNClassifier,
        embedding_dim=16,
        n_filters=8,
        batch_size=32,
        max_epochs=6,
        learning_rate=0.02,
        random_state=0,
    )


@pytest.fixture(scope="session")
def make_id_cnn(make_cnn):
    """The same factory, for ids without a vocabulary."""
    return partial(make_cnn, variant="rand")


@pytest.fixture(scope="session")
def fitted(make_cnn, texts, labels):
    return make_cnn().fit(texts, labels)


@pytest.fixture(scope="session")
def vectors(texts):
    """A random 16-d vector for every word of the sample."""
    words = list(Tokenizer().fit(texts).vocabulary_)[2:-256]
    matrix = np.random.default_rng(0).normal(0, 0.3, (len(words), 16)).astype(np.float32)
    return dict(zip(words, matrix, strict=True))


@pytest.fixture
def reload(tmp_path):
    def reload(model):
        save(model, tmp_path / "model")
        return load(tmp_path / "model")

    return reload


@pytest.fixture
def run_python(tmp_path):
    """Runs code in a new interpreter, where it must succeed and write no standard error."""

    def run(code, *options, **environment):
        process = subprocess.run(
            [sys.executable, *options, "-c", textwrap.dedent(code)],
            env=os.environ | environment,
            cwd=tmp_path,
            capture_output=True,
            encoding="utf-8",
            timeout=200,
        )
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout

    return run
