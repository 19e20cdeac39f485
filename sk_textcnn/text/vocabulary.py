"""The vocabulary, its pretrained vectors, and the character n-grams of its words."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from sk_textcnn.kernels.subwords import MAX_NGRAMS, extract_ngrams, index_words
from sk_textcnn.text.chinese import is_han
from sk_textcnn.text.pre_tokenization import PreTokenizer
from sk_textcnn.text.scanner import to_offsets
from sk_textcnn.utils.ragged import Ragged

SPECIAL_TOKENS = ("<pad>", "<unk>")
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))  # Byte fallback for OOV tokens.
NO_BYTES = 2**31 - 1  # The first_byte of ids without byte fallback.
MIN_HAN_WORD_COUNT = 3  # A rarer Chinese word generalizes better as its characters.
SMALL_HAN_VOCABULARY = 100  # Up to this many distinct Chinese words, none is pruned as rare.


class WordBatch(NamedTuple):
    """Texts as indices into their unique words. An OOV token and its byte ids are one word."""

    texts: Ragged  # (n_texts, n_tokens) int32
    ids: np.ndarray  # (n_words,) int32; UNKNOWN_ID for an OOV token
    ngrams: Ragged  # (n_words, n_ngrams) int64 keys


class SubwordEncoder(NamedTuple):
    """Converts token ids to words and n-grams. The defaults suit ids from another tokenizer."""

    first_byte: int = NO_BYTES
    known: Ragged = Ragged.from_rows([])  # The byte ids of each vocabulary word.

    @classmethod
    def from_vocabulary(cls, joined: str, offsets: np.ndarray, first_byte: int) -> Self:
        encoded = np.frombuffer(joined.encode(errors="surrogatepass"), np.uint8)
        character_starts = np.r_[np.flatnonzero(encoded & 0xC0 != 0x80), len(encoded)]
        return cls(first_byte, Ragged(encoded + np.int32(first_byte), character_starts[offsets]))

    @property
    def has_byte_fallback(self) -> bool:
        """False for ids from another tokenizer, where ``UNKNOWN_ID`` is an ordinary word."""
        return self.first_byte < NO_BYTES

    def encode(self, texts: Ragged) -> WordBatch:
        n_ids, first_byte = len(texts.values), self.first_byte
        slots, words = np.zeros(2 << n_ids.bit_length(), np.int32), np.empty((n_ids, 4), np.int64)
        tokens, offsets = np.empty(n_ids, np.int32), np.empty_like(texts.offsets)
        outputs = words, tokens, offsets
        n_words = index_words(texts.values, texts.offsets, first_byte, 0, slots, *outputs)

        ids, ngram_offsets = np.empty(n_words, np.int32), np.empty(n_words + 1, np.int64)
        keys = np.empty(n_words * MAX_NGRAMS, np.int64)
        known = self.known.values, self.known.offsets
        extract_ngrams(words, texts.values, first_byte, *known, ids, keys, ngram_offsets)
        ngrams = Ragged(keys[: ngram_offsets[-1]], ngram_offsets)
        return WordBatch(Ragged(tokens[: offsets[-1]], offsets), ids, ngrams)

    def encode_known_words(self, ids: np.ndarray) -> WordBatch:
        """Encode unique vocabulary ids, preserving their order."""
        return self.encode(Ragged.from_lengths(ids.astype(np.int32), [len(ids)]))


class Vocabulary:
    """Special tokens, words and, since format version 3, byte tokens, in id order."""

    def __init__(self, joined: str, lengths: np.ndarray | Sequence[int]) -> None:
        # One string pickles hundreds of times faster than a list, and every id array carries it.
        self.joined = joined
        self.offsets = to_offsets(lengths)
        content = joined.encode(errors="surrogatepass") + self.offsets.tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()[:12]

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Vocabulary":
        return cls("".join(words), list(map(len, words)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("joined", "offsets", "fingerprint")}

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        return self.joined[self.offsets[index] : self.offsets[index + 1]]

    @cached_property
    def words(self) -> list[str]:
        return [self.joined[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.words, range(len(self)), strict=True))

    @cached_property
    def has_bytes(self) -> bool:
        start, expected = len(self) - len(BYTE_TOKENS), "".join(BYTE_TOKENS)
        return start >= len(SPECIAL_TOKENS) and self.joined[self.offsets[start] :] == expected

    @cached_property
    def n_words(self) -> int:
        """The number of ids that are not byte tokens."""
        return len(self) - len(BYTE_TOKENS) if self.has_bytes else len(self)

    @cached_property
    def subword_encoder(self) -> SubwordEncoder:
        if not self.has_bytes:
            return SubwordEncoder(first_byte=len(self))
        return SubwordEncoder.from_vocabulary(self.joined, self.offsets, self.n_words)

    def to_words(self, ids: list[int]) -> list[str]:
        """Decode ``ids``, restoring each OOV token from its byte ids."""
        words: list[str] = []
        for are_bytes, run in groupby(ids, key=lambda index: index >= self.n_words):
            if are_bytes:
                words[-1:] = [bytes(index - self.n_words for index in run).decode(errors="replace")]
            else:
                words += map(self.words.__getitem__, run)
        return words


def select_words(
    counts: Counter[str], min_count: int, max_words: int | None, pre_tokenizer: PreTokenizer
) -> list[str]:
    """Return the special tokens, the words by descending count, then their Han characters.

    An OOV Chinese word is segmented into those characters.
    """
    characters: Counter[str] = Counter()
    for word in (han_words := list(filter(is_han, counts))):
        for character in word:
            characters[character] += counts[word]
    dropped = {*SPECIAL_TOKENS, *BYTE_TOKENS, *pre_tokenizer.stop_words}
    if pre_tokenizer.defers_segmentation and len(han_words) > SMALL_HAN_VOCABULARY:
        rare = {word for word in han_words if counts[word] < MIN_HAN_WORD_COUNT}
        dropped |= {word for word in rare - pre_tokenizer.user_words if len(word) > 1}

    def rank_words(counter: Counter[str]) -> list[str]:
        frequent = sorted(word for word, count in counter.items() if count >= min_count)
        return sorted(frequent, key=counter.__getitem__, reverse=True)

    candidates = dict.fromkeys(rank_words(counts) + rank_words(characters))
    return [*SPECIAL_TOKENS, *[word for word in candidates if word not in dropped][:max_words]]


@dataclass(frozen=True, eq=False)
class PretrainedVectors:
    """A vector for each id, or zeros. joblib serializes a shared object once, unlike an array."""

    matrix: np.ndarray  # (n_ids, dim), float32
    has_vector: np.ndarray  # (n_ids,), bool

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        has_vector = np.asarray(matrix.any(axis=1))
        has_vector[0] = False  # The padding id.
        return cls(matrix, has_vector)

    @property
    def dim(self) -> int:
        return self.matrix.shape[1]
