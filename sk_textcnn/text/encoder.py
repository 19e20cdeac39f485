"""The fitted encoder from texts to token ids."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from sk_textcnn.kernels import tokenization
from sk_textcnn.kernels.prediction import EncoderArrays
from sk_textcnn.kernels.subwords import MAX_IDS_PER_CHARACTER, UNKNOWN_ID
from sk_textcnn.kernels.tokenization import HAN, UNRESOLVED_ID, USER_INITIAL, USER_WORD
from sk_textcnn.kernels.vocabulary import StringTable
from sk_textcnn.text import scanner
from sk_textcnn.text.chinese import FIRST_HAN, is_han
from sk_textcnn.text.pre_tokenization import PreTokenizer
from sk_textcnn.text.scanner import MAX_CHARACTERS, Corpus, Scanner, get_text_lengths, to_offsets
from sk_textcnn.text.vocabulary import SPECIAL_TOKENS, PretrainedVectors, Vocabulary
from sk_textcnn.utils.parallel import map_slices
from sk_textcnn.utils.ragged import Ragged

CHARACTERS_PER_TOKEN = 4
SLICE_TOKENS = 2**16  # The maximum size of one thread's task.
MIN_PREFIX_MATCH, MAX_PREFIX_MATCH, MAX_HAN_MATCH = 4, 32, 8  # For LegacySubwordMatcher.

type Subword = tuple[int, int, int]  # An id, and its start and stop in the word.


def estimate_tokens(lengths: np.ndarray) -> np.ndarray:
    return lengths // CHARACTERS_PER_TOKEN + 1


class LegacySubwordMatcher:
    """Encodes OOV words without byte fallback, for format versions 1 and 2. Id 0 is a stop word."""

    def __init__(self, words: list[str], stop_words: set[str], matches_prefixes: bool) -> None:
        ids = {word: index for index, word in enumerate(words) if index >= len(SPECIAL_TOKENS)}
        self._ids = dict.fromkeys(stop_words, 0) | ids
        prefix_ids = {
            word[:length]: index
            for word, index in (reversed(ids.items()) if matches_prefixes else ())
            for length in range(MIN_PREFIX_MATCH, min(len(word), MAX_PREFIX_MATCH) + 1)
        }
        self._prefix_ids = prefix_ids | self._ids if matches_prefixes else {}

    def encode_word(self, word: str) -> list[Subword]:
        subwords = [(self._ids.get(word, UNKNOWN_ID), 0, len(word))]
        if word not in self._ids:
            subwords = self._match_han(word) if is_han(word) else self._match_prefixes(word)
        if all(subword[0] == UNKNOWN_ID for subword in subwords):
            return [(UNKNOWN_ID, 0, len(word))]
        return [subword for subword in subwords if subword[0]]

    def _match_han(self, word: str) -> list[Subword]:
        subwords, start = [], 0
        while start < len(word):
            stops = range(min(start + MAX_HAN_MATCH, len(word)), start, -1)
            stop = next((end for end in stops if word[start:end] in self._ids), start + 1)
            subwords.append((self._ids.get(word[start:stop], UNKNOWN_ID), start, stop))
            start = stop
        return subwords

    def _match_prefixes(self, word: str) -> list[Subword]:
        """Greedily match prefixes of vocabulary words. The last match spans the remainder."""
        subwords: list[Subword] = []
        start = 0
        while True:
            ends = range(min(start + MAX_PREFIX_MATCH, len(word)), start + MIN_PREFIX_MATCH - 1, -1)
            stop = next((end for end in ends if self._prefix_ids.get(word[start:end])), 0)
            if not stop:
                return [*subwords[:-1], (*subwords[-1][:2], len(word))] if subwords else []
            subwords.append((self._prefix_ids[word[start:stop]], start, stop))
            start = stop


@dataclass(frozen=True, eq=False, repr=False)
class TextEncoder:
    """A fitted tokenizer's state."""

    pre_tokenizer: PreTokenizer
    vocabulary: Vocabulary
    max_length: int | None
    pretrained: PretrainedVectors | None = None
    column_names: tuple[str, ...] = ()  # The text columns of the data frame given to fit.

    def __repr__(self) -> str:
        return f"<{len(self.vocabulary):,} words, {self.vocabulary.fingerprint}>"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # No caches.

    def get_settings(self) -> dict[str, Any]:
        """Return the ``Tokenizer`` parameters that affect encoding."""
        return self.pre_tokenizer.get_settings() | {"max_length": self.max_length}

    def encode_parallel(self, texts: list[str], n_jobs: int | None) -> Ragged:
        lengths = get_text_lengths(texts)

        def encode_slice(start: int, stop: int) -> Ragged:
            return self.encode(texts[start:stop], lengths[start:stop])

        slices = map_slices(encode_slice, estimate_tokens(lengths), SLICE_TOKENS, n_jobs)
        return Ragged.concatenate(slices)

    def encode(self, texts: list[str], lengths: np.ndarray | None = None) -> Ragged:
        """Return each text's ids. Precomputed ``lengths`` save a pass that holds the GIL."""
        if callable(self.pre_tokenizer.analyzer):
            return self.encode_corpus(Corpus.from_texts(self.pre_tokenizer, texts))
        scan = self.scanner.scan(texts, get_text_lengths(texts) if lengths is None else lengths)
        ids, spans = self.look_up_words(*scan)
        if ids.values.min(initial=0) == UNRESOLVED_ID:  # Spans that the kernel could not split.
            indices = np.flatnonzero(ids.values == UNRESOLVED_ID)
            offsets = np.arange(len(indices) + 1)
            chunks = Corpus.from_spans(self.pre_tokenizer, scan[0], spans[indices], offsets)
            ids = ids.splice(indices, chunks.texts.expand(self.encode_words(chunks.words)[0]))
        return self.truncate_rows(ids, ids.values)

    def encode_corpus(self, corpus: Corpus) -> Ragged:
        ids = corpus.texts.expand(self.encode_words(corpus.words)[0])
        return self.truncate_rows(ids, ids.values)

    @property
    def first_optional_id(self) -> int:
        """The lowest id that is not counted as a token: byte 0, or none before rules version 4."""
        return len(self.vocabulary) if self.pre_tokenizer.edition < 4 else self.vocabulary.n_words

    def truncate_rows(self, ids: Ragged, values: np.ndarray) -> Ragged:
        """Select from ``values``, which has an entry for each id, those within ``max_length``.

        A row keeps its first ``max_length`` tokens. The remaining width goes to the byte ids of
        its OOV tokens, from the left, up to the first token whose bytes do not all fit.
        """
        if self.max_length is None or ids.max_row_length <= self.max_length:
            return Ragged(values, ids.offsets)
        starts = np.append(np.flatnonzero(ids.values < self.first_optional_id), len(values))
        token_offsets = starts.searchsorted(ids.offsets)
        tokens = Ragged(np.arange(token_offsets[-1]), token_offsets).truncate(self.max_length)
        starts, stops = starts[tokens.values], starts[tokens.values + 1]
        byte_totals = np.r_[0, np.cumsum(stops - starts - 1)]
        byte_limits = byte_totals[tokens.offsets[:-1]] + self.max_length - tokens.lengths
        stops = np.where(byte_totals[1:] <= byte_limits.repeat(tokens.lengths), stops, starts + 1)
        kept = Ragged.from_spans(values, np.stack([starts, stops], axis=1))
        return Ragged(kept.values, kept.offsets[tokens.offsets])

    def encode_words(self, words: list[str]) -> tuple[Ragged, np.ndarray]:
        """Return each word's ids, and each id's (start, stop) in its word."""
        if not self.vocabulary.has_bytes:
            rows = list(map(self._legacy_matcher.encode_word, words))
            table = np.array([subword for row in rows for subword in row], "i4").reshape(-1, 3)
            return Ragged.from_lengths(table[:, 0].copy(), list(map(len, rows))), table[:, 1:]
        edges = to_offsets(get_text_lengths(words))
        codes = scanner.to_code_points("".join(words) + scanner.PADDING).astype(np.int32)
        codes[: edges[-1]][np.fromiter(map(is_han, words), bool).repeat(np.diff(edges))] |= HAN
        spans = np.stack([edges[:-1], edges[1:]], axis=1)
        ids, spans = self.look_up_words(codes, spans, np.arange(len(words) + 1))
        return ids, spans - edges[:-1].repeat(ids.lengths)[:, None]

    def look_up_words(self, *scan: np.ndarray) -> tuple[Ragged, np.ndarray]:
        """Return the ids of a ``Scanner.scan`` result, and each id's span of code points."""
        codes, word_spans, word_offsets = scan
        capacity = MAX_IDS_PER_CHARACTER * len(codes) + len(word_offsets)
        ids, spans = np.empty(capacity, np.int32), np.empty((capacity, 2), np.int32)
        hashes, offsets = np.empty(len(word_spans), np.uint64), np.empty_like(word_offsets)
        sizes = len(self.vocabulary), self.vocabulary.n_words
        tokenization.look_up_words(self._word_table, *sizes, scan, hashes, ids, spans, offsets)
        return Ragged(ids[: offsets[-1]], offsets), spans[: offsets[-1]]

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self.pre_tokenizer)

    @cached_property
    def arrays(self) -> EncoderArrays | None:
        """The fused prediction kernel's input, or None if it does not support these settings."""
        pre_tokenizer, vocabulary = self.pre_tokenizer, self.vocabulary
        if callable(pre_tokenizer.analyzer) or pre_tokenizer.literal_words:
            return None
        sizes = len(vocabulary), vocabulary.n_words, int(self.max_length or MAX_CHARACTERS)
        return EncoderArrays(self._word_table, *sizes) if vocabulary.has_bytes else None

    @property
    def han_user_words(self) -> list[str]:
        """The user dictionary words that take precedence in longest-match Chinese segmentation."""
        words = self.pre_tokenizer.user_dictionary.split()
        return [word for word in words if len(word) > 1 and word in self.vocabulary.ids]

    @cached_property
    def _stop_words(self) -> set[str]:
        """The stop words for lookup. Chinese ones are omitted if jieba segments the text."""
        includes_han = self.pre_tokenizer.segmenter == "vocabulary"
        return {word for word in self.pre_tokenizer.stop_words if includes_han or not is_han(word)}

    @cached_property
    def _word_table(self) -> StringTable:
        """Omits the special tokens, so that "<pad>" in a text is an ordinary word."""
        vocabulary, stop_words = self.vocabulary, sorted(self._stop_words)
        offsets = to_offsets(np.append(np.diff(vocabulary.offsets), get_text_lengths(stop_words)))
        ids = np.r_[len(vocabulary) : len(offsets) - 1, len(SPECIAL_TOKENS) : vocabulary.n_words]
        joined = "".join([vocabulary.joined, *stop_words])
        slots, pool, _ = scanner.build_string_table(joined, offsets, ids, FIRST_HAN)
        user_starts = offsets[[vocabulary.ids[word] for word in self.han_user_words]]
        pool[np.isin(pool, pool[user_starts])] |= USER_INITIAL
        pool[user_starts] |= USER_WORD
        return slots, pool, offsets

    @cached_property
    def _legacy_matcher(self) -> LegacySubwordMatcher:
        matches_prefixes = self.pre_tokenizer.edition == 2  # The tokenization rules version.
        return LegacySubwordMatcher(self.vocabulary.words, self._stop_words, matches_prefixes)
