"""Building an untrained network, and extending a trained one to new tokens."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from sk_textcnn.inference.network import Architecture, Embedding, Network
from sk_textcnn.kernels.hash_table import factorize
from sk_textcnn.kernels.simd import copy_aligned
from sk_textcnn.text.chinese import is_han
from sk_textcnn.text.vocabulary import SubwordEncoder, Vocabulary
from sk_textcnn.training.config import NetworkConfig
from sk_textcnn.training.dataset import TrainingData
from sk_textcnn.utils.ragged import Ragged

INITIALIZERS = ("uniform", "normal", "xavier", "kaiming")
PRETRAINED_STD = 0.4  # After standardization.

_PAPER_LIMITS = {"table": 0.25, "filters": 0.01, "output": 0.0}
_PAPER_STD = _PAPER_LIMITS["table"] / 3**0.5  # Kim matches random and pretrained variances.
# Pretrained vectors are large from the start, so the filters must start small.
_NORMAL_STDS = {"table": 0.05, "filters": 0.005, "output": 0.05}
_NGRAM_SHRINKAGE = 20  # Equivalent to three more seven-letter words with zero vectors.


@dataclass(frozen=True)
class Initializer:
    name: str
    rng: np.random.Generator

    def draw(self, layer: str, shape: tuple[int, ...], fan_in: int, fan_out: int) -> np.ndarray:
        if self.name in ("normal", "kaiming"):
            std = (2 / fan_in) ** 0.5 if self.name == "kaiming" else _NORMAL_STDS[layer]
            return self.rng.standard_normal(shape, np.float32) * std
        limit = (6 / (fan_in + fan_out)) ** 0.5 if self.name == "xavier" else _PAPER_LIMITS[layer]
        weights = self.rng.random(shape, np.float32)
        weights -= 0.5  # In place, since the embedding matrix is large.
        weights *= 2 * limit
        return weights


def initialize_network(
    config: NetworkConfig, data: TrainingData, rng: np.random.Generator
) -> Network:
    initializer, encoder = Initializer(config.init, rng), data.encoder
    subword_encoder = encoder.vocabulary.subword_encoder if encoder else SubwordEncoder()
    needs_row = data.is_training_id
    if encoder:
        # A word that is absent from training and has no vector is initialized like a rare word.
        pretrained = config.pretrained or encoder.pretrained
        needs_row[1:] |= ~pretrained.has_vector[1:] if pretrained else True
    needs_row[subword_encoder.first_byte :] = False
    embedding, table = _initialize_embedding(config, needs_row, initializer)
    embedding = replace(embedding, subword_encoder=SubwordEncoder(subword_encoder.first_byte))
    if encoder and config.subwords:
        embedding, table = _add_ngram_rows(embedding, table, config, encoder.vocabulary, needs_row)
    layers = _initialize_layers(config.architecture, config.embedding_dim, initializer)
    weights = {"table": copy_aligned(table), **layers}
    return Network(config.architecture, config.variant, embedding, weights)


def extend_network(
    network: Network, config: NetworkConfig, data: TrainingData, rng: np.random.Generator
) -> Network:
    """Return a copy with embedding rows for the new ids and for the OOV tokens' n-grams."""
    embedding, table = network.embedding, network.weights["table"]
    is_word = np.arange(data.n_ids) < embedding.subword_encoder.first_byte
    needs_row, initializer = data.is_training_id & is_word, Initializer(config.init, rng)
    embedding, word_rows = _add_word_rows(embedding, len(table), needs_row, config, initializer)

    ngrams = embedding.ngrams[:0]
    if config.subwords and embedding.trainable:
        words = embedding.subword_encoder.encode(data.training.ids)
        _, unique_texts = np.unique(data.training.text_hashes, return_index=True)
        ngrams_by_text = words.texts.take(unique_texts).expand(words.ngrams)
        ngrams = np.setdiff1d(_find_shared_ngrams(ngrams_by_text)[0], embedding.ngrams)
    embedding = embedding.add_ngrams(ngrams, first_row=len(table) + len(word_rows))

    table = np.concatenate([table, word_rows, np.zeros((len(ngrams), network.dim), np.float32)])
    layers = {name: weight.copy() for name, weight in network.weights.items() if name != "table"}
    return replace(network, embedding=embedding, weights={"table": copy_aligned(table), **layers})


def _initialize_embedding(
    config: NetworkConfig, needs_row: np.ndarray, initializer: Initializer
) -> tuple[Embedding, np.ndarray]:
    """Return the embedding and its trainable matrix. ``needs_row`` is a mask over the ids."""
    pretrained, dim = config.pretrained, config.embedding_dim
    center, scale = np.zeros(dim, np.float32), 1.0
    if pretrained and config.standardize_vectors:
        vectors = pretrained.matrix[needs_row & pretrained.has_vector]
        if len(vectors) > 1:
            center = vectors.mean(axis=0)
            target_std = _PAPER_STD if initializer.name == "uniform" else PRETRAINED_STD
            scale = target_std / (float((vectors - center).std()) or target_std)
    scale *= _count_channels(config.variant)
    empty = Embedding(Ragged.from_rows([]), config.variant != "static", pretrained, center, scale)
    embedding, table = _add_word_rows(empty, 0, needs_row, config, initializer)
    return embedding, table if len(table) else np.zeros((1, dim), np.float32)


