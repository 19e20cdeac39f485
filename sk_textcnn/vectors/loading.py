"""Resolution of the value of ``Tokenizer(vectors=...)`` to sources of word vectors."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sk_textcnn.utils.files import PICKLE_MAGICS, expand_path
from sk_textcnn.utils.param_validation import make_generator
from sk_textcnn.vectors.files import VectorFile, check_single_member, open_decompressed
from sk_textcnn.vectors.sources import InMemorySource, VectorSource

LANGUAGES = ("english", "chinese", "multilingual")
MAX_CACHED_SOURCES = 2  # Per process, so that the fits of a grid search share one read.

# Only names that cannot be mistaken for a path start a download.
_GENSIM_DATA_NAME = re.compile(
    r"word2vec-google-news-300|fasttext-wiki-news-subwords-300"
    r"|glove-wiki-gigaword-(50|100|200|300)|glove-twitter-(25|50|100|200)"
)
_HUB_MODEL_NAME = re.compile(
    r"hf:.+|sentence-transformers/[\w-]+|(all|paraphrase|multi-qa|distiluse)-[\w-]+-v\d"
)
_GENSIM_DATA_URL = "https://github.com/RaRe-Technologies/gensim-data/releases/download"
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")


def is_trained_on_corpus(vectors: Any) -> bool:
    return any(isinstance(v, str) and v in ("word2vec", "fasttext") for v in _to_list(vectors))


def open_vectors(vectors: Any, corpus: Sequence[Iterable], random_state: Any) -> list[VectorSource]:
    """``corpus`` contains batches of tokenized texts, for "word2vec" and "fasttext"."""
    return [source for v in _to_list(vectors) for source in _open_value(v, corpus, random_state)]


def _to_list(vectors: Any) -> Sequence[Any]:
    return vectors if isinstance(vectors, list | tuple) else [vectors]


def _open_value(vectors: Any, corpus: Sequence[Iterable], random_state: Any) -> list[VectorSource]:
    if not isinstance(vectors, str | os.PathLike):
        return [InMemorySource(vectors)]
    if is_trained_on_corpus(vectors):
        seed = int(make_generator(random_state).integers(2**31))
        sentences = [tokens for batch in corpus for tokens in batch]
        return [InMemorySource(_import_gensim_models().train_vectors(vectors, sentences, seed))]
    name = vectors if isinstance(vectors, str) else ""  # A Path never starts a download.
    if name in LANGUAGES:  # Takes precedence over a directory of that name.
        return _open_hub_model(name)
    path = expand_path(vectors)
    if path.exists():
        return [_open_path(path)]
    if _GENSIM_DATA_NAME.fullmatch(name):
        alternative = f"download {_GENSIM_DATA_URL}/{name}/{name}.gz and pass its path"
        return [_open_path(_import_gensim_models(alternative).download_vectors(name))]
    if _HUB_MODEL_NAME.fullmatch(name):
        return _open_hub_model(name)
    raise FileNotFoundError(
        f"vectors={str(vectors)!r}: {path.absolute()} does not exist. Pass 'english', 'chinese' "
        "or 'multilingual'; a vector file's path; a gensim-data name such as 'glove-twitter-50'; "
        "a Hugging Face model as 'hf:owner/name'; or 'word2vec' or 'fasttext' to train on X."
    )


def _import_gensim_models(alternative: str = "pass 'english' or a word2vec or GloVe file") -> Any:
    if not find_spec("gensim"):
        raise ImportError(
            "This value of vectors requires gensim. pip installs it on Python 3.13 only; on 3.14, "
            f"run: conda install -c conda-forge gensim. Or {alternative}, which needs no gensim."
        )
    return import_module("sk_textcnn.vectors.gensim_models")


def _open_path(path: Path) -> VectorSource:
    # A directory's own timestamps don't change when a file in it is overwritten.
    files = [path, *path.glob("*"), *path.glob("0_*/*")]
    stats = [file.stat() for file in files if file.exists()]
    version = frozenset((stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size) for stat in stats)
    return _read_path(path.absolute(), version)


@lru_cache(MAX_CACHED_SOURCES)
def _read_path(path: Path, version: frozenset[tuple[int, int, int]]) -> VectorSource:
    """``version`` is only part of the cache key, so that a modified file is read again."""
    if path.is_dir():
        return import_module("sk_textcnn.vectors.hub").load_model_directory(path)
    check_single_member(path)
    with open_decompressed(path) as file:
        magic = file.read(4)
    is_fasttext = magic == _FASTTEXT_MAGIC
    if is_fasttext or magic.startswith(PICKLE_MAGICS):
        return InMemorySource(_import_gensim_models().load_keyed_vectors(path, is_fasttext))
    return VectorFile(path)


@lru_cache(MAX_CACHED_SOURCES)
def _open_hub_model(name: str) -> list[VectorSource]:
    return import_module("sk_textcnn.vectors.hub").load_hub_models(name)  # A slow import.
