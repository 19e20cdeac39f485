"""Normalization, word splitting and vocabulary lookup for a batch of texts.

A *code* is an int32 with a normalized code point in its low 21 bits and flags above them. A
*segment* is a base character with the code points that it must be normalized with, such as marks.
``text/scanner.py`` derives the flags and each segment's codes from the reference implementation.
"""

import numpy as np
from numba import uint64

from sk_textcnn.kernels import vocabulary
from sk_textcnn.kernels.jit import inline_kernel, kernel
from sk_textcnn.kernels.simd import count_flagged, prefetch
from sk_textcnn.kernels.subwords import CODE_POINT_MASK, write_byte_ids
from sk_textcnn.kernels.vocabulary import CODE_PADDING, StringTable, get_length, match_longest

# Each code point's entry (0 until classified), the flags of a context run, and the segment cache.
type NormalizationTables = tuple[np.ndarray, int, StringTable]

SKIP, LETTER, DIGIT, HAN = (2**bit for bit in range(21, 25))  # SKIP starts no word.
JOINER = 2**25  # May continue a word, or make its letter a keycap emoji.
EXTEND = 2**26  # Continues the previous grapheme cluster or, in an entry, the previous segment.
FALLBACK = 2**27  # The reference implementation must split this code's chunk.
COMPLEX = 2**28  # The entry is not a code: its segment's codes are in the cache.
STICKY = 2**29  # The segment also takes the next base character, as after a zero-width joiner.
CONTEXTUAL = 2**30  # The segment is the whole context run, as in "1.5²" or a row of flags.
# Flags in a word table's pool: the first code of a user word, and every code equal to such a code.
USER_WORD, USER_INITIAL = 2**21, 2**22
UNCLASSIFIED = -1
SPACE = SKIP | ord(" ")
UNRESOLVED_ID = -1
MAX_HAN_RUN = 1000

_D, _E, _L, _M, _N, _R, _S, _T, _V = map(ord, "DELMNRSTV")
_APOSTROPHE, _POINT, _COMMA, _KEYCAP = map(ord, "'.,\u20e3")


@kernel
def normalize_texts(
    tables: NormalizationTables,
    characters: np.ndarray,  # uint32: the texts, each followed by a space, then CODE_PADDING more
    lengths: np.ndarray,  # (n_texts,) int64
    entries: np.ndarray,  # Scratch (longest length + 1,) int32
    codes: np.ndarray,  # Output int32, at least as long as characters and in the same layout
    offsets: np.ndarray,  # Output (n_texts + 1,) int64, into codes
    unresolved: np.ndarray,  # Output (n_unresolved, 2) int32 spans of characters
) -> int:
    """Return the union of the codes' flags, or ``UNCLASSIFIED`` if a code point has no entry.

    A segment that is not cached, or whose codes do not fit, is written as the one code ``COMPLEX``.
    """
    entry_table, context_flags, cache = tables
    spare_capacity = len(codes) - CODE_PADDING
    for length in lengths:  # lengths.sum() is slow to compile.
        spare_capacity -= length + 1
    start = count = flags = n_unresolved = offsets[0] = 0
    for text, length in enumerate(lengths):
        source, target, text_flags = characters[start:], codes[count:], np.int32(0)
        for index in range(length):
            entry = target[index] = entry_table[source[index]]
            text_flags = np.int32(text_flags | (entry or UNCLASSIFIED))
        if text_flags == UNCLASSIFIED:
            return UNCLASSIFIED
        flags |= int(text_flags) & ~COMPLEX
        stop = 0 if text_flags & COMPLEX else length  # Without segments, the text is complete.
        count += stop
        for index in range(length - stop):
            entries[index] = target[index]
        entries[length] = 0
        if text_flags & CONTEXTUAL:
            _join_runs(entries[:length], CONTEXTUAL, context_flags, SPACE)
        while stop < length:  # Each iteration writes the codes of entries[index:stop].
            index, entry, stop = stop, entries[uint64(stop)], stop + 1
            if entry & COMPLEX | entries[uint64(stop)] & EXTEND:
                stop = _find_segment_stop(entries[:length], index)
                key_id = vocabulary.find_string(cache, source, index, stop - index)
                growth = get_length(cache, key_id + 1) - (stop - index)
                if key_id and growth <= spare_capacity:
                    spare_capacity -= growth
                    for code in cache[1][cache[2][key_id + 1] : cache[2][key_id + 2]]:
                        codes[uint64(count)] = code
                        count, flags = count + 1, flags | code
                    continue
                unresolved[n_unresolved, 0], unresolved[n_unresolved, 1] = (
                    start + index,
                    start + stop,
                )
                entry, flags, n_unresolved = COMPLEX, flags | COMPLEX, n_unresolved + 1
            codes[uint64(count)] = entry
            count += 1
        codes[count : count + 1 + CODE_PADDING] = SPACE
        start += length + 1
        count = offsets[text + 1] = count + 1
    return flags


