"""Chinese word segmentation, with a private instance of jieba or of its Rust port."""

import copy
import operator
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import regex

from sk_textcnn.utils import import_extra
from sk_textcnn.utils.parallel import hold_during_fork

HAN = regex.compile(r"\p{Han}+")
FIRST_HAN = 0x2E80
_JIEBA_ENTRY = regex.compile(r"(\S*[一-鿿]\S*)(\s+\d+)?(\s+[a-z]+)?")  # Word, frequency and tag.

Segmenter = Callable[[str], list[str]]

# Every segmentation runs as hook(segmenter, run). Cross-validation sets a hook that caches.
segmentation_hook: ContextVar[Callable] = ContextVar("segmentation_hook", default=operator.call)
_load_lock = threading.RLock()  # Reentrant, since Ctrl-C can leave it held on Python 3.14.
hold_during_fork(_load_lock)


def is_han(word: str) -> bool:
    return not word.isascii() and HAN.fullmatch(word) is not None


def parse_dictionary_entry(line: str) -> str:
    """Return the word of a jieba dictionary line such as "云计算 5 n", or else the whole line."""
    return entry[1] if (entry := _JIEBA_ENTRY.fullmatch(line)) else line


@lru_cache(maxsize=8)  # Each entry holds a copy of the dictionary.
def load_segmenter(name: str, user_dictionary: str = "") -> Segmenter:
    """Return a segmenter for Han runs, with the space-separated ``user_dictionary`` words added."""
    with _load_lock:
        # Shortest first, since add_word derives a word's frequency from those of its parts.
        segmenter = SEGMENTERS[name](sorted(user_dictionary.split(), key=len))
    return lambda run: segmentation_hook.get()(segmenter, run)


@cache
def _load_jieba() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # jieba has invalid escapes and imports pkg_resources.
        try:
            import jieba
        except ImportError as error:
            raise ImportError("This model segments with jieba. Run: pip install jieba") from error

    # jieba's initialize() writes log messages and loads an untrusted temporary file.
    segmenter = jieba.Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


def _build_jieba(user_words: list[str]) -> Segmenter:
    segmenter = copy.copy(_load_jieba())
    if user_words:
        segmenter.FREQ = segmenter.FREQ.copy()
    for word in user_words:
        segmenter.add_word(word)
    return segmenter.lcut


def _build_rjieba(user_words: list[str]) -> Segmenter:
    segmenter = import_extra("rjieba", extra="rjieba").Jieba()
    for word in user_words:
        segmenter.add_word(word, None, None)
    return segmenter.cut


SEGMENTERS = {"jieba": _build_jieba, "rjieba": _build_rjieba}
