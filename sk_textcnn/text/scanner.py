"""Compiled splitting of many texts, with tables that are derived from the ``PreTokenizer``."""

import codecs
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count, islice, pairwise
from typing import Any

import numpy as np
import regex

from sk_textcnn.kernels import tokenization, vocabulary
from sk_textcnn.kernels.subwords import CODE_POINT_MASK
from sk_textcnn.kernels.tokenization import COMPLEX, CONTEXTUAL, EXTEND, FALLBACK, LETTER, SPACE
from sk_textcnn.kernels.vocabulary import CODE_PADDING, MAX_PREFIX_LENGTH, StringTable
from sk_textcnn.text.chinese import is_han
from sk_textcnn.text.pre_tokenization import SYMBOL_PATTERN, PreTokenizer
from sk_textcnn.utils.parallel import hold_during_fork
from sk_textcnn.utils.ragged import Ragged

PADDING = " " * CODE_PADDING
MAX_CHARACTERS = 2**31 - 1
# The bounds of a segment cache, which takes under 3 MiB. A full cache is replaced by an empty one.
CACHE_SEGMENTS, CACHE_CODES, MAX_CACHED_LENGTH = 2**15, 2**19, 64

_DEPENDENT = regex.compile(r"[\p{M}\p{GCB=Extend}\u200d\p{GCB=V}\p{GCB=T}\p{NFC_QC=Maybe}]")
_FLAG_PATTERNS = {
    tokenization.DIGIT: regex.compile(r"\d"),
    tokenization.JOINER: regex.compile(r"[.,\u200c\u200d\u20e3]"),
    tokenization.STICKY: regex.compile(r"[\u200d\p{InCB=Linker}\p{GCB=L}]"),
    CONTEXTUAL: regex.compile(r"\p{RI}"),
    FALLBACK: regex.compile(r"\p{GCB=Prepend}|(?=\p{Han})\p{M}"),
}

_cache_lock = threading.RLock()  # For writers only: a segment is published after its codes.
hold_during_fork(_cache_lock)


def to_code_points(text: str) -> np.ndarray:
    return np.frombuffer(codecs.utf_32_le_encode(text, "surrogatepass")[0], np.uint32)


