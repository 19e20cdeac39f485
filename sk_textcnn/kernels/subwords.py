"""Byte fallback and character n-grams.

An OOV token is ``UNKNOWN_ID`` followed by ``first_byte + byte`` for each of its UTF-8 bytes. An
n-gram packs up to three code points into an int64 key, which is negative, unlike a word's key.
"""

import numpy as np
from numba import uint64

from sk_textcnn.kernels.hash_table import get_first_slot, mix_hash
from sk_textcnn.kernels.jit import inline_kernel, kernel

CODE_POINT_MASK = 2**21 - 1
UNKNOWN_ID = 1
MAX_OOV_LENGTH = 30  # In code points. A longer token is truncated.
MAX_IDS_PER_CHARACTER = 5
WORD_BOUNDARY = ord(" ")  # Pads a word's n-grams on both sides.
NGRAM_FLAG = -(2**63)
NGRAM_SHIFTS = (42, 21, 0)  # Bit offsets of the code points. Shorter n-grams are zero-padded.
MAX_NGRAMS = 2 * MAX_OOV_LENGTH
FIRST_SYLLABLE = 0x1100  # Code points from here on (Hangul, Ethiopic, kana) also form 2-grams.
_END = -1


@kernel
def write_byte_ids(codes: np.ndarray, first_byte: int, ids: np.ndarray, index: int) -> int:
    """Write ``codes`` as an OOV token at ``ids[index]``, and return the index after it."""
    ids[index] = UNKNOWN_ID
    index += 1
    for code in codes[:MAX_OOV_LENGTH]:
        code_point = code & CODE_POINT_MASK
        if code_point < 0x80:  # A space, as in the user word "new york", starts another token.
            ids[index] = UNKNOWN_ID if code_point == WORD_BOUNDARY else first_byte + code_point
            index += 1
            continue
        n_trailing = 1 + (code_point >= 0x800) + (code_point >= 0x10000)
        ids[index] = first_byte + (0xFF80 >> n_trailing & 0xFF | code_point >> 6 * n_trailing)
        for byte in range(1, n_trailing + 1):
            ids[index + byte] = first_byte + (0x80 | code_point >> 6 * (n_trailing - byte) & 0x3F)
        index += 1 + n_trailing
    return index


@kernel
def index_words(
    ids: np.ndarray,  # (n_ids,) int32
    offsets: np.ndarray,  # (n_texts + 1,) int64
    first_byte: int,
    n_cached: int,
    slots: np.ndarray,  # (a power of two,) int32 zeros: a hash table of 1-based rows of words
    words: np.ndarray,  # Output (n_words, 4) int64: id, start and stop of its byte ids, hash
    tokens: np.ndarray,  # Output (n_tokens,) int32: an id below n_cached, or n_cached + row
    token_offsets: np.ndarray,  # Output (n_texts + 1,) int64
) -> int:
    """Collect the unique words that are OOV or not cached, and return their number."""
    n_tokens, n_words, mask = uint64(0), 0, uint64(len(slots) - 1)
    token_offsets[0] = 0
    for text in range(len(offsets) - 1):
        end = offsets[text + 1]
        for index in range(offsets[text], end):
            token = word = ids[uint64(index)]
            if word >= first_byte:
                continue
            if (word >= n_cached) | (word == UNKNOWN_ID):
                word_hash, stop = np.int64(word), index + 1
                while word == UNKNOWN_ID and stop < end and ids[stop] >= first_byte:
                    word_hash = np.int64(mix_hash(word_hash) + uint64(ids[stop]))
                    stop += 1
                slot = get_first_slot(word_hash, mask)
                while slots[slot] and words[uint64(slots[slot] - 1), 3] != word_hash:
                    slot = (slot + uint64(1)) & mask
                if not slots[slot]:
                    words[n_words, 0], words[n_words, 3] = word, word_hash
                    words[n_words, 1], words[n_words, 2] = index + 1, stop
                    n_words += 1
                    slots[slot] = n_words
                token = n_cached + slots[slot] - 1
            tokens[n_tokens] = token
            n_tokens += uint64(1)
        token_offsets[text + 1] = n_tokens
    return n_words


@kernel
def extract_ngrams(
    words: np.ndarray,  # (n_words, 4) int64, from index_words
    ids: np.ndarray,  # (n_ids,) int32
    first_byte: int,
    known: np.ndarray,  # int32 byte ids of the vocabulary's words
    known_offsets: np.ndarray,  # (n_known + 1,) int64
    word_ids: np.ndarray,  # Output (n_words,) int32
    ngrams: np.ndarray,  # Output (n_ngrams,) int64 keys
    offsets: np.ndarray,  # Output (n_words + 1,) int64
) -> None:
    offsets[0] = 0
    for row in range(len(word_ids)):
        word = word_ids[row] = words[row, 0]
        source, start, stop = ids, words[row, 1], words[row, 2]
        if UNKNOWN_ID < word < len(known_offsets) - 1:
            source, start, stop = known, known_offsets[word], known_offsets[word + 1]
        offsets[row + 1] = _write_ngrams(source[start:stop], first_byte, ngrams, offsets[row])


@kernel
def _write_ngrams(ids: np.ndarray, first_byte: int, ngrams: np.ndarray, count: int) -> int:
    """Write the n-grams of one word's byte ids at ``ngrams[count]``, and return the new count."""
    previous = WORD_BOUNDARY
    current, index = _decode_utf8(ids, 0, first_byte)
    for length in range(1, MAX_OOV_LENGTH + 1):
        if current == _END:
            break
        following, index = _decode_utf8(ids, index, first_byte)
        if 0x3400 <= current < 0xA000 or 0x20000 <= current < 0x40000:  # Han: a 1-gram.
            ngrams[count] = NGRAM_FLAG | current
        else:
            last = WORD_BOUNDARY if following == _END or length == MAX_OOV_LENGTH else following
            ngrams[count] = NGRAM_FLAG | previous << 42 | current << 21 | last
            if current >= FIRST_SYLLABLE:
                count += 1
                ngrams[count] = NGRAM_FLAG | previous << 21 | current
        count += 1
        previous, current = current, following
    return count


@inline_kernel
def _decode_utf8(ids: np.ndarray, start: int, first_byte: int) -> tuple[int, int]:
    """Return the code point at ``start`` and the next index. Truncated bytes count as zeros."""
    if start >= len(ids):
        return _END, start
    lead = ids[uint64(start)] - first_byte
    if lead < 0xC0:
        return lead, start + 1
    n_trailing = 1 + (lead >= 0xE0) + (lead >= 0xF0)
    code_point = lead & 0x3F >> n_trailing
    for index in range(start + 1, start + 1 + n_trailing):
        code_point = code_point << 6 | ((ids[index] - first_byte) & 0x3F if index < len(ids) else 0)
    return code_point, start + 1 + n_trailing
