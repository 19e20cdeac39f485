"""The network in torch: the kernels' reference implementation, for any pooling and device.

This is the only module of ``inference`` that imports torch, and it is imported on first use.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sk_textcnn.inference.naive_bayes import LogitCombiner
from sk_textcnn.inference.network import EmbeddingBagIndices, Network
from sk_textcnn.kernels.training import fill_dropout_mask
from sk_textcnn.text.vocabulary import SubwordEncoder
from sk_textcnn.utils.parallel import ThreadPool, get_cpu_quota, get_thread_count
from sk_textcnn.utils.ragged import Ragged

MAX_PADDED_POSITIONS = 2**17
CPU_BATCH_SIZE = 256  # For prediction, so that the feature maps stay in the cache.

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "identity": lambda x: x,
    "cube": lambda x: x**3,
}


@dataclass(frozen=True)
class Dropout:
    """Dropout from a private generator, so that torch and the kernels draw the same masks."""

    embedding_rate: float = 0.0
    feature_rate: float = 0.0
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    device_generator: torch.Generator | None = None  # Replaces ``rng`` in a CUDA graph.

    def apply(self, x: Tensor, rate: float) -> Tensor:
        if not rate:
            return x
        if self.device_generator:
            is_kept = torch.empty_like(x).bernoulli_(1 - rate, generator=self.device_generator)
            return x * is_kept / (1 - rate)
        return x * torch.from_numpy(self._draw_mask(x.shape, rate)).to(x.device)

    def apply_in_place(self, x: np.ndarray, rate: float) -> np.ndarray | None:
        """Return the mask, for the backward pass."""
        if not rate:
            return None
        mask = self._draw_mask(x.shape, rate)
        x *= mask
        return mask

    def _draw_mask(self, shape: tuple[int, ...], rate: float) -> np.ndarray:
        mask = np.empty(shape, np.float32)
        fill_dropout_mask(mask, self.rng.bit_generator.random_raw(mask.size // 4 + 1), float(rate))
        return mask


NO_DROPOUT = Dropout()


class TextCNN(nn.Module):
    """Equation numbers are Kim's (2014). On a CPU, the parameters share the network's memory."""

    def __init__(self, network: Network, dropout: Dropout = NO_DROPOUT) -> None:
        super().__init__()
        self.network = network
        self.architecture = network.architecture
        self.embedding = network.embedding
        self.dropout = dropout

        def wrap_weight(name: str, trainable: bool = True) -> nn.Parameter:
            # torch can't wrap the read-only arrays that worker processes receive.
            array = np.require(network.weights[name], requirements=["WRITEABLE"])
            return nn.Parameter(torch.from_numpy(array), requires_grad=trainable)

        self.table = wrap_weight("table", network.embedding.trainable)  # (n_rows, dim)
        self.filters = wrap_weight("filters")  # (n_filter_slices, dim)
        self.filter_bias = wrap_weight("filter_bias")  # (n_filters,)
        self.output = wrap_weight("output")  # (n_classes, n_features)
        self.output_bias = wrap_weight("output_bias")  # (n_classes,)

    def forward(self, vectors: Tensor, token_blocks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logits and the pooled features.

        Summing each word's projections equals ``conv1d``, which on a GPU would round to TF32.

        Parameters
        ----------
        vectors : Tensor of shape (n_words, dim)
            The embedding of each unique word.
        token_blocks : sequence of Tensors of shape (n_texts, length)
            Indices into ``vectors``, padded with -1.
        """
        dropout = self.dropout if self.training else NO_DROPOUT
        vectors = dropout.apply(vectors, dropout.embedding_rate)
        vectors = functional.pad(vectors, (0, 0, 1, 0))  # Row 0 is now the padding.
        projected = functional.linear(vectors, self.filters)  # (1 + n_words, n_filter_slices)
        projections = projected.split(self.architecture.n_filters, dim=1)
        features = torch.cat([self._pool(projections, tokens) for tokens in token_blocks])
        dropped = dropout.apply(features, dropout.feature_rate)
        return functional.linear(dropped, self.output, self.output_bias), features  # Equation 5.

    def build_inputs(self, ids: Ragged) -> tuple[Tensor, list[Tensor]]:
        """Return the arguments of ``forward``."""
        words, device = self.embedding.subword_encoder.encode(ids), self.table.device
        if self.embedding.pretrained:
            vectors = torch.from_numpy(self.embedding.get_pretrained_vectors(words.ids)).to(device)
        else:  # Copying zeros to a GPU would dominate the prediction time.
            vectors = self.table.new_zeros(len(words.ids), self.table.shape[1])
        bags = EmbeddingBagIndices.from_bags(self.embedding.get_bags(words))
        vectors = self.add_bags(vectors, *(torch.as_tensor(part, device=device) for part in bags))
        return vectors, [tokens.to(device) for tokens in _pad_in_blocks(words.texts)]

    def add_bags(
        self, vectors: Tensor, rows: Tensor, row_indices: Tensor, word_indices: Tensor
    ) -> Tensor:
        """Add the bags of ``EmbeddingBagIndices``. The sparse gradient lists each row once."""
        unique_rows = functional.embedding(rows.long(), self.table, sparse=True)
        entries = unique_rows.index_select(0, row_indices.long())
        return vectors.index_add(0, word_indices.long(), entries)

    def to_network(self) -> Network:
        arrays = (parameter.detach().cpu().numpy() for parameter in self.parameters())
        names = "table", "filters", "filter_bias", "output", "output_bias"
        return replace(self.network, weights=dict(zip(names, arrays, strict=True)))

    def _pool(self, projections: Sequence[Tensor], tokens: Tensor) -> Tensor:
        architecture = self.architecture
        activate, pool = ACTIVATIONS[architecture.activation], POOLINGS[architecture.pooling]
        biases, lengths = self.filter_bias.split(architecture.n_filters), (tokens >= 0).sum(dim=1)
        features = []
        for group, width in enumerate(architecture.filter_sizes):
            padded, scores = functional.pad(tokens + 1, (width - 1, width - 1)), biases[group]
            for offset, block in enumerate(architecture.get_filter_blocks(group)):  # Equation 2.
                words = padded[:, offset : offset + tokens.shape[1] + width - 1]
                # Not functional.embedding, whose backward pass sorts on a GPU.
                terms = projections[block].index_select(0, words.flatten())
                scores = scores + terms.unflatten(0, words.shape)  # (n_texts, n_windows, n_filters)
            n_windows = (lengths + width - 1).clamp(min=1)[:, None, None]  # 1 for an empty text.
            feature_maps = activate(scores).mT  # Equation 3.
            features.append(pool(feature_maps, n_windows, architecture.pool_size).flatten(1))
        return torch.cat(features, dim=1)