def to_offsets(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    return np.append(0, np.cumsum(lengths)).astype("<i4")


def get_text_lengths(texts: list[str]) -> np.ndarray:
    return np.fromiter(map(len, texts), np.int64, len(texts))


def factorize_strings(codes: np.ndarray, spans: np.ndarray) -> tuple[list[str], np.ndarray, Any]:
    """Return the unique strings at ``spans``, each span's index in them, and their first codes."""
    unique, inverse = np.empty_like(spans), np.empty(len(spans), np.int32)
    slots = _allocate_slots(len(spans), np.int32)
    unique = unique[: vocabulary.factorize_spans(codes, spans, FALLBACK, slots, unique, inverse)]
    rows = Ragged.from_spans(codes, unique)
    joined = str((rows.values & CODE_POINT_MASK).astype("<u4"), "utf-32-le", "surrogatepass")
    strings = [joined[start:stop] for start, stop in pairwise(rows.offsets.tolist())]
    return strings, inverse, codes[unique[:, 0]]


def build_string_table(
    joined: str, offsets: np.ndarray, ids: np.ndarray, min_initial: int = 0
) -> StringTable:
    """Index the strings with these positive ``ids``; the first of equal strings wins.

    Prefixes are indexed for the strings whose first code point is at least ``min_initial``.
    """
    pool = to_code_points(joined + PADDING).astype(np.int32)
    prefix_ids = ids[pool[offsets[ids]] >= min_initial]
    n_prefixes = int(np.minimum(np.diff(offsets), MAX_PREFIX_LENGTH)[prefix_ids].sum())
    table = _allocate_slots(len(ids) + n_prefixes, np.int64), pool, offsets
    vocabulary.add_strings(table, ids, False)
    vocabulary.add_strings(table, prefix_ids, True)
    return table


def _allocate_slots(n_keys: int, dtype: type) -> np.ndarray:
    return np.zeros(1 << (3 * n_keys // 2 + 1).bit_length(), dtype)


def allocate_segment_cache(n_segments: int, n_codes: int) -> StringTable:
    """A segment with id ``i`` has its codes at id ``i + 1``. ``offsets[0]`` counts used ids."""
    pool, offsets = np.zeros(n_codes + CODE_PADDING, np.int32), np.zeros(2 * n_segments + 3, "<i4")
    return _allocate_slots(n_segments, np.int64), pool, offsets


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise ValueError(f"Texts have {length:,} characters, over the limit of {MAX_CHARACTERS:,}.")


class CodePointTable:
    """The kernels' normalization tables, filled on first use. Racing threads write equal values."""

    def __init__(self, **settings: Any) -> None:
        self.pre_tokenizer = PreTokenizer(**settings)
        self._get_code = lru_cache(2**14)(self._compute_code)
        number_flags = tokenization.DIGIT | tokenization.JOINER | CONTEXTUAL | EXTEND
        # Without case folding, a sigma's lowercase depends on its whole chunk.
        context_flags = number_flags if self.pre_tokenizer.edition > 2 else ~0
        entries = np.zeros(0x110000, np.int32)  # Untouched pages take no memory.
        self.arrays = entries, context_flags, allocate_segment_cache(CACHE_SEGMENTS, CACHE_CODES)

    def normalize(self, texts: list[str], lengths: np.ndarray) -> tuple[Ragged, int]:
        """Return each text's codes, with a trailing space, and the union of their flags."""
        codes, flags, characters, spans = self.run_kernel(texts, lengths, self.arrays[2])
        if flags & COMPLEX:
            indices = np.flatnonzero(codes.values == COMPLEX)
            segments, inverse, _ = factorize_strings(characters.astype("i4"), spans[: len(indices)])
            expansions = Ragged.from_rows(list(map(self._resolve_segment, segments)))
            codes = codes.splice(indices, expansions.take(inverse))
            flags |= int(np.bitwise_or.reduce(expansions.values))
            _check_length(len(codes.values))
        return codes, flags

    def run_kernel(
        self, texts: list[str], lengths: np.ndarray, segment_cache: StringTable
    ) -> tuple[Ragged, int, np.ndarray, np.ndarray]:
        """Return the codes, flags, characters and unresolved spans of ``normalize_texts``."""
        joined = " ".join([*texts, PADDING])
        _check_length(len(joined))
        characters, tables = to_code_points(joined), (*self.arrays[:2], segment_cache)
        codes = np.empty(min(2 * len(joined), MAX_CHARACTERS), np.int32)
        scratch, spans = np.empty(len(joined), np.int32), np.empty((len(joined), 2), np.int32)
        offsets = np.empty(len(texts) + 1, np.int64)
        arguments = tables, characters, lengths, scratch, codes
        while (flags := tokenization.normalize_texts(*arguments, offsets, spans)) < 0:
            self.classify_new(characters)
        return Ragged(codes[: offsets[-1] + CODE_PADDING], offsets), flags, characters, spans

    def classify_new(self, characters: np.ndarray) -> bool:
        """Fill the missing entries of these code points, and return whether there were any."""
        entries = self.arrays[0]
        missing = set(characters[entries[characters] == 0].tolist())
        for code_point in missing:
            entries[code_point] = self._compute_entry(chr(code_point))
        return bool(missing)

    def _compute_code(self, character: str) -> int:
        """Return the code of a normalized character."""
        if character.isspace():
            return SPACE
        pre_tokenizer, analyzer = self.pre_tokenizer, self.pre_tokenizer.analyzer
        code = sum(flag for flag, pattern in _FLAG_PATTERNS.items() if pattern.match(character))
        if is_han(character):
            code |= tokenization.HAN if analyzer != "char" else 0
            code |= FALLBACK if pre_tokenizer.segmenter != "vocabulary" else 0
        elif not pre_tokenizer.split(character):
            code |= tokenization.SKIP
        if analyzer == "word":
            code |= LETTER if pre_tokenizer.is_inside_word(2 * character, 1) else 0
            code |= tokenization.JOINER if character == "'" else 0
        return code | ord(character) | (LETTER if analyzer == "whitespace" else 0)

    def _compute_entry(self, character: str) -> int:
        """Return the code of an input character, or ``COMPLEX`` with its segment flags."""
        normalize = self.pre_tokenizer.normalize
        normalized = normalize(character)
        codes = list(map(self._get_code, normalized))
        flags = LETTER if codes and all(code & LETTER for code in codes) else 0
        flags |= tokenization.STICKY if any(code & tokenization.STICKY for code in codes) else 0
        if not normalized or _DEPENDENT.match(character) or _DEPENDENT.match(normalized):
            return COMPLEX | EXTEND | flags
        probe, expected = f"a{character} 1{character}1", f"a{normalized} 1{normalized}1"
        if codes[0] & CONTEXTUAL or (probe != expected and normalize(probe) != expected):
            return COMPLEX | CONTEXTUAL | flags
        return codes[0] if len(codes) == 1 and flags != tokenization.STICKY else COMPLEX | flags

    def _resolve_segment(self, segment: str) -> list[int]:
        """Return the codes of ``segment``, and cache them."""
        normalized = self.pre_tokenizer.normalize(segment)
        codes = list(map(self._get_code, normalized))
        for cluster in SYMBOL_PATTERN.finditer(normalized):
            for index in range(cluster.start() + 1, cluster.end()):
                codes[index] |= EXTEND if codes[index] != SPACE else 0
        if len(segment) <= MAX_CACHED_LENGTH:
            with _cache_lock:
                self._cache_segment([*map(ord, segment)], codes)
        return codes

    def _cache_segment(self, key: list[int], codes: list[int]) -> None:
        _, pool, offsets = table = self.arrays[2]
        key_id, size = offsets[0] + 1, len(key) + len(codes)
        start = offsets[key_id]
        if key_id > 2 * CACHE_SEGMENTS or start + size > CACHE_CODES:
            self.arrays = *self.arrays[:2], allocate_segment_cache(CACHE_SEGMENTS, CACHE_CODES)
            return
        pool[start : start + size] = key + codes
        offsets[key_id + 1 : key_id + 3] = start + len(key), start + size
        offsets[0] += 2
        vocabulary.add_strings(table, np.array([key_id], np.int64), False)


get_code_point_table = lru_cache(8)(CodePointTable)


class Scanner:
    """Finds words with the kernels. A ``FALLBACK`` word is a chunk for ``PreTokenizer.split``."""

    def __init__(self, pre_tokenizer: PreTokenizer) -> None:
        user_words = pre_tokenizer.literal_words
        settings = pre_tokenizer.get_settings() | {"stop_words": (), "user_words": ()}
        self.table, self.pre_tokenizer = get_code_point_table(**settings), pre_tokenizer
        prefixes = ["", *(word.split()[0][:MAX_PREFIX_LENGTH] for word in user_words)]
        offsets, ids = to_offsets(get_text_lengths(prefixes)), np.arange(1, len(prefixes))
        self._user_words = build_string_table("".join(prefixes), offsets, ids)

    def scan(self, texts: list[str], lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the codes, and the spans and span offsets of ``find_words``."""
        normalized, flags = self.table.normalize(texts, lengths)
        codes, offsets = normalized.values, normalized.offsets
        if flags & FALLBACK or self.pre_tokenizer.literal_words:
            separator = 0 if self.pre_tokenizer.words_span_spaces else SPACE
            tokenization.mark_fallback_chunks(codes, offsets, self._user_words, separator)
        spans, span_offsets = np.empty((len(codes), 2), np.int32), np.empty_like(offsets)
        tokenization.find_words(codes, offsets, spans, span_offsets)
        return codes, spans[: span_offsets[-1]], span_offsets


@dataclass(frozen=True)
class Corpus:
    """Split texts: the unique words, and each text as indices into them."""

    words: list[str]
    texts: Ragged

    @classmethod
    def from_texts(cls, pre_tokenizer: PreTokenizer, texts: list[str]) -> "Corpus":
        if callable(pre_tokenizer.analyzer):
            return cls.from_words(map(cache(pre_tokenizer), texts))
        scan = Scanner(pre_tokenizer).scan(texts, get_text_lengths(texts))
        return cls.from_spans(pre_tokenizer, *scan)

    @classmethod
    def from_spans(cls, pre_tokenizer: PreTokenizer, *scan: np.ndarray) -> "Corpus":
        """Split the ``FALLBACK`` words of a scan, and remove the stop words."""
        codes, spans, offsets = scan
        words, inverse, first_codes = factorize_strings(codes, spans)
        corpus, are_chunks = cls(words, Ragged(inverse, offsets)), first_codes & FALLBACK
        if not (are_chunks.any() or pre_tokenizer.stop_words):
            return corpus
        return corpus._replace_words(
            pre_tokenizer.split(word) if is_chunk else pre_tokenizer.remove_stop_words([word])
            for word, is_chunk in zip(words, are_chunks.tolist(), strict=True)
        )

    @classmethod
    def from_words(cls, texts: Iterable[list[str]]) -> "Corpus":
        indices: defaultdict[str, int] = defaultdict(count().__next__)
        rows = Ragged.from_rows([list(map(indices.__getitem__, words)) for words in texts])
        return cls(list(indices), rows)

    def segment_han_runs(self, pre_tokenizer: PreTokenizer) -> "Corpus":
        """Apply jieba where ``segmenter="vocabulary"`` left Han runs whole."""
        if not pre_tokenizer.defers_segmentation or not any(map(is_han, self.words)):
            return self
        segment, user_words = pre_tokenizer.segment, pre_tokenizer.user_words
        segmented = ([run] if run in user_words else segment(run) for run in self.words)
        return self._replace_words(map(pre_tokenizer.remove_stop_words, segmented))

    def count_words(self) -> Counter[str]:
        return Counter(dict(zip(self.words, np.bincount(self.texts.values).tolist(), strict=True)))

    def __iter__(self) -> Iterator[list[str]]:
        words = map(self.words.__getitem__, self.texts.values.tolist())
        return (list(islice(words, length)) for length in self.texts.lengths)

    def _replace_words(self, replacements: Iterable[list[str]]) -> "Corpus":
        """Replace each unique word with the corresponding list of ``replacements``."""
        replaced = self.from_words(replacements)
        return Corpus(replaced.words, self.texts.expand(replaced.texts))
