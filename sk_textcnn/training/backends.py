"""One training step, with torch's autograd or with the numba kernels.

Both backends draw the same dropout masks, and tests compare their gradients.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sk_textcnn.inference.network import ACTIVATIONS, compute_table_gradient
from sk_textcnn.inference.torch_backend import NO_DROPOUT, Dropout, TextCNN
from sk_textcnn.kernels import convolution
from sk_textcnn.kernels.matmul import multiply_transposed
from sk_textcnn.kernels.simd import allocate_aligned, copy_aligned
from sk_textcnn.training.config import TrainingConfig
from sk_textcnn.training.dataset import Dataset
from sk_textcnn.training.loss import CrossEntropy, compute_cross_entropy, smooth_targets
from sk_textcnn.training.optimizers import Gradient, SparseOptimizer
from sk_textcnn.utils.parallel import ThreadPool
from sk_textcnn.utils.ragged import Ragged


class TorchBackend:
    """The reference implementation, for any pooling on any device."""

    def __init__(
        self, module: TextCNN, optimizer: SparseOptimizer, config: TrainingConfig, pool: ThreadPool
    ) -> None:
        self.module = module
        self.optimizer = optimizer
        self.config = config
        self.pool = pool
        self.criterion = CrossEntropy()
        self.logit_offsets = module.output_bias.new_tensor(config.logit_offsets)

    def compute_logits(self, ids: Ragged) -> np.ndarray:
        """Return the network's logits without dropout, of shape (n_texts, n_classes)."""
        with torch.no_grad():
            return self.module.eval()(*self.module.build_inputs(ids))[0].cpu().numpy()

    def backpropagate(self, batch: Dataset) -> tuple[Tensor, Tensor]:
        """Set each parameter's ``grad``, and return the mean loss and the logits."""
        logits, _ = self.module.train()(*self.module.build_inputs(batch.ids))
        targets = torch.from_numpy(smooth_targets(batch, self.config.label_smoothing))
        # Not torch's weighted mean, which cancels the weights in a batch of one class.
        weights = torch.from_numpy(batch.weights / len(batch))
        losses = self.criterion(
            logits + self.logit_offsets, targets.to(logits.device), batch.multilabel
        )
        loss = losses.dot(weights.to(logits.device))
        loss.backward()
        return loss.detach(), logits.detach()

    def train_batch(self, batch: Dataset) -> Any:
        """Take one optimizer step, and return the batch's total loss."""
        self.optimizer.zero_grad()
        loss, _ = self.backpropagate(batch)
        self.optimizer.step()
        return loss * len(batch)


class _Activations(NamedTuple):
    """What the backward pass needs. ``n_words`` counts the batch's unique words."""

    bags: Ragged  # The embedding rows of each word.
    tokens: Ragged  # Each text, as indices of words.
    vectors: np.ndarray  # (n_words, embedding_dim)
    vector_mask: np.ndarray | None  # Its dropout mask.
    pooled: np.ndarray  # (n_texts, n_filters), before the activation.
    window_ends: np.ndarray  # (n_texts, n_filters): the position of each maximum.
    features: np.ndarray  # (n_texts, n_filters), after the activation and dropout.
    feature_mask: np.ndarray | None
    logits: np.ndarray  # (n_texts, n_classes)