def _pad_in_blocks(tokens: Ragged) -> list[Tensor]:
    """Use several blocks where one long text would otherwise pad all the others."""
    if len(tokens) > 1 and len(tokens) * tokens.max_row_length > MAX_PADDED_POSITIONS:
        halves = tokens.iter_chunks(len(tokens.values), (len(tokens) + 1) // 2)
        return [block for _, half in halves for block in _pad_in_blocks(half)]
    return [torch.from_numpy(tokens.to_padded(max(tokens.max_row_length, 1), fill=-1))]


# A pooling takes ``maps`` (n_texts, n_filters, length), ``n_windows`` (n_texts, 1, 1), pool_size.


def _mask_padding(maps: Tensor, n_windows: Tensor, fill_value: float) -> Tensor:
    positions = torch.arange(maps.shape[2], device=maps.device)
    return torch.where(positions < n_windows, maps, fill_value)


def _pool_max(maps: Tensor, n_windows: Tensor, size: int) -> Tensor:
    return _mask_padding(maps, n_windows, -torch.inf).max(dim=2).values


def _pool_average(maps: Tensor, n_windows: Tensor, size: int) -> Tensor:
    return _mask_padding(maps, n_windows, 0).sum(dim=2, keepdim=True) / n_windows


def _pool_k_max(maps: Tensor, n_windows: Tensor, size: int) -> Tensor:
    """Return the ``size`` largest values in text order, then zeros if the text has too few."""
    maps = functional.pad(maps, (0, size))
    # The sort is stable so that the choice among ties does not depend on the padding.
    order = _mask_padding(maps, n_windows, -torch.inf).argsort(dim=2, descending=True, stable=True)
    return _mask_padding(maps, n_windows, 0).gather(2, order[:, :, :size].sort(dim=2).values)


def _pool_local_max(maps: Tensor, n_windows: Tensor, size: int) -> Tensor:
    """Return the largest value in each of ``size`` equal segments of the text."""
    positions, maxima = torch.arange(maps.shape[2], device=maps.device), []
    for segment in range(size):
        start, stop = segment * n_windows // size, ((segment + 1) * n_windows + size - 1) // size
        maxima.append(_pool_max(maps.masked_fill(positions < start, -torch.inf), stop, size))
    return torch.stack(maxima, dim=2)


POOLINGS: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "max": _pool_max,
    "k-max": _pool_k_max,
    "local-max": _pool_local_max,
    "average": _pool_average,
}