@inline_kernel
def _find_segment_stop(entries: np.ndarray, start: int) -> int:
    """A run of letters stays in one word, so ``STICKY`` does not apply to it."""
    common_flags, is_sticky = entries[start], entries[start] & STICKY
    for index in range(start + 1, len(entries)):
        entry = entries[uint64(index)]
        if not entry & EXTEND and (not is_sticky or common_flags & LETTER):
            return index
        common_flags &= entry
        is_sticky = entry & STICKY or (is_sticky if entry & EXTEND else 0)
    return len(entries)


@kernel
def _join_runs(codes: np.ndarray, trigger: int, member_flags: int, separator: int) -> None:
    """Make each run of members that contains a ``trigger`` flag into one grapheme cluster."""
    start = run_flags = 0
    for stop in range(len(codes) + 1):
        if stop < len(codes) and codes[stop] & member_flags and codes[stop] != separator:
            run_flags |= codes[stop]
            continue
        for index in range(start, stop if run_flags & trigger else start):
            codes[index] &= ~(SKIP | LETTER | HAN | JOINER)
            codes[index] |= trigger | COMPLEX | (EXTEND if index > start else 0)
        start, run_flags = stop + 1, 0


@kernel
def mark_fallback_chunks(
    codes: np.ndarray, offsets: np.ndarray, user_words: StringTable, separator: int
) -> None:
    """Make each chunk with a ``FALLBACK`` code or one of ``user_words`` a ``FALLBACK`` word."""
    for text in range(len(offsets) - 1):
        text_codes = codes[offsets[text] : offsets[text + 1] - 1]
        for index in range(len(text_codes) if len(user_words[2]) > 2 else 0):
            if match_longest(user_words, text_codes, index, len(text_codes), 0)[0]:
                text_codes[index] |= FALLBACK
        _join_runs(text_codes, FALLBACK, ~0, separator)


@kernel
def find_words(
    codes: np.ndarray, offsets: np.ndarray, spans: np.ndarray, span_offsets: np.ndarray
) -> None:
    """Write the (start, stop) of text ``i``'s words to ``spans``, from row ``span_offsets[i]``."""
    index, n_words, one = uint64(0), uint64(0), uint64(1)
    span_offsets[0] = 0
    for text in range(1, len(offsets)):
        while index < uint64(offsets[text]):
            start, code = index, codes[index]
            index += one
            if code & LETTER:
                index += count_flagged(codes, index, LETTER)
                if codes[index] & JOINER:
                    index = uint64(_find_word_stop(codes, np.intp(start)))
            elif code & SKIP:
                continue
            elif code & HAN:
                while index < start + uint64(MAX_HAN_RUN) and codes[index] & HAN:
                    index += one
            elif code & JOINER and _match_clitic(codes, np.intp(start)):
                index = start + uint64(_match_clitic(codes, np.intp(start)))
            else:
                index += count_flagged(codes, index, EXTEND)
            spans[n_words, 0], spans[n_words, 1] = start, index
            n_words += one
            index += uint64((codes[index] & SKIP) != 0)  # Avoids an unpredictable branch.
        span_offsets[text] = n_words


@kernel
def _find_word_stop(codes: np.ndarray, start: int) -> int:
    """Handle words with a ``JOINER``, such as do|n't, o'clock, 3.5 and 1,000."""
    length = _match_clitic(codes, start)
    if length:
        return start + length
    index = start + 1
    if codes[index] & CODE_POINT_MASK == _KEYCAP:
        return int(index + np.intp(count_flagged(codes, uint64(index), EXTEND)))
    while not _match_clitic(codes, index):
        if not (codes[index] & LETTER or _joins_next(codes, index)):
            break
        index += 1 if codes[index] & LETTER else 2
    return index


