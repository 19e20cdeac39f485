"""Sources that require gensim: its own files, fastText binaries, gensim-data, and training."""

import pickle
import shutil
import struct
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from gensim import downloader
from gensim.models import FastText, Word2Vec
from gensim.models.fasttext import load_facebook_vectors
from gensim.utils import SaveLoad

from sk_textcnn.vectors.files import is_archive, is_compressed, open_decompressed

# Tokens over all epochs. gensim's default of 5 epochs underfits a small corpus.
TOKEN_BUDGET = 4_000_000
MIN_EPOCHS, MAX_EPOCHS = 5, 50


def load_keyed_vectors(path: Path, is_fasttext: bool) -> Any:
    try:
        model = _load_model(path, is_fasttext)
    except NotImplementedError as error:
        raise ValueError(
            f"{path} is a supervised or quantized fastText model, which gensim cannot read. Pass "
            "the .vec file that fastText wrote with it, or an unsupervised model."
        ) from error
    # gensim validates a fastText file with assertions.
    except (AssertionError, EOFError, ValueError, pickle.UnpicklingError, struct.error) as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}") from error
    except AttributeError as error:
        raise ValueError(f"{path} is not a gensim file. Load it and pass the mapping.") from error
    return getattr(model, "wv", model)


def _load_model(path: Path, is_fasttext: bool) -> Any:
    load_file = load_facebook_vectors if is_fasttext else SaveLoad.load
    # gensim reads a fastText matrix from the file descriptor, which bypasses decompression.
    needs_extraction = is_archive(path) or (is_fasttext and is_compressed(path))
    if not needs_extraction:
        return load_file(str(path))
    with TemporaryDirectory() as directory, open_decompressed(path) as input_file:
        extracted_path = Path(directory, "model.bin")
        with extracted_path.open("wb") as output_file:
            shutil.copyfileobj(input_file, output_file)
        return load_file(str(extracted_path))


def download_vectors(name: str) -> Path:
    """Wrap gensim's downloader, which takes no lock and needs the network even on a cache hit."""
    path = Path(downloader.BASE_DIR, name, f"{name}.gz")  # gensim creates it by an atomic rename.
    if not path.exists():
        Path(downloader.BASE_DIR).mkdir(parents=True, exist_ok=True)
        with FileLock(Path(downloader.BASE_DIR, f"{name}.lock")):
            if not path.exists():
                with redirect_stdout(sys.stderr):  # gensim prints a progress bar.
                    return Path(downloader.load(name, return_path=True))
    return path


def train_vectors(algorithm: str, sentences: list[list[str]], seed: int) -> Any:
    """Train skip-gram ``KeyedVectors``. ``algorithm`` is "word2vec" or "fasttext"."""
    n_tokens = sum(map(len, sentences))
    if not n_tokens:
        raise ValueError(f"vectors={algorithm!r} is trained on X, but every text in X is empty.")
    parameters = {
        "vector_size": 100,
        "sg": 1,
        "min_count": 1,
        "epochs": min(max(TOKEN_BUDGET // n_tokens, MIN_EPOCHS), MAX_EPOCHS),
        "seed": seed,
        "workers": 1,  # Multithreaded training is nondeterministic.
    }
    if algorithm == "word2vec":
        return Word2Vec(sentences, **parameters).wv
    return FastText(sentences, bucket=200_000, **parameters).wv