class TorchInference:
    """Prediction for a GPU, for ``engine="torch"``, and for poolings that have no kernel."""

    slice_tokens = 2**18

    def __init__(
        self,
        network: Network,
        combiner: LogitCombiner,
        subword_encoder: SubwordEncoder,
        device: Any,
        n_jobs: int | None,
    ) -> None:
        self._combiner, self._subword_encoder = combiner, subword_encoder
        self._module = TextCNN(network).requires_grad_(False).eval().to(device)
        self._n_jobs = n_jobs

    def grow_cache(self, n_tokens: int, n_jobs: int | None) -> None:
        """This backend caches no projections."""

    def compute_logits(self, ids: Ragged) -> np.ndarray:
        return self._combiner.combine(self._forward(ids, 0), self._subword_encoder.encode(ids))

    def compute_features(self, ids: Ragged) -> np.ndarray:
        return self._forward(ids, 1)

    def _forward(self, ids: Ragged, output_index: int) -> np.ndarray:
        module, order = self._module, np.argsort(ids.lengths)  # Similar lengths pad less.
        batch_size = CPU_BATCH_SIZE if module.table.is_cpu else len(ids)
        batches = map(ids.take, np.split(order, range(batch_size, len(ids), batch_size)))
        with limit_threads(self._n_jobs):
            outputs = [module(*module.build_inputs(batch))[output_index] for batch in batches]
            return torch.cat(outputs).cpu().numpy()[np.argsort(order)]


def has_device(name: Any) -> bool:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        return False
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_same_type = accelerator == torch.device(device.type)
    return is_same_type and (device.index or 0) < torch.accelerator.device_count()


def get_torch_device(engine: str, name: Any) -> torch.device | None:
    """Return the device for torch, or None for the kernels. A missing GPU falls back to the CPU."""
    device = torch.device(name if has_device(name) else "cpu")
    return None if engine == "auto" and device.type == "cpu" else device


def use_training_device(name: Any) -> AbstractContextManager[Any]:
    """Make the device current, since a CUDA graph and its generator belong to the current one."""
    device = torch.device(name)
    if device.type == "cpu":
        return nullcontext()
    try:
        gradient = torch.ones(1, 1, device=device)
        indices = torch.zeros(1, dtype=torch.long, device=device)
        torch.ops.aten.embedding_sparse_backward.default(gradient, indices, 1, -1, False)
    except RuntimeError as error:
        raise ValueError(
            f"Training needs sparse gradients, which this release of torch lacks on {device}. "
            "Upgrade torch, or use device='cpu'."
        ) from error
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


# For each running call, its thread's id and torch's thread count from before the first of them.
# A new thread inherits the count that any thread set last, so overlapping calls all restore that.
_active_calls: list[tuple[int, int]] = []


@contextmanager
def limit_threads(n_jobs: int | None, for_kernels: bool = False) -> Iterator[ThreadPool]:
    """Use ``n_jobs`` threads. ``None`` follows torch, which joblib limits in its workers.

    With ``for_kernels``, the pool gets the threads and torch gets one, since its idle threads spin.
    """
    # A lock could stay held after Ctrl-C. Two snapshots cover a call that starts or ends meanwhile.
    other_calls = _active_calls.copy()
    current_count = torch.get_num_threads()
    other_calls += _active_calls
    original_count = other_calls[0][1] if other_calls else current_count
    call = get_ident(), original_count
    is_nested = call in other_calls  # A callback may predict during a fit.
    n_threads = get_thread_count(n_jobs or min(original_count, get_cpu_quota()))
    _active_calls.append(call)
    try:
        _set_torch_threads(1 if for_kernels else n_threads)
        with ThreadPool(n_threads if for_kernels else 1) as pool:
            yield pool
    finally:
        _set_torch_threads(current_count if is_nested else original_count)
        _active_calls.remove(call)


def _set_torch_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