@kernel
def _joins_next(codes: np.ndarray, index: int) -> bool:
    joiner = codes[index] & CODE_POINT_MASK
    if (joiner == _POINT) | (joiner == _COMMA):
        is_digit_group = joiner == _POINT or codes[index + 2] & codes[index + 3] & DIGIT
        return bool(is_digit_group and codes[index - 1] & codes[index + 1] & DIGIT)
    return bool(codes[index] & JOINER and joiner != _KEYCAP and codes[index + 1] & LETTER)


@kernel
def _match_clitic(codes: np.ndarray, start: int) -> int:
    """Return the length of n't, 's, 'd, 'm, 're, 've or 'll if no letter follows, or else 0."""
    mask, length = CODE_POINT_MASK & ~32, 0  # Also converts ASCII letters to uppercase.
    first, second, third = codes[start], codes[start + 1], codes[start + 2] & mask
    if first & CODE_POINT_MASK == _APOSTROPHE:
        second &= mask
        if (second == _S) | (second == _D) | (second == _M):
            length = 2
        elif (second == _R) | (second == _V) | (second == _L):
            length = 3 if third == (_L if second == _L else _E) else 0
    elif first & mask == _N and second & CODE_POINT_MASK == _APOSTROPHE and third == _T:
        length = 3
    return 0 if codes[start + length] & LETTER else length


@inline_kernel
def _match_han(table: StringTable, codes: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Return the longest match that splits no user word or precedes a multi-character word."""
    end = stop + 1
    while True:
        word, length = match_longest(table, codes, start, end - 1, 0)
        end = start + length
        if length == 1 or not table[1][table[2][word + 1] - 1] & USER_INITIAL:
            return word, length
        is_overlap = match_longest(table, codes, end - 1, stop, USER_WORD)[0]
        if not is_overlap or match_longest(table, codes, end, stop, 0)[1] > 1:  # 其中/国际
            return word, length


@kernel
def look_up_words(
    table: StringTable,  # The vocabulary, then the stop words from id n_ids on
    n_ids: int,
    first_byte: int,  # Equal to n_ids if the vocabulary has no byte fallback
    words: tuple[np.ndarray, np.ndarray, np.ndarray],  # The codes, spans and span offsets
    hashes: np.ndarray,  # Scratch (n_spans,) uint64
    ids: np.ndarray,  # Output int32
    id_spans: np.ndarray,  # Output (len(ids), 2) int32: each id's span of codes
    id_offsets: np.ndarray,  # Output (n_texts + 1,) int64
) -> None:
    """Convert words to ids. OOV Han is segmented by longest match, and the rest becomes bytes.

    A ``FALLBACK`` word, or an OOV word without byte fallback, becomes ``UNRESOLVED_ID``.
    """
    (slots, pool, offsets), (codes, spans, span_offsets) = table, words
    for span in range(span_offsets[-1]):  # Each pass prefetches what the next pass reads.
        start, stop = int(spans[span, 0]), int(spans[span, 1])
        hashes[span] = vocabulary.hash_string(codes, start, stop - start)
        prefetch(slots, vocabulary.get_home_slot(slots, hashes[span]), 0)
    for span in range(span_offsets[-1]):
        word = slots[vocabulary.get_home_slot(slots, hashes[span])] >> 32
        prefetch(pool, offsets[uint64(word)], 0)

    count = id_offsets[0] = 0
    for text in range(len(span_offsets) - 1):
        for span in range(uint64(span_offsets[text]), uint64(span_offsets[text + 1])):
            start, stop, word = int(spans[span, 0]), int(spans[span, 1]), UNRESOLVED_ID
            if not codes[uint64(start)] & FALLBACK:
                word = vocabulary.probe_table(table, codes, start, stop - start, hashes[span])[0]
                word *= get_length(table, word) == stop - start  # A prefix is not a match.
            if word or first_byte == n_ids:
                ids[uint64(count)] = word or UNRESOLVED_ID
                id_spans[uint64(count), 0], id_spans[uint64(count), 1] = start, stop
                count += word < n_ids
                continue

            is_han = True
            for index in range(uint64(start), uint64(stop)):
                is_han &= (codes[index] & HAN) != 0
            while start < stop:
                length, first_id = stop - start, count
                if is_han:
                    word, length = _match_han(table, codes, start, stop)
                if word:
                    ids[count] = word
                    count += word < n_ids
                else:
                    count = write_byte_ids(codes[start : start + length], first_byte, ids, count)
                for row in range(first_id, count):
                    id_spans[row, 0], id_spans[row, 1] = start, start + length
                start += length
        id_offsets[text + 1] = count
