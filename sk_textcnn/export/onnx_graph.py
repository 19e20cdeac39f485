"""A fitted model as an ONNX graph, from padded ids to probabilities.

The graph sorts the texts by length and loops over chunks of about ``CHUNK_SIZE`` ids. It flattens
each chunk to a stream without padding, in which the id 0 ends each text. A node costs a runtime
about a microsecond, so look-up tables replace arithmetic where they can.
"""

from functools import partial, partialmethod
from itertools import count
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from sk_textcnn.inference.model import Model
from sk_textcnn.kernels.naive_bayes import MAX_DENSE_CLASSES
from sk_textcnn.kernels.subwords import NGRAM_FLAG, NGRAM_SHIFTS, UNKNOWN_ID, WORD_BOUNDARY
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.text.vocabulary import WordBatch
from sk_textcnn.utils.ragged import Ragged

CHUNK_SIZE = 1024
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 2)]

_BOOL, _FLOAT, _INT64 = TensorProto.BOOL, TensorProto.FLOAT, TensorProto.INT64
_HASH_PRIME = 500_000_003  # The sum of 30 squared residues fits in an int64.
_tensor_numbers = count()


class Tensor:
    """A symbolic value. Its operators add nodes to its graph; ``tensor[indices]`` is a Gather."""

    def __init__(self, graph: "Graph", name: str = "") -> None:
        self.graph, self.name = graph, name or f"t{next(_tensor_numbers)}"

    def apply(self, operator: str, other: Any) -> Any:
        return self.graph.add_node(operator, self, other)

    __add__, __sub__ = partialmethod(apply, "Add"), partialmethod(apply, "Sub")
    __mul__, __truediv__ = partialmethod(apply, "Mul"), partialmethod(apply, "Div")
    __lt__, __getitem__ = partialmethod(apply, "Less"), partialmethod(apply, "Gather")