class NumbaBackend(TorchBackend):
    """The forward and backward passes as kernels, for 1-max pooling on a CPU."""

    def compute_logits(self, ids: Ragged) -> np.ndarray:
        return self._forward(ids, NO_DROPOUT).logits

    def backpropagate(self, batch: Dataset) -> tuple[Tensor, Tensor]:
        loss, logits, gradients = self._compute_gradients(batch)
        for parameter, gradient in zip(self.module.parameters(), gradients, strict=True):
            if parameter.requires_grad:
                parameter.grad = _convert_to_tensor(gradient, len(parameter))
        return torch.tensor(loss), torch.from_numpy(logits)

    def train_batch(self, batch: Dataset) -> float:
        loss, _, gradients = self._compute_gradients(batch)
        self.optimizer.apply_with_numba(gradients)
        return loss * len(batch)

    @cached_property
    def _weights(self) -> list[np.ndarray]:
        return [parameter.detach().numpy() for parameter in self.module.parameters()]

    @cached_property
    def _row_scratch(self) -> np.ndarray:
        return np.zeros(len(self.module.table), np.uint32)

    @np.errstate(all="ignore")  # ``DivergenceCheck`` reports overflow.
    def _compute_gradients(self, batch: Dataset) -> tuple[float, np.ndarray, list[Gradient]]:
        activations = self._forward(batch.ids, self.module.dropout)
        targets = smooth_targets(batch, self.config.label_smoothing)
        logits = activations.logits + self.config.logit_offsets
        loss, grad_logits = compute_cross_entropy(
            logits, targets, batch.weights / len(batch), batch.multilabel
        )
        return loss, activations.logits, self._backward(activations, grad_logits)

    @np.errstate(all="ignore")
    def _forward(self, ids: Ragged, dropout: Dropout) -> _Activations:
        table, filters, filter_bias, output, output_bias = self._weights
        architecture, embedding = self.module.architecture, self.module.embedding
        words = embedding.subword_encoder.encode(ids)
        tokens, bags = words.texts, embedding.get_bags(words)
        vectors = embedding.compute_vectors(words.ids, bags, table, self.pool)
        vector_mask = dropout.apply_in_place(vectors, dropout.embedding_rate)
        projected = multiply_transposed(vectors, filters, self.pool)  # (n_words, n_filter_slices)

        pooled = allocate_aligned(len(tokens), len(filter_bias))
        window_ends = allocate_aligned(len(tokens), len(filter_bias), np.int32)
        inputs = projected, projected, tokens.values, tokens.offsets, architecture.lag_starts
        buffers = np.empty(len(tokens.values) + 1, np.int64), pooled, window_ends
        cost = len(tokens.values) * len(filters) / 2
        bias = copy_aligned(filter_bias)
        self.pool.parallel_for(cost, convolution.max_pool, *inputs, bias, *buffers)

        features = ACTIVATIONS[architecture.activation].apply(pooled)
        feature_mask = dropout.apply_in_place(features, dropout.feature_rate)
        logits = multiply_transposed(features, output, self.pool) + output_bias
        return _Activations(
            bags, tokens, vectors, vector_mask, pooled, window_ends, features, feature_mask, logits
        )

    def _backward(self, saved: _Activations, grad_logits: np.ndarray) -> list[Gradient]:
        _, filters, _, output, _ = self._weights
        architecture, tokens = self.module.architecture, saved.tokens
        grad_output = multiply_transposed(grad_logits.T, saved.features.T, self.pool)
        grad_pooled = multiply_transposed(grad_logits, output.T, self.pool)
        grad_pooled *= ACTIVATIONS[architecture.activation].derivative(saved.pooled)
        if saved.feature_mask is not None:
            grad_pooled *= saved.feature_mask

        grad_projected = convolution.backpropagate_max_pool(
            grad_pooled, saved.window_ends, tokens.values, tokens.offsets, architecture.lag_starts
        )
        grad_vectors, grad_filters = convolution.backpropagate_projection(
            grad_projected, saved.vectors, filters, self.module.table.requires_grad, self.pool
        )
        if saved.vector_mask is not None:
            grad_vectors *= saved.vector_mask[: len(grad_vectors)]  # No rows if it is frozen.
        grad_table = compute_table_gradient(saved.bags, grad_vectors, self._row_scratch)
        dense = grad_filters, grad_pooled.sum(0), grad_output, grad_logits.sum(0)
        return [Gradient(*grad_table), *(Gradient(None, values) for values in dense)]


def _convert_to_tensor(gradient: Gradient, n_rows: int) -> Tensor:
    values = torch.from_numpy(gradient.values)
    if gradient.rows is None:
        return values
    # This wraps the values without a copy. sparse_coo_tensor warns in some releases of torch.
    indices = torch.from_numpy(gradient.rows.astype(np.int64))
    return torch.ops.aten.embedding_sparse_backward.default(values, indices, n_rows, -1, False)
