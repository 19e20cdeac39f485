"""Offset mapping from token ids to spans of the original, unnormalized text."""

import re
from collections.abc import Callable
from functools import cache
from itertools import chain

import numpy as np

from sk_textcnn.kernels.tokenization import COMPLEX, UNRESOLVED_ID
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.text.normalization import split_between_numbers
from sk_textcnn.text.pre_tokenization import GRAPHEME, PreTokenizer
from sk_textcnn.text.scanner import (
    CodePointTable,
    allocate_segment_cache,
    factorize_strings,
    get_text_lengths,
)
from sk_textcnn.utils.ragged import Ragged

type Span = tuple[int, int]


def encode_with_offsets(encoder: TextEncoder, texts: list[str]) -> tuple[Ragged, np.ndarray]:
    """Return the texts' ids, and each id's (start, stop) in its text."""
    ids, lengths = encoder.encode(texts), get_text_lengths(texts)
    spans, needs_fallback = np.empty((len(ids.values), 2), np.int64), np.ones(len(texts), bool)
    if not callable(encoder.pre_tokenizer.analyzer):
        scanned, code_spans = encoder.look_up_words(*encoder.scanner.scan(texts, lengths))
        rows = scanned.row_indices
        needs_fallback = np.bincount(rows, scanned.values == UNRESOLVED_ID, len(texts)) > 0
        starts, stops = _align_codes(encoder.scanner.table, texts, lengths)
        joined_spans = np.stack([starts[code_spans[:, 0]], stops[code_spans[:, 1] - 1]], axis=1)
        text_starts = np.cumsum(lengths + 1) - lengths - 1
        kept = encoder.truncate_rows(scanned, joined_spans - text_starts[rows, None])
        spans[~needs_fallback[ids.row_indices]] = kept.select_rows(~needs_fallback).values
    for row in np.flatnonzero(needs_fallback & (ids.lengths > 0)):
        spans[ids.offsets[row] : ids.offsets[row + 1]] = find_token_spans(encoder, texts[row])
    return ids, spans


def _align_codes(table: CodePointTable, texts: list[str], lengths: np.ndarray) -> list[np.ndarray]:
    """Return the start and the stop of each code's source in the space-joined texts."""
    # With an empty cache, the kernel reports every segment that is not one code point.
    codes, _, characters, spans = table.run_kernel(texts, lengths, allocate_segment_cache(0, 0))
    indices = np.flatnonzero(codes.values == COMPLEX)
    spans, widths = spans[: len(indices)], np.ones(len(codes.values), np.int64)
    widths[indices] = spans[:, 1] - spans[:, 0]
    segments, inverse, _ = factorize_strings(characters.astype(np.int32), spans)
    alignments = [_align_characters(table.pre_tokenizer, segment) for segment in segments]
    starts, edges = np.cumsum(widths) - widths, []
    for side in (0, 1):
        inner = Ragged.from_rows([[span[side] for span in row] for row in alignments]).take(inverse)
        shifted = inner.replace_values(inner.values + spans[:, 0].repeat(inner.lengths))
        edges.append(Ragged(starts + side, codes.offsets).splice(indices, shifted).values)
    return edges


def find_token_spans(encoder: TextEncoder, text: str) -> list[Span]:
    """Return each id's span in ``text``: the reference for ``encode_with_offsets``."""
    words = _locate_words(encoder.pre_tokenizer, encoder.pre_tokenizer.normalize(text))
    ids, inner_spans = encoder.encode_words([word for word, _, _ in words])
    text_ids = Ragged.from_lengths(ids.values, [len(ids.values)])
    kept = encoder.truncate_rows(text_ids, np.column_stack([ids.row_indices, inner_spans]))
    spans = []
    for row, inner_start, inner_stop in kept.values.tolist():
        word, start, stop = words[row]
        spans.append((start + inner_start, stop if inner_stop == len(word) else start + inner_stop))
    if text.isascii():
        return spans
    sources = _align_characters(encoder.pre_tokenizer, text)
    return [(sources[start][0], sources[stop - 1][1]) for start, stop in spans]


def _locate_words(pre_tokenizer: PreTokenizer, normalized: str) -> list[tuple[str, int, int]]:
    """Stop words are located before removal, or a later word could match inside one."""
    words, stop = [], 0
    for chunk in pre_tokenizer.split_chunks(normalized):
        for word in pre_tokenizer.find_words(chunk):
            start = normalized.find(word, stop)
            if start < 0 or normalized[stop:start].strip() or " " in word or not word:
                start, stop = _search_word(pre_tokenizer, word, normalized, stop)
            else:
                stop = start + len(word)
            words.append((word, start, stop))
    return [entry for entry in words if entry[0] not in pre_tokenizer.stop_words]


def _search_word(pre_tokenizer: PreTokenizer, word: str, text: str, start: int) -> Span:
    """Find a word that follows text dropped by the analyzer, or that contains whitespace."""
    pattern = r"\s+".join(map(re.escape, word.split(" ")))
    matches = re.compile(pattern).finditer(text, start) if word else iter(())
    if not (first := next(matches, None)):
        raise ValueError(
            "Phrases can be located only if the analyzer returns substrings of the text, "
            f"in order, but it returned {word!r:.80} for {text!r:.80}."
        )
    for match in chain([first], matches):
        if match.start() == start or not pre_tokenizer.is_inside_word(text, match.start()):
            return match.span()
    return first.span()


def _align_characters(pre_tokenizer: PreTokenizer, text: str) -> list[Span]:
    """Return the source span in ``text`` of each character of its normalized form."""
    sources, start, normalize = [], 0, cache(pre_tokenizer.normalize)
    for part in split_between_numbers(text, pre_tokenizer.edition):
        clusters = GRAPHEME.findall(part)
        if sum(map(len, map(normalize, clusters))) != len(normalize(part)):
            clusters = _merge_composing(clusters, normalize)
        for cluster in clusters:
            sources += [(start, start + len(cluster))] * len(normalize(cluster))
            start += len(cluster)
        sources.append((start, start))  # The space that normalization inserts between numbers.
    return sources[:-1]


def _merge_composing(clusters: list[str], normalize: Callable[[str], str]) -> list[str]:
    """Merge clusters that NFKC composes, such as jamo, also across characters that are removed."""
    merged, removed = clusters[:1], ""
    for cluster in clusters[1:]:
        if not normalize(cluster):
            removed += cluster
            continue
        if len(normalize(merged[-1] + cluster)) == len(normalize(merged[-1]) + normalize(cluster)):
            merged += [removed, cluster]
        else:
            merged[-1] += removed + cluster
        removed = ""
    return [*merged, removed]