class Graph:
    """Records nodes, as in ``op.Gather(table, indices, axis=1)``. Arrays become initializers."""

    def __init__(self) -> None:
        self.proto = helper.make_graph([], "sk_textcnn", [], [])

    def __getattr__(self, operator: str) -> Any:
        return partial(self.add_node, operator)

    def add_node(self, operator: str, *inputs: Any, n_outputs: int = 1, **attributes: Any) -> Any:
        outputs = [Tensor(self) for _ in range(n_outputs)]
        names = list(map(self._get_name, inputs)), list(map(self._get_name, outputs))
        self.proto.node.append(helper.make_node(operator, *names, **attributes))
        return outputs if n_outputs > 1 else outputs[0]

    def add_input(self, dtype: int, shape: Any, name: str = "") -> Tensor:
        tensor = Tensor(self, name)
        self.proto.input.append(helper.make_tensor_value_info(tensor.name, dtype, shape))
        return tensor

    def scatter_add(self, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        return self.ScatterElements(data, indices, updates, reduction="add")

    def sum_rows(self, table: Any, indices: Tensor) -> Tensor:
        return self.ReduceSum(self.Gather(table, indices), [1], keepdims=0)

    def map_keys(self, queries: Tensor, keys: np.ndarray, values: np.ndarray) -> Tensor:
        """Look up ``queries`` in a hash table. A missing key gives 0."""
        table = {"keys_int64s": [0, *keys.tolist()], "values_int64s": [0, *values.tolist()]}
        return self.LabelEncoder(queries, **table, default_int64=0, domain="ai.onnx.ml")

    def _get_name(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            array, value = np.asarray(value), Tensor(self)
            self.proto.initializer.append(numpy_helper.from_array(array, value.name))
        return value.name


def build_graph(model: Model, metadata: dict[str, str]) -> bytes:
    op, body, n_classes = Graph(), Graph(), len(model.classes)
    ids = op.add_input(_INT64, ["batch", "length"], "ids")
    lengths = _count_ids(op, ids, axis=1)
    n_texts = op.Shape(lengths)
    lengths, order = op.TopK(lengths, n_texts, n_outputs=2)
    chunk_sizes = op.Div(CHUNK_SIZE, op.Cast(lengths, to=_INT64) + 2) + 1  # By first text.

    _, _, start = (body.add_input(dtype, [1]) for dtype in (_INT64, _BOOL, _INT64))
    chunks = Tensor(body)
    body.proto.input.append(helper.make_tensor_sequence_value_info(chunks.name, _FLOAT, None))
    stop = start + body.Gather(chunk_sizes, start)
    logits = _Chunk(body, model, body.Gather(ids, body.Slice(order, start, stop))).compute_logits()
    for output in stop < n_texts, stop, body.SequenceInsert(chunks, logits):
        body.proto.output.add(name=output.name)

    chunks = op.SequenceConstruct(np.zeros((0, n_classes), np.float32))
    _, chunks = op.Loop([2**62], op.Less(0, n_texts), [0], chunks, body=body.proto, n_outputs=2)
    _, ranks = op.TopK(order, n_texts, largest=0, n_outputs=2)
    logits = op.ConcatFromSequence(chunks, axis=0)[ranks]
    op.add_node("Sigmoid" if model.classes.multilabel else "Softmax", logits)
    output = helper.make_tensor_value_info("probabilities", _FLOAT, ["batch", n_classes])
    op.proto.node[-1].output[0] = output.name
    op.proto.output.append(output)
    proto = helper.make_model_gen_version(op.proto, opset_imports=OPSETS)
    helper.set_model_props(proto, metadata)
    return proto.SerializeToString()


class _Chunk:
    """Adds the nodes that turn padded ``rows`` of ids into logits. A position indexes ``words``."""

    def __init__(self, op: Graph, model: Model, rows: Tensor) -> None:
        self.op, self.model, subwords = op, model, model.subword_encoder
        n_words = min(model.network.n_ids, subwords.first_byte)
        self.vocabulary = subwords.encode_known_words(np.arange(1, n_words))
        if model.encoder and model.encoder.max_length:
            rows = _truncate_rows(op, rows, model.encoder)
        is_kept = op.Pad(op.Cast(rows, to=_BOOL), [0, 0, 0, 1], True)
        stream = op.Compress(op.Pad(rows, [0, 0, 0, 1]), op.Reshape(is_kept, [-1]))
        # Gather would count a negative id from the end. Out of range, it raises an error.
        stream = op.Where(stream < 0, 2**30, op.Min(stream, model.network.n_ids))
        self.words = self.word_hashes = stream  # (n_positions,)
        if subwords.has_byte_fallback:
            self.words = op.Compress(stream, stream < n_words)
            self._extract_ngrams(op.Max(stream - n_words, -1))
        self.ends = op.Transpose(op.NonZero(op.Equal(self.words, 0)))  # (n_texts, 1)
        self.previous_ends = op.Pad(self.ends, [1, 0, -1, 0], -1)  # Position -1 is an end too.
        self.lengths = self.ends - self.previous_ends - 1
        self.max_length = op.ReduceMax(self.lengths, keepdims=0)

    def _extract_ngrams(self, codes: Tensor) -> None:
        """Decode the OOV words as ``kernels.subwords`` does. ``codes`` are bytes; -1 is a word."""
        op, byte = self.op, np.arange(256)
        is_trailing, n_trailing = byte >> 6 == 2, np.digitize(byte, [0xC0, 0xE0, 0xF0])
        lead_bits = np.where(n_trailing, (byte & 0x3F >> n_trailing) << 6 * n_trailing, byte)
        factors = np.pad(64**n_trailing // 64 ** np.arange(1, 4)[:, None], [(0, 0), (0, 1)])
        is_lead = op.Gather(np.append(~is_trailing, True), codes)
        leads = op.Compress(codes, is_lead)
        bits = op.Pad(op.Gather(np.append(np.where(is_trailing, byte & 0x3F, 0), 0), codes), [0, 3])
        trailing = bits[op.NonZero(is_lead) + np.c_[1:4]] * op.Gather(factors, leads, axis=1)
        characters = op.Gather(np.append(lead_bits, WORD_BOUNDARY), leads)
        characters += op.MatMul([1, 1, 1], trailing)

        is_word = leads < 0
        positions = op.CumSum(op.Cast(is_word, to=_INT64), 0) - 1
        is_oov = op.Equal(op.Where(is_word, 0, self.words[positions]), UNKNOWN_ID)
        windows = characters[op.Transpose(op.NonZero(is_oov)) + np.arange(-1, 2)]
        # Each character has 3 candidate keys. The model's tables lack those that don't apply.
        high, middle, low = 1 << np.array(NGRAM_SHIFTS)
        self.ngrams = op.MatMul(windows, [[high, middle, 0], [middle, low, low], [low, 0, 0]])
        self.ngram_positions = op.Compress(positions, is_oov)
        residues = op.Mod(op.Gather(self.ngrams, 0, axis=1), _HASH_PRIME) + 2**20
        self.word_hashes = op.scatter_add(self.words, self.ngram_positions, residues * residues)

    def compute_logits(self) -> Tensor:
        op, model, weights = self.op, self.model, self.model.network.weights
        embedding, table, vocabulary = model.network.embedding, weights["table"], self.vocabulary
        known = embedding.compute_vectors(vocabulary.ids, embedding.get_bags(vocabulary), table)
        vectors = self._embed_words(known, embedding.ngrams, table[embedding.ngram_rows])
        scale = np.float32(model.calibration.network)
        bias = scale * weights["output_bias"] + model.combiner.intercepts
        logits = op.Gemm(self._convolve(vectors), scale * weights["output"].T, bias)
        if not model.naive_bayes:
            return logits
        divisors = op.Sqrt(op.Cast(op.Max(self.lengths, 1), to=_FLOAT))
        return logits + self._sum_feature_scores() / divisors

    def _embed_words(self, table: np.ndarray, keys: np.ndarray, ngram_table: np.ndarray) -> Tensor:
        """Return each position's row of ``table``, plus the rows of an OOV word's n-grams."""
        op = self.op
        # Add zero rows for the padding, and for an unseen id in a model without a vocabulary.
        rows = op.Gather(np.pad(table, [(1, 1), (0, 0)]), self.words)
        if not len(keys):
            return rows
        indices = op.map_keys(self.ngrams, keys ^ NGRAM_FLAG, np.arange(len(keys)) + 1)
        targets = op.Expand(op.Unsqueeze(self.ngram_positions, [1]), [1, table.shape[1]])
        terms = op.sum_rows(np.pad(ngram_table, [(1, 0), (0, 0)]), indices)
        return op.scatter_add(rows, targets, terms)

    def _convolve(self, vectors: Tensor) -> Tensor:
        """Return the pooled features (n_texts, n_features)."""
        op, network = self.op, self.model.network
        architecture, sizes = network.architecture, network.architecture.filter_sizes
        steps = op.Range(0, self.max_length + (sizes[0] - 1 + architecture.pool_size), 1)
        # The clipping pads each text with zero vectors, and then repeats its last window.
        indices = np.concatenate([np.arange(size) for size in sizes])[:, None, None]  # In a window.
        offsets = indices + 2 - np.repeat(sizes, sizes)[:, None, None]
        limits = self.ends - np.where(indices == 0, 1, 0)
        positions = op.Max(op.Min(self.previous_ends + offsets + steps, limits), self.previous_ends)
        positions = op.Transpose(positions, perm=[1, 2, 0])
        features, name, is_max = [], architecture.activation, architecture.pooling == "max"
        for group, bias in enumerate(np.split(network.weights["filter_bias"], len(sizes))):
            windows = op.Slice(positions, [sum(sizes[:group])], [sum(sizes[: group + 1])], [2])
            filters = network.weights["filters"][architecture.get_filter_rows(group)]
            inputs = op.Reshape(vectors[windows], [0, 0, -1])  # (n_texts, n_steps, size * dim)
            maps = op.MatMul(inputs, filters.reshape(len(bias), -1).T)
            if is_max:  # No activation decreases, so it can come last.
                maps = op.ReduceMax(maps, [1], keepdims=0)
            maps += bias
            maps = maps * maps * maps if name == "cube" else op.add_node(name.capitalize(), maps)
            features.append(maps if is_max else op.Flatten(self._pool(maps, steps, sizes[group])))
        return op.Concat(*features, axis=1)

    def _pool(self, maps: Tensor, steps: Tensor, filter_size: int) -> Tensor:
        """Pool ``maps`` (n_texts, n_steps, n_filters) as ``torch_backend.POOLINGS`` does."""
        op, architecture = self.op, self.model.network.architecture
        n_windows = op.Unsqueeze(op.Max(self.lengths + (filter_size - 1), 1), [2])
        size, lowest = architecture.pool_size, np.float32(-np.inf)
        maps = op.Transpose(maps, perm=[0, 2, 1])
        values = op.Where(steps < n_windows, maps, np.float32(0))
        if architecture.pooling == "average":
            return op.ReduceSum(values, [2]) / op.Cast(n_windows, to=_FLOAT)
        if architecture.pooling == "k-max":
            _, indices = op.TopK(op.Where(steps < n_windows, maps, lowest), [size], n_outputs=2)
            indices, _ = op.TopK(indices, [size], largest=0, n_outputs=2)
            return op.GatherElements(values, indices, axis=2)
        starts = op.Unsqueeze(n_windows * np.arange(size) / size, [3])
        stops = op.Unsqueeze((n_windows * np.arange(1, size + 1) + (size - 1)) / size, [3])
        is_inside = op.Xor(steps < starts, steps < stops)
        return op.ReduceMax(op.Where(is_inside, op.Unsqueeze(maps, [2]), lowest), [3])

    def _sum_feature_scores(self) -> Tensor:
        """Return the naive Bayes scores (n_texts, n_classes) of the distinct words and bigrams."""
        op, combiner, n_classes = self.op, self.model.combiner, len(self.model.classes)
        steps = op.Range(1, self.max_length + 2, 1)
        positions, width = op.Min(self.previous_ends + steps, self.ends), op.Shape(steps)

        def select_distinct(values: Tensor) -> Tensor:
            """Return each text's positions, with -1 in place of those that repeat a value."""
            values, order = op.TopK(values[positions], width, n_outputs=2)
            is_repeat = op.Equal(values, op.Pad(values, [0, 1, 0, -1]))
            return op.Where(is_repeat, -1, op.GatherElements(positions, order, axis=1))

        slots, classes, ratios = combiner.table
        keys = slots[slots[:, 0] < 0, 0]
        ngrams = Ragged(keys, np.arange(len(keys) + 1))  # Scored as words of one n-gram each.
        ngram_scores = combiner.score_words(WordBatch(ngrams, np.zeros(len(keys), "i4"), ngrams))
        scores = self._embed_words(combiner.score_words(self.vocabulary), keys, ngram_scores)
        totals = op.sum_rows(scores, select_distinct(self.word_hashes))

        keys, ranges = slots[(slots[:, 0] > 0) & (slots[:, 0] % 2**32 > 0)].T
        bigrams = op.Pad(self.words, [1, -1]) * 2**32 + self.words
        bigrams, ratios = bigrams[select_distinct(bigrams)], ratios * combiner.weights[1]
        if n_classes <= MAX_DENSE_CLASSES:
            table = ratios[np.r_[0, ranges >> 32][:, None] + np.arange(n_classes)].astype("f4")
            return totals + op.sum_rows(table, op.map_keys(bigrams, keys, np.arange(len(keys)) + 1))
        # Expand each bigram to its sparse entries. The sums are float64, as large terms cancel.
        ranges = op.map_keys(op.Reshape(bigrams, [-1]), keys, ranges)
        counts = op.Mod(ranges, 2**32)
        stops = op.CumSum(counts, 0)
        marks = op.scatter_add(op.Expand(0, stops[[-1]] + 1), stops, op.Expand(1, op.Shape(stops)))
        owners = op.Pad(op.CumSum(marks, 0), [0, -1])
        entries = op.GatherElements(ranges / 2**32 + counts - stops, owners)
        entries += op.Range(0, stops[-1], 1)
        columns = op.Cast(op.GatherElements(classes, entries), to=_INT64)
        sums = op.Expand(0.0, op.Shape(self.ends, end=1) * (n_classes + 1))
        cells = owners / width * (n_classes + 1) + columns
        sums = op.scatter_add(sums, cells, op.GatherElements(ratios, entries))
        sums = op.Reshape(sums, [-1, n_classes + 1])  # The last column applies to every class.
        own, shared = op.Split(sums, [n_classes, 1], axis=1, n_outputs=2)
        return totals + op.Cast(own + shared, to=_FLOAT)


def _count_ids(op: Graph, rows: Tensor, axis: int) -> Tensor:
    return op.ReduceSum(op.Cast(op.Cast(rows, to=_BOOL), to=_FLOAT), [axis], keepdims=0)


def _truncate_rows(op: Graph, rows: Tensor, encoder: TextEncoder) -> Tensor:
    """Zero the ids that ``TextEncoder.truncate_rows`` drops."""
    rows = op.Compress(rows, op.Cast(_count_ids(op, rows, axis=0), to=_BOOL), axis=1)
    rows, limit = op.Pad(rows, [0, 0, 0, 1]), int(encoder.max_length or 0) + 1
    is_byte = op.Not(rows < encoder.first_optional_id)
    is_token = op.Xor(op.Cast(rows, to=_BOOL), is_byte)
    n_tokens, n_bytes = (op.CumSum(op.Cast(mask, to=_INT64), 1) for mask in (is_token, is_byte))
    is_boundary = op.And(op.Not(is_byte), n_bytes + op.Gather(n_tokens, [-1], axis=1) < limit)
    byte_limits = op.ReduceMax(op.Where(is_boundary, n_bytes, 0), [1])
    return op.Where(op.And(n_tokens < limit, op.Or(is_token, n_bytes < byte_limits + 1)), rows, 0)
