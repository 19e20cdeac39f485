"""The fused kernel from raw texts to logits, which calls the other kernels.

It processes a chunk of texts at a time in a reusable ``Workspace``, to stay within the CPU cache.
A word's projection is its vector times the filter matrix. Ids below ``n_cached`` have it cached.
"""

from typing import NamedTuple

import numpy as np

from sk_textcnn.kernels import tokenization
from sk_textcnn.kernels.convolution import max_pool
from sk_textcnn.kernels.embedding_bag import fill_pretrained_vectors, gather_bags, sum_bags
from sk_textcnn.kernels.jit import kernel
from sk_textcnn.kernels.matmul import multiply_panels
from sk_textcnn.kernels.naive_bayes import (
    LogRatioTable,
    add_naive_bayes_scores,
    extract_features,
    score_words,
)
from sk_textcnn.kernels.subwords import extract_ngrams, index_words
from sk_textcnn.kernels.vocabulary import CODE_PADDING, StringTable

Array = np.ndarray


class EncoderArrays(NamedTuple):
    """A ``TextEncoder``, as the tokenization kernels read it."""

    word_table: StringTable
    n_ids: int
    first_byte: int  # The id of byte 0. An OOV word is ``<unk>``, then an id for each UTF-8 byte.
    max_length: int


class ModelArrays(NamedTuple):
    """A fitted model. Floats are float32 unless noted."""

    first_byte: int  # The id of byte 0.
    known_bytes: tuple[Array, Array]  # The byte ids of each vocabulary word, and their offsets.
    bags: tuple[Array, Array, Array]  # The first arguments of ``gather_bags``.
    pretrained: tuple[Array, Array, Array, np.float32]  # Those of ``fill_pretrained_vectors``.
    table: Array  # (n_rows, dim): the embedding matrix.
    filter_panels: Array  # The filter matrix in column blocks, from ``pack_panels``.
    lag_starts: Array  # (max_width + 1,) int64: filter matrix offsets; see ``kernels.convolution``.
    filter_bias: Array  # (n_filters,)
    output_panels: Array
    output_bias: Array  # (n_classes,)
    log_ratios: LogRatioTable
    logit_weights: Array  # (3 + n_classes,) float64; see ``score_words``.
    cached_projections: Array  # (max_cached, n_filter_slices): a column per filter and position.
    cached_scores: Array  # (max_cached, n_classes)


class Workspace(NamedTuple):
    """Scratch buffers, in the order of use. ``n_words`` counts the unique uncached words."""

    entries: Array  # (n_characters,) int32: each character's normalization table entry.
    unresolved: Array  # (n_characters, 2) int32
    codes: Array  # (n_characters + CODE_PADDING,) int32: normalized code points with flags.
    code_offsets: Array
    spans: Array  # (n_characters, 2) int32: the start and stop of each word in ``codes``.
    span_offsets: Array  # (n_texts + 1,) int64, like all offsets by text.
    hashes: Array  # (n_characters,) uint64: one for each span.
    ids: Array  # (n_ids,) int32, with the byte ids of OOV tokens.
    id_spans: Array  # (n_ids, 2) int32
    id_offsets: Array
    slots: Array  # int32: memory for a temporary hash table.
    words: Array  # (n_words, 4) int64; see ``index_words``.
    tokens: Array  # (n_tokens,) int32: an id below n_cached, or n_cached plus a row of ``words``.
    token_offsets: Array
    word_ids: Array  # (n_words,) int32
    ngrams: Array  # int64: the character n-gram keys of each word.
    ngram_offsets: Array  # (n_words + 1,) int64
    bags: Array  # int32: the embedding rows of each word.
    bag_offsets: Array  # (n_words + 1,) int64
    vectors: Array  # (n_words, dim) float32
    projections: Array  # (n_words, n_filter_slices) float32
    word_scores: Array  # (n_words, n_classes) float32
    addresses: Array  # (n_tokens + 1,) int64; see ``max_pool``.
    pooled: Array  # (n_texts, n_filters) float32
    last_text_numbers: Array  # int64; see ``extract_features``.
    feature_keys: Array  # (2 * n_tokens,) int64
    bigram_ranges: Array  # (n_tokens,) int64
    class_sums: Array  # (n_classes + 1,) float64


@kernel
def score_texts(
    tables: tokenization.NormalizationTables,
    encoder: EncoderArrays,
    model: ModelArrays,
    workspace: Workspace,
    n_cached: int,
    characters: Array,  # As for ``normalize_texts``.
    lengths: Array,  # (n_texts,) int64
    logits: Array,  # (n_texts, n_classes) float32: the output.
) -> int:
    """Compute the logits of a network with ReLU, and return the number of texts scored.

    It stops at the first chunk that needs the Python tokenizer, truncation or a larger workspace.
    """
    capacity = 3 * (len(workspace.codes) - CODE_PADDING) // 4  # Normalization may expand texts.
    first = start = 0
    while first < len(lengths) and lengths[first] < capacity:
        stop, size, max_stop = first, 0, min(len(lengths), first + len(workspace.pooled))
        while stop < max_stop and size + lengths[stop] < capacity:
            stop, size = stop + 1, size + lengths[stop] + 1
        if not _encode_chunk(tables, encoder, workspace, characters[start:], lengths[first:stop]):
            break
        _score_chunk(model, workspace, n_cached, logits[first:stop])
        first, start = stop, start + size
    return first


