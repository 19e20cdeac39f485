"""Two PyTorch implementations of Kim's TextCNN: a textbook one, and one tuned for speed."""

import os
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

EMBEDDING_DIM, FILTER_SIZES, N_FILTERS, BATCH_SIZE, DROPOUT = 300, (3, 4, 5), 100, 50, 0.5
LEARNING_RATE = 1e-3


class TextbookCNN(nn.Module):
    """Conv2d over texts padded to the maximum length in the corpus, with dense Adam."""

    def __init__(self, vocabulary_size: int, n_classes: int, sparse: bool = False) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, EMBEDDING_DIM, padding_idx=0, sparse=sparse)
        nn.init.uniform_(self.embedding.weight[1:], -0.25, 0.25)
        self.convolutions = nn.ModuleList(map(self.create_convolution, FILTER_SIZES))
        self.output = nn.Linear(len(FILTER_SIZES) * N_FILTERS, n_classes)

    def create_convolution(self, width: int) -> nn.Module:
        return nn.Conv2d(1, N_FILTERS, (width, EMBEDDING_DIM))

    def extract_features(self, embedded: torch.Tensor) -> torch.Tensor:
        maps = [conv(embedded[:, None]).squeeze(3).relu() for conv in self.convolutions]
        return torch.cat([functional.max_pool1d(m, m.size(2)).squeeze(2) for m in maps], dim=1)

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.parameters(), LEARNING_RATE)]

    def make_batches(self, ids: np.ndarray, batch_size: int) -> list[tuple[np.ndarray, int]]:
        """Return each batch's sample indices and padded length."""
        order = torch.randperm(len(ids)).numpy()
        return [
            (order[start : start + batch_size], ids.shape[1])
            for start in range(0, len(ids), batch_size)
        ]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        features = self.extract_features(self.embedding(ids))
        return self.output(functional.dropout(features, DROPOUT, self.training))

    def train_epoch(self, ids: np.ndarray, y: np.ndarray, optimizers: list) -> None:
        self.train()
        device, batches = self.output.weight.device, self.make_batches(ids, BATCH_SIZE)
        order = np.concatenate([indices for indices, _ in batches])
        # One copy to the device for the whole epoch.
        inputs, targets = (
            torch.from_numpy(array[order])
            .to(device)
            .split([len(indices) for indices, _ in batches])
            for array in (ids, y)
        )
        for (_, length), padded, target in zip(batches, inputs, targets, strict=True):
            self.zero_grad()
            loss = functional.cross_entropy(self(padded[:, :length]), target)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
        loss.item()  # Synchronizes with the GPU.

    @torch.inference_mode()
    def compute_logits(self, ids: np.ndarray) -> np.ndarray:
        return self.eval()(torch.from_numpy(ids).to(self.output.weight.device)).cpu().numpy()

    def predict(
        self, ids: np.ndarray, batch_size: int, compute_logits: Callable | None = None
    ) -> np.ndarray:
        compute_logits = compute_logits or self.compute_logits
        predicted = np.empty(len(ids), np.int64)
        for indices, length in self.make_batches(ids, batch_size):
            predicted[indices] = compute_logits(ids[indices, :length]).argmax(axis=1)
        return predicted


class TunedCNN(TextbookCNN):
    """Conv1d on batches of similar length, a sparse embedding with SparseAdam, and fused Adam."""

    def __init__(self, vocabulary_size: int, n_classes: int) -> None:
        super().__init__(vocabulary_size, n_classes, sparse=True)

    def create_convolution(self, width: int) -> nn.Module:
        return nn.Conv1d(EMBEDDING_DIM, N_FILTERS, width)

    def extract_features(self, embedded: torch.Tensor) -> torch.Tensor:
        channels_first = embedded.mT.contiguous()
        maps = [conv(channels_first) for conv in self.convolutions]
        # max has the cheaper backward pass, and amax the cheaper forward one.
        return torch.cat([m.max(2).values if self.training else m.amax(2) for m in maps], 1).relu()

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        dense = [*self.convolutions.parameters(), *self.output.parameters()]
        return [
            torch.optim.SparseAdam(self.embedding.parameters(), LEARNING_RATE),
            torch.optim.Adam(dense, LEARNING_RATE, fused=True),
        ]

    def make_batches(self, ids: np.ndarray, batch_size: int) -> list[tuple[np.ndarray, int]]:
        lengths = np.count_nonzero(ids, axis=1)
        order = np.argsort(lengths + torch.rand(len(ids)).numpy())
        batches = [order[start : start + batch_size] for start in range(0, len(ids), batch_size)]
        shuffled = [batches[index] for index in torch.randperm(len(batches))]
        return [(indices, max(lengths[indices].max(), *FILTER_SIZES)) for indices in shuffled]


def export_to_onnx(module: TunedCNN) -> Callable[[np.ndarray], np.ndarray]:
    """Return ``compute_logits`` in ONNX Runtime, fully optimized, with torch's thread count."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    shapes = ({0: "batch", 1: "length"},)
    example = (torch.ones((2, 9), dtype=torch.int64),)
    program = torch.onnx.export(module.eval(), example, dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return lambda ids: session.run(None, {"ids": ids})[0]
