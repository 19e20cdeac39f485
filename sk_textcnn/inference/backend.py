"""The forward pass for prediction, with the numba kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from sk_textcnn.inference.naive_bayes import LogitCombiner
from sk_textcnn.inference.network import ACTIVATIONS, Network
from sk_textcnn.kernels import prediction
from sk_textcnn.kernels.convolution import max_pool
from sk_textcnn.kernels.jit import compile_for_arguments
from sk_textcnn.kernels.matmul import pack_panels
from sk_textcnn.kernels.prediction import ModelArrays, Workspace
from sk_textcnn.kernels.simd import allocate_aligned, copy_aligned
from sk_textcnn.kernels.subwords import MAX_IDS_PER_CHARACTER, MAX_NGRAMS, UNKNOWN_ID
from sk_textcnn.kernels.vocabulary import CODE_PADDING
from sk_textcnn.text.encoder import CHARACTERS_PER_TOKEN, TextEncoder
from sk_textcnn.text.scanner import PADDING, to_code_points
from sk_textcnn.text.vocabulary import SubwordEncoder
from sk_textcnn.utils.parallel import map_slices
from sk_textcnn.utils.ragged import Ragged

MAX_CACHE_BYTES = 256 * 2**20
CACHE_BLOCK_SIZE = 2048  # In words.
TOKENS_PER_CACHED_WORD = 2  # Cache one more projection for every 2 tokens scored.
WORKSPACE_CAPACITY, WORKSPACE_TEXTS = 2**13, 512  # The capacity counts characters or ids.


class InferenceBackend(Protocol):
    def grow_cache(self, n_tokens: int, n_jobs: int | None) -> None:
        """Precompute as much as scoring ``n_tokens`` more tokens amortizes."""

    def compute_features(self, ids: Ragged) -> np.ndarray: ...

    def compute_logits(self, ids: Ragged) -> np.ndarray: ...


class NumbaInference:
    """Caches the projections and naive Bayes scores of the lowest ids, the most frequent words.

    Other words are projected on each call. A cache row is only ever written with one value, and
    each call has its own workspace, so threads and forks need no lock.
    """

    def __init__(
        self, network: Network, combiner: LogitCombiner, subword_encoder: SubwordEncoder
    ) -> None:
        weights, architecture = network.weights, network.architecture
        self._network, self._n_classes = network, architecture.n_outputs
        n_slices, first_byte = len(weights["filters"]), subword_encoder.first_byte
        row_bytes = 4 * (n_slices + self._n_classes)
        self._max_cached = min(network.n_ids, first_byte, MAX_CACHE_BYTES // row_bytes)
        self._arrays = ModelArrays(
            first_byte,
            (subword_encoder.known.values, subword_encoder.known.offsets),
            network.embedding.bag_arrays,
            network.embedding.pretrained_arrays,
            weights["table"],
            pack_panels(weights["filters"]),
            architecture.lag_starts,
            copy_aligned(weights["filter_bias"]),
            pack_panels(weights["output"]),
            weights["output_bias"],
            combiner.table,
            combiner.weights,
            allocate_aligned(self._max_cached, n_slices),
            allocate_aligned(self._max_cached, self._n_classes),
        )
        self._n_cached = self._n_tokens_scored = 0
        self._free_workspaces: list[Workspace] = []
        self._score_texts: Callable[..., int] | None = None

    def grow_cache(self, n_tokens: int, n_jobs: int | None) -> None:
        self._n_tokens_scored += n_tokens
        old_size, model = self._n_cached, self._arrays
        new_size = min(self._n_tokens_scored // TOKENS_PER_CACHED_WORD, self._max_cached)
        if new_size > 2 * old_size or old_size < new_size == self._max_cached:

            def fill_rows(start: int, stop: int) -> None:
                rows = slice(old_size + start, old_size + stop)
                ids = Ragged.from_rows([range(rows.start, rows.stop)])
                outputs = model.cached_projections[rows], model.cached_scores[rows]
                with self._borrow_workspace(ids) as workspace:
                    prediction.project_words(model, workspace, 0, ids.values, ids.offsets, *outputs)

            map_slices(fill_rows, np.ones(new_size - old_size, int), CACHE_BLOCK_SIZE, n_jobs)
            self._n_cached = new_size

    def compute_features(self, ids: Ragged, window_ends: np.ndarray | None = None) -> np.ndarray:
        """Return the pooled features, and write each maximum's position to ``window_ends``."""
        features = np.empty((len(ids), self._arrays.filter_bias.size), np.float32)
        for rows, chunk in ids.iter_chunks(WORKSPACE_CAPACITY, WORKSPACE_TEXTS):
            with self._borrow_workspace(chunk) as workspace:
                ends = None if window_ends is None else window_ends[rows]
                features[rows] = self._pool_chunk(chunk, workspace, self._n_cached, ends)
        return features

    def compute_logits(self, ids: Ragged) -> np.ndarray:
        logits, n_cached = np.empty((len(ids), self._n_classes), np.float32), self._n_cached
        for rows, chunk in ids.iter_chunks(WORKSPACE_CAPACITY, WORKSPACE_TEXTS):
            with self._borrow_workspace(chunk) as workspace:
                features = self._pool_chunk(chunk, workspace, n_cached, None)
                prediction.compute_logits(self._arrays, workspace, n_cached, features, logits[rows])
        return logits

    def score_texts(
        self, encoder: TextEncoder, texts: list[str], lengths: np.ndarray
    ) -> np.ndarray:
        """Return the logits of raw texts, from the fused kernel as far as it applies."""
        if not encoder.arrays or self._network.architecture.activation != "relu":
            return self.compute_logits(encoder.encode(texts, lengths))
        logits = np.empty((len(texts), self._n_classes), np.float32)
        workspace, characters = self._take_workspace(), to_code_points(" ".join([*texts, PADDING]))
        state = encoder.scanner.table.arrays, encoder.arrays, self._arrays, workspace
        arguments = *state, self._n_cached, characters, lengths, logits
        if self._score_texts is None:
            self._score_texts = compile_for_arguments(prediction.score_texts, arguments)
        n_scored = self._score_texts(*arguments)
        while n_scored < len(texts):  # Resume if the kernel only stopped at new code points.
            remainder = characters[lengths[:n_scored].sum() + n_scored :]
            if not encoder.scanner.table.classify_new(remainder[:WORKSPACE_CAPACITY]):
                break
            inputs = self._n_cached, remainder, lengths[n_scored:], logits[n_scored:]
            n_scored += self._score_texts(*state, *inputs)
        self._free_workspaces.append(workspace)
        if n_scored < len(texts):
            ids = encoder.encode(texts[n_scored:], lengths[n_scored:])
            logits[n_scored:] = self.compute_logits(ids)
        return logits

    def score_text(self, encoder: TextEncoder, text: str) -> np.ndarray:
        if self._n_cached < self._max_cached:
            self.grow_cache(len(text) // CHARACTERS_PER_TOKEN, 1)
        return self.score_texts(encoder, [text], np.array([len(text)]))

    def _pool_chunk(
        self, ids: Ragged, workspace: Workspace, n_cached: int, window_ends: np.ndarray | None
    ) -> np.ndarray:
        model, pooled = self._arrays, workspace.pooled[: len(ids)]
        outputs = workspace.projections, workspace.word_scores
        prediction.project_words(model, workspace, n_cached, ids.values, ids.offsets, *outputs)
        tokens = workspace.tokens[: workspace.token_offsets[len(ids)]], workspace.token_offsets
        projections = model.cached_projections[:n_cached], workspace.projections
        filters = model.lag_starts, model.filter_bias
        max_pool(*projections, *tokens, *filters, workspace.addresses, pooled, window_ends, 0, 1)
        return ACTIVATIONS[self._network.architecture.activation].apply(pooled)

    @contextmanager
    def _borrow_workspace(self, ids: Ragged) -> Iterator[Workspace]:
        if (n_ids := len(ids.values)) <= WORKSPACE_CAPACITY:
            yield (workspace := self._take_workspace())
            self._free_workspaces.append(workspace)
        else:  # A single long text.
            n_words = self._network.n_ids + int(np.count_nonzero(ids.values == UNKNOWN_ID))
            yield allocate_workspace(self._network, len(ids), n_ids, min(n_ids, n_words), 0)

    def _take_workspace(self) -> Workspace:
        try:
            return self._free_workspaces.pop()
        except IndexError:
            return allocate_workspace(self._network, WORKSPACE_TEXTS, *[WORKSPACE_CAPACITY] * 3)


def allocate_workspace(
    network: Network, n_texts: int, n_tokens: int, n_words: int, n_characters: int
) -> Workspace:
    """Allocate for the worst case, since untouched pages use no memory.

    The arguments are upper bounds, and ``n_words`` counts the unique uncached words.
    """
    n_ids, n_classes = MAX_IDS_PER_CHARACTER * n_characters, network.architecture.n_outputs
    return Workspace(
        entries=np.empty(n_characters, np.int32),
        unresolved=np.empty((n_characters, 2), np.int32),
        codes=np.empty(n_characters + CODE_PADDING, np.int32),
        code_offsets=np.empty(n_texts + 1, np.int64),
        spans=np.empty((n_characters, 2), np.int32),
        span_offsets=np.empty(n_texts + 1, np.int64),
        hashes=np.empty(n_characters, np.uint64),
        ids=np.empty(n_ids, np.int32),
        id_spans=np.empty((n_ids, 2), np.int32),
        id_offsets=np.empty(n_texts + 1, np.int64),
        slots=np.empty(16 * (max(n_tokens, n_ids) + 1), np.int32),
        words=np.empty((n_words, 4), np.int64),
        tokens=np.empty(n_tokens, np.int32),
        token_offsets=np.empty(n_texts + 1, np.int64),
        word_ids=np.empty(n_words, np.int32),
        ngrams=np.empty(n_words * MAX_NGRAMS, np.int64),
        ngram_offsets=np.empty(n_words + 1, np.int64),
        bags=np.empty(n_words * (network.embedding.max_bag_size + MAX_NGRAMS), np.int32),
        bag_offsets=np.empty(n_words + 1, np.int64),
        vectors=allocate_aligned(n_words, network.dim),
        projections=allocate_aligned(n_words, len(network.weights["filters"])),
        word_scores=allocate_aligned(n_words, n_classes),
        addresses=np.empty(n_tokens + 1, np.int64),
        pooled=allocate_aligned(n_texts, network.architecture.total_filters),
        last_text_numbers=np.zeros(network.n_ids + n_words + 1, np.int64),
        feature_keys=np.empty(2 * n_tokens, np.int64),
        bigram_ranges=np.empty(n_tokens, np.int64),
        class_sums=np.empty(n_classes + 1),
    )