def _add_word_rows(
    embedding: Embedding,
    first_row: int,
    needs_row: np.ndarray,
    config: NetworkConfig,
    initializer: Initializer,
) -> tuple[Embedding, np.ndarray]:
    """Give a row to each id in ``needs_row`` that has none. Returns the rows to append."""
    has_vector = np.zeros_like(needs_row)
    if embedding.pretrained:
        has_vector = embedding.pretrained.has_vector
    lacks_row = needs_row.copy() if embedding.trainable else needs_row & ~has_vector
    lacks_row[: len(embedding.bags)] &= embedding.bags.lengths == 0
    ids, dim = np.flatnonzero(lacks_row), config.embedding_dim
    is_random = ~has_vector[ids]  # A row that is added to a pretrained vector starts at zero.
    rows = np.zeros((len(ids), dim), np.float32)
    rows[is_random] = initializer.draw(
        "table", (is_random.sum(), dim), dim, max(first_row, len(ids))
    )
    rows *= _count_channels(config.variant)
    bags = _extend_bags(embedding.bags, ids, first_row + np.arange(len(ids)), len(needs_row))
    return replace(embedding, bags=bags), rows


def _add_ngram_rows(
    embedding: Embedding,
    table: np.ndarray,
    config: NetworkConfig,
    vocabulary: Vocabulary,
    has_row: np.ndarray,
) -> tuple[Embedding, np.ndarray]:
    """Add a row for each n-gram that two words share, to the bags of the words that train it."""
    ids = np.flatnonzero(has_row)
    ngrams, by_word = _find_shared_ngrams(vocabulary.subword_encoder.encode_known_words(ids).ngrams)
    rows = np.zeros((len(ngrams), table.shape[1]), np.float32)
    trains_ngrams = np.ones(len(ids), bool)
    if embedding.pretrained:
        # Characters improve a Chinese word's pretrained vector; n-grams don't improve other words'.
        is_chinese = np.array([is_han(vocabulary.words[index]) for index in ids.tolist()], bool)
        is_source = embedding.pretrained.has_vector[ids] & ~is_chinese
        vectors = embedding.get_pretrained_vectors(ids[is_source])
        rows = _estimate_ngram_vectors(vectors, by_word.select_rows(is_source), len(ngrams))
        trains_ngrams = ~is_source | config.subwords_for_pretrained
    entries = by_word.select_rows(trains_ngrams)
    entry_ids = ids[trains_ngrams][entries.row_indices]
    bags = _extend_bags(embedding.bags, entry_ids, len(table) + entries.values, len(has_row))
    embedding = replace(embedding, bags=bags).add_ngrams(ngrams, first_row=len(table))
    return embedding, np.concatenate([table, rows])


def _find_shared_ngrams(ngram_lists: Ragged) -> tuple[np.ndarray, Ragged]:
    """Return the n-grams that occur in two or more rows, and each row as indices into them."""
    ngrams, indices = factorize(ngram_lists.values)
    rows = ngram_lists.row_indices
    last_row = np.empty(len(ngrams), int)
    last_row[indices] = rows
    is_shared = np.zeros(len(ngrams), bool)
    is_shared[indices[last_row[indices] != rows]] = True
    is_kept = is_shared[indices]
    new_indices = (is_shared.cumsum(dtype=np.int32) - 1)[indices[is_kept]]
    lengths = np.bincount(rows[is_kept], minlength=len(ngram_lists))
    return ngrams[is_shared], Ragged.from_lengths(new_indices, lengths)


def _estimate_ngram_vectors(vectors: np.ndarray, by_word: Ragged, n_ngrams: int) -> np.ndarray:
    """Return vectors whose sum over a word's n-grams approximates those of similar words."""
    entries = np.ones(len(by_word.values), np.float32), by_word.values, by_word.offsets
    incidence = sparse.csr_array(entries, (len(by_word), n_ngrams)).T
    denominators = incidence @ by_word.lengths.astype(np.float32) + _NGRAM_SHRINKAGE
    return incidence @ vectors / denominators[:, None]


def _extend_bags(bags: Ragged, ids: np.ndarray, rows: np.ndarray, n_ids: int) -> Ragged:
    """Return ``n_ids`` bags, with ``rows[i]`` added to the bag of ``ids[i]``."""
    if not len(ids) and len(bags) == n_ids:
        return bags
    ids = np.concatenate([bags.row_indices, ids])
    rows = np.concatenate([bags.values, rows], dtype=np.int32)
    lengths = np.bincount(ids, minlength=n_ids)
    return Ragged.from_lengths(rows[np.argsort(ids, kind="stable")], lengths)


def _count_channels(variant: str) -> int:
    return 2 if variant == "multichannel" else 1


def _initialize_layers(
    architecture: Architecture, dim: int, initializer: Initializer
) -> dict[str, np.ndarray]:
    n_filters = architecture.n_filters
    filters = np.empty((architecture.lag_starts[-1], dim), np.float32)
    for group, width in enumerate(architecture.filter_sizes):
        shape, rows = (n_filters, width, dim), architecture.get_filter_rows(group)
        filters[rows] = initializer.draw("filters", shape, width * dim, width * n_filters)
    n_outputs, n_features = architecture.n_outputs, architecture.n_features
    return {
        "filters": filters,
        "filter_bias": np.zeros(architecture.total_filters, np.float32),
        "output": initializer.draw("output", (n_outputs, n_features), n_features, n_outputs),
        "output_bias": np.zeros(n_outputs, np.float32),
    }
