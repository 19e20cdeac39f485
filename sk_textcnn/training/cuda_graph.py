"""Training steps as CUDA graphs.

A step launches over a hundred small GPU operations, and launching takes longer than running them.
A graph launches them all at once, but needs fixed shapes. Batches are therefore padded to a few
sizes, and each size is captured once. No step synchronizes with the GPU.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sk_textcnn.inference.network import EmbeddingBagIndices
from sk_textcnn.inference.torch_backend import MAX_PADDED_POSITIONS
from sk_textcnn.training.backends import TorchBackend
from sk_textcnn.training.dataset import Dataset
from sk_textcnn.training.loss import smooth_targets

MIN_PADDED_LENGTH, MIN_CAPACITY = 32, 1024

Shapes = tuple[tuple[int, ...], ...]


class _StepInputs(NamedTuple):
    """One step's inputs, copied to the GPU as a single int32 array."""

    word_ids: Any  # (capacity,)
    rows: Any  # (capacity,). This and the next two are the padded ``EmbeddingBagIndices``.
    row_indices: Any
    word_indices: Any
    source_rows: Any  # (capacity,). Padding repeats real rows, so it writes the same update.
    tokens: Any  # (batch_size, length)
    step: Any
    n_texts: Any
    targets: Any  # (batch_size, n_classes). This and the next two are float32 viewed as int32.
    weights: Any
    learning_rate: Any


class PaddedBackend(TorchBackend):
    """The fixed-shape step that a graph captures, run eagerly. It works on any device."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        embedding, self._device = self.module.embedding, self.module.table.device
        ids = np.arange(len(embedding.bags) if embedding.pretrained else 1)
        self._pretrained = torch.from_numpy(embedding.get_pretrained_vectors(ids)).to(self._device)
        self._total_loss = torch.zeros((), device=self._device)

    def train_batch(self, batch: Dataset) -> Tensor:
        """The next step overwrites the returned tensor."""
        length = _round_up(batch.ids.max_row_length, MIN_PADDED_LENGTH)
        if self.config.batch_size * length > MAX_PADDED_POSITIONS:
            return super().train_batch(batch)
        arrays = self._pad_batch(batch, length)
        packed = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int32))
        shapes = tuple(array.shape for array in arrays)
        self.module.train()
        self.launch(partial(self._run_step, shapes, batch.multilabel), packed, shapes)
        return self._total_loss

    def launch(self, run_step: Callable[[Tensor], None], packed: Tensor, shapes: Shapes) -> None:
        run_step(packed.to(self._device))

    def _pad_batch(self, batch: Dataset, length: int) -> _StepInputs:
        embedding, batch_size = self.module.embedding, self.config.batch_size
        words = embedding.subword_encoder.encode(batch.ids)
        rows, row_indices, word_indices = EmbeddingBagIndices.from_bags(embedding.get_bags(words))
        capacity = _round_up(max(len(words.ids) + 1, len(row_indices)), MIN_CAPACITY)
        source_rows = np.arange(capacity) % max(len(rows), 1)
        targets = smooth_targets(batch, self.config.label_smoothing)
        step, learning_rate = self.optimizer.advance_step()
        return _StepInputs(
            word_ids=_pad_rows(words.ids if embedding.pretrained else words.ids[:0], capacity),
            rows=_pad_rows(rows, capacity)[source_rows],
            row_indices=_pad_rows(row_indices, capacity),
            word_indices=_pad_rows(word_indices, capacity, capacity - 1),  # An unused word.
            source_rows=source_rows,
            tokens=_pad_rows(words.texts.to_padded(length, fill=-1), batch_size, -1),
            step=np.array(step),
            n_texts=np.array(len(batch)),
            targets=_pad_rows(targets, batch_size).view(np.int32),
            weights=_pad_rows(batch.weights, batch_size).view(np.int32),
            learning_rate=np.array(learning_rate, np.float32).view(np.int32),
        )

    def _run_step(self, shapes: Shapes, multilabel: bool, packed: Tensor) -> None:
        flat_inputs = packed.split(list(map(math.prod, shapes)))
        inputs = _StepInputs(*map(Tensor.view, flat_inputs, shapes))
        self.optimizer.zero_grad()
        bags = inputs.rows, inputs.row_indices, inputs.word_indices
        vectors = self.module.add_bags(self._pretrained[inputs.word_ids], *bags)
        logits, _ = self.module(vectors, [inputs.tokens])
        logits = logits + self.logit_offsets
        losses = self.criterion(logits, inputs.targets.view(torch.float32), multilabel)
        loss = losses @ inputs.weights.view(torch.float32) / inputs.n_texts
        loss.backward()
        if (grad_table := self.module.table.grad) is not None:
            grad_table._values().copy_(grad_table._values()[inputs.source_rows])
        learning_rate = inputs.learning_rate.view(torch.float32)
        self.optimizer.apply_with_torch(inputs.step.long(), learning_rate)
        self.optimizer.zero_grad()
        torch.mul(loss.detach(), inputs.n_texts, out=self._total_loss)


class CudaGraphBackend(PaddedBackend):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._graphs: dict[Shapes, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._stream = torch.cuda.Stream(self._device)
        self._memory_pool = torch.cuda.graph_pool_handle()

    def launch(self, run_step: Callable[[Tensor], None], packed: Tensor, shapes: Shapes) -> None:
        if shapes in self._graphs:
            graph, inputs = self._graphs[shapes]
            inputs.copy_(packed.pin_memory(), non_blocking=True)
            graph.replay()
        else:
            inputs = packed.to(self._device)
            self._graphs[shapes] = self._run_and_capture(partial(run_step, inputs)), inputs

    def _run_and_capture(self, run_step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Capturing executes nothing, and needs a warm-up run that initializes the libraries."""
        graph, main_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        graph.register_generator_state(self.module.dropout.device_generator)
        self._stream.wait_stream(main_stream)
        with torch.cuda.stream(self._stream):
            run_step()
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                run_step()
            finally:
                graph.capture_end()
        main_stream.wait_stream(self._stream)
        return graph


def _round_up(size: int, min_step: int) -> int:
    """Round up to one of four sizes per doubling, to limit both the graphs and the padding."""
    step = max((1 << size.bit_length()) // 8, min_step)
    return max(math.ceil(size / step), 1) * step


def _pad_rows(array: np.ndarray, n_rows: int, fill_value: int = 0) -> np.ndarray:
    padded = np.full((n_rows, *array.shape[1:]), fill_value, array.dtype)
    padded[: len(array)] = array
    return padded