@kernel
def _encode_chunk(
    tables: tuple, encoder: EncoderArrays, workspace: Workspace, characters: Array, lengths: Array
) -> bool:
    """Fill ``workspace.ids``, and return whether they are complete."""
    codes, offsets = workspace.codes, workspace.code_offsets[: len(lengths) + 1]
    buffers = workspace.entries, codes, offsets, workspace.unresolved
    flags = tokenization.normalize_texts(tables, characters, lengths, *buffers)
    if flags & (tokenization.COMPLEX | tokenization.FALLBACK):
        return False
    words = codes, workspace.spans, workspace.span_offsets[: len(offsets)]
    tokenization.find_words(codes, offsets, *words[1:])
    outputs = workspace.hashes, workspace.ids, workspace.id_spans, workspace.id_offsets
    tokenization.look_up_words(
        encoder.word_table, encoder.n_ids, encoder.first_byte, words, *outputs
    )
    for text in range(len(lengths)):
        if workspace.id_offsets[text + 1] - workspace.id_offsets[text] > encoder.max_length:
            return False
    return True


@kernel
def _score_chunk(model: ModelArrays, workspace: Workspace, n_cached: int, logits: Array) -> None:
    n_texts = len(logits)
    ids, id_offsets = workspace.ids, workspace.id_offsets[: n_texts + 1]
    uncached = workspace.projections
    project_words(model, workspace, n_cached, ids, id_offsets, uncached, workspace.word_scores)
    pooled, cached = workspace.pooled[:n_texts], model.cached_projections[:n_cached]
    tokens = workspace.tokens[: workspace.token_offsets[n_texts]], workspace.token_offsets
    filters = model.lag_starts, model.filter_bias
    max_pool(cached, uncached, *tokens, *filters, workspace.addresses, pooled, None, 0, 1)
    for text in range(n_texts):
        for index in range(pooled.shape[1]):
            pooled[text, index] = max(pooled[text, index], np.float32(0))
    compute_logits(model, workspace, n_cached, pooled, logits)


@kernel
def project_words(
    model: ModelArrays,
    workspace: Workspace,
    n_cached: int,
    ids: Array,  # (n_ids,) int32
    offsets: Array,  # (n_texts + 1,) int64
    projections: Array,  # (n_words, n_filter_slices) float32: an output.
    scores: Array,  # (n_words, n_classes) float32: the output for naive Bayes.
) -> None:
    """Fill ``workspace.tokens``, and project and score each unique uncached word."""
    slots = workspace.slots[: _clear_slots(workspace.slots, 2 * offsets[-1])]
    words, tokens = workspace.words, (workspace.tokens, workspace.token_offsets)
    n_words = index_words(ids, offsets, model.first_byte, n_cached, slots, words, *tokens)
    word_ids, vectors = workspace.word_ids[:n_words], workspace.vectors[:n_words]
    subwords = word_ids, workspace.ngrams, workspace.ngram_offsets
    extract_ngrams(words, ids, model.first_byte, *model.known_bytes, *subwords)
    gather_bags(*model.bags, *subwords, workspace.bags, workspace.bag_offsets)
    fill_pretrained_vectors(*model.pretrained, word_ids, vectors)
    sum_bags((workspace.bags, workspace.bag_offsets), model.table, vectors, 0, 1)
    multiply_panels(vectors, model.filter_panels, projections)
    if len(model.log_ratios.slots):
        score_words(model.log_ratios, model.logit_weights, *subwords, workspace.class_sums, scores)


@kernel
def compute_logits(
    model: ModelArrays, workspace: Workspace, n_cached: int, features: Array, logits: Array
) -> None:
    """Apply the output layer to ``features``, and add naive Bayes for ``workspace.tokens``."""
    multiply_panels(features, model.output_panels, logits)
    for text in range(len(logits)):
        for index in range(logits.shape[1]):
            logits[text, index] += model.output_bias[index]
    keys, offsets = workspace.feature_keys, workspace.token_offsets[: len(logits) + 1]
    if len(model.log_ratios.slots):
        max_length = 0
        for text in range(len(logits)):
            max_length = max(max_length, offsets[text + 1] - offsets[text])
        slots = workspace.slots[: _clear_slots(workspace.slots, 8 * max_length)]
        tokens = workspace.tokens, offsets, n_cached, workspace.word_ids
        extract_features(*tokens, workspace.last_text_numbers, slots, keys)
    inputs = model.cached_scores[:n_cached], workspace.word_scores, keys, offsets
    buffers = workspace.bigram_ranges, workspace.class_sums
    add_naive_bayes_scores(model.log_ratios, model.logit_weights, *inputs, *buffers, logits)


@kernel
def _clear_slots(slots: Array, min_size: int) -> int:
    """Zero the first slots, and return their count: the first power of two above ``min_size``."""
    size = 1
    while size <= min_size:
        size *= 2
    slots[:size] = 0
    return size
