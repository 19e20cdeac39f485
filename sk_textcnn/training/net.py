"""The skorch net, adapted to ragged, weighted batches. It overrides only public methods."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import skorch.dataset
import torch
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping, PrintLog
from skorch.helper import predefined_split
from torch import Tensor

from sk_textcnn.inference.model import Model
from sk_textcnn.inference.torch_backend import Dropout, TextCNN
from sk_textcnn.training.backends import NumbaBackend, TorchBackend
from sk_textcnn.training.calibration import fit_calibration, tune_threshold
from sk_textcnn.training.callbacks import build_callbacks, has_callback
from sk_textcnn.training.config import TrainingConfig
from sk_textcnn.training.cuda_graph import CudaGraphBackend
from sk_textcnn.training.dataset import CalibrationSplit, Dataset
from sk_textcnn.training.loss import CrossEntropy, compute_accuracy, compute_mean_loss
from sk_textcnn.training.optimizers import SparseOptimizer
from sk_textcnn.utils.parallel import ThreadPool
from sk_textcnn.utils.ragged import Ragged

EVALUATION_BATCH_SIZE = 512
BACKENDS = {"numba": NumbaBackend, "torch": TorchBackend, "cuda_graph": CudaGraphBackend}


class EpochData(skorch.dataset.Dataset):
    """One epoch's samples. skorch's scoring callbacks read ``X`` and ``y``."""

    def __init__(self, samples: Dataset, n_holdout: int = 0) -> None:
        self.samples, self.X, self.y = samples, samples.ids, samples.labels
        self.n_holdout = n_holdout  # The last samples, which calibrate before they are trained on.

    def __len__(self) -> int:
        return len(self.samples)


class BatchLoader:
    """Yields the (X, y) pairs that skorch expects, shuffled if ``rng`` is given."""

    def __init__(
        self, data: EpochData, batch_size: int, rng: np.random.Generator | None = None
    ) -> None:
        self.data, self.batch_size, self.rng = data, batch_size, rng
        self.on_holdout_begin: Callable[[], object] = tuple

    def __len__(self) -> int:
        return math.ceil(len(self.data) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Dataset, Tensor]]:
        return ((batch, torch.from_numpy(batch.labels)) for batch in self.iter_batches())

    def iter_batches(self) -> Iterator[Dataset]:
        holdout_start = len(self.data) - self.data.n_holdout
        order = np.arange(len(self.data))
        if self.rng:
            self.rng.shuffle(order[:holdout_start])
            self.rng.shuffle(order[holdout_start:])
        batch_start = 0
        for batch in self.data.samples.iter_batches(self.batch_size, order):
            if batch_start <= holdout_start < batch_start + len(batch):
                self.on_holdout_begin()
            batch_start += len(batch)
            yield batch


class Net(NeuralNetClassifier):
    config_: TrainingConfig
    model_: Model  # Has the latest calibration. The network's weights are in ``module_``.
    split_: CalibrationSplit  # Its calibration set is emptied once it has been trained on.

    @classmethod
    def build(
        cls,
        model: Model,
        split: CalibrationSplit,
        validation: Dataset | None,
        config: TrainingConfig,
        n_steps: int,
        rng: np.random.Generator,
        pool: ThreadPool,
    ) -> Self:
        device, device_generator = torch.device(config.device), None
        if config.backend == "cuda_graph":
            seed = int(rng.spawn(1)[0].integers(2**63))  # Spawned, to shuffle as on the CPU.
            device_generator = torch.Generator(device).manual_seed(seed)
        dropout = Dropout(config.embedding_dropout, config.dropout, rng, device_generator)
        multilabel = model.classes.multilabel
        net = cls(
            TextCNN(model.network, dropout),
            criterion=CrossEntropy,
            optimizer=SparseOptimizer,
            optimizer__algorithm=config.optimizer,
            optimizer__pool=pool,
            lr=config.learning_rate,
            max_epochs=config.max_epochs,
            batch_size=config.batch_size,
            iterator_train=BatchLoader,
            iterator_train__rng=rng,
            iterator_valid=BatchLoader,
            iterator_valid__batch_size=EVALUATION_BATCH_SIZE,
            train_split=predefined_split(EpochData(validation)) if validation else None,
            callbacks=build_callbacks(config, n_steps, bool(validation)),
            predict_nonlinearity=torch.sigmoid if multilabel else partial(torch.softmax, dim=1),
            classes=np.arange(len(model.classes)),
            device=device,
            verbose=has_callback(config.callbacks, PrintLog),
        ).initialize()
        net.config_, net.model_, net.split_ = config, model, split
        net.backend_ = BACKENDS[config.backend](net.module_, net.optimizer_, config, pool)
        return net

    @property
    def best_epoch(self) -> int | None:
        early_stopping = dict(self.callbacks_).get("sk_textcnn_early_stopping")
        return early_stopping and early_stopping.best_epoch_

    def run_epoch(self, data: EpochData) -> bool:
        """Train for one epoch, and return whether to stop. Unlike skorch, propagate Ctrl-C."""
        try:
            self.fit_loop(data, data.y, epochs=1)
        except KeyboardInterrupt:
            # skorch's EarlyStopping raises this too.
            for _, callback in self.callbacks_:
                if isinstance(callback, EarlyStopping) and callback.misses_ == callback.patience:
                    return True
            raise
        return False

    def has_fitted(self, samples: Dataset) -> bool:
        return compute_accuracy(self.infer(samples).numpy(), samples) == 1

    def calibrate(self) -> None:
        if samples := self.split_.calibration:
            logits = self._compute_network_logits(samples)
            weights = fit_calibration(self.model_, self.split_, logits, self.config_.logit_offsets)
            self.model_ = replace(self.model_, calibration=weights)
            if samples.multilabel:
                threshold = tune_threshold(self.model_, self.split_, self.infer(samples).numpy())
                classes = replace(self.model_.classes, threshold=threshold)
                self.model_ = replace(self.model_, classes=classes)

    # Overrides of skorch's methods.

    def get_default_callbacks(self) -> list[tuple[str, Any]]:
        replaced = ("valid_loss", "valid_acc", "print_log")  # These ignore weights and calibration.
        return [entry for entry in super().get_default_callbacks() if entry[0] not in replaced]

    def get_dataset(self, X: EpochData | Ragged, y: Any = None) -> EpochData:
        if isinstance(X, EpochData):
            return X
        # A scoring callback asks for predictions, so the targets are placeholders.
        return EpochData(Dataset.from_targets(X, np.zeros(len(X)), self.model_.classes))

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer_.zero_grad()  # So that a Freezer gets the whole embedding matrix.
        super().on_epoch_begin(*args, **kwargs)

    def run_single_epoch(self, iterator: BatchLoader | None, training: bool, **kwargs: Any) -> None:
        """Skip skorch's per-batch hooks and history unless the user passed callbacks."""
        if iterator is None:
            return
        iterator.on_holdout_begin = self._finish_calibration
        if not training:
            self._record_validation_scores(iterator.data.samples)
        if self.config_.callbacks:
            super().run_single_epoch(iterator, training, **kwargs)
            return
        if training:
            self._train_batches(iterator)
        self.history.record(f"{kwargs['prefix']}_batch_count", len(iterator))

    def train_step_single(self, batch: tuple[Dataset, Tensor], **fit_params: Any) -> Any:
        loss, logits = self.backend_.backpropagate(batch[0])
        return {"loss": loss, "y_pred": logits}

    def infer(self, x: Dataset, **fit_params: Any) -> Tensor:
        words = self.model_.subword_encoder.encode(x.ids)
        network_logits = self._compute_network_logits(x)
        return torch.from_numpy(self.model_.combiner.combine(network_logits, words))

    def get_loss(self, y_pred: Tensor, y_true: Any, X: Dataset, training: bool = False) -> Tensor:
        return torch.tensor(compute_mean_loss(y_pred.numpy(), X))

    def predict(self, X: Any) -> np.ndarray:
        if self.model_.classes.multilabel:
            return (self.predict_proba(X) > 0.5).astype(np.int8)
        return super().predict(X)

    def get_all_learnable_params(self) -> Iterator[tuple[str, Tensor]]:
        """Yield only the embedding rows with a gradient, since clipping needs a dense one."""
        for name, parameter in super().get_all_learnable_params():
            gradient = parameter.grad
            if gradient is None or not gradient.is_sparse:
                yield name, parameter
            elif gradient._nnz():
                rows = parameter.detach()[gradient._indices()[0]]
                rows.grad = gradient._values()
                yield name, rows

    def _compute_network_logits(self, samples: Dataset) -> np.ndarray:
        batches = samples.iter_batches(EVALUATION_BATCH_SIZE, np.arange(len(samples)))
        return np.concatenate([self.backend_.compute_logits(batch.ids) for batch in batches])

    def _finish_calibration(self) -> None:
        self.calibrate()
        self.split_ = CalibrationSplit.from_calibration_set(self.split_.initial)

    def _train_batches(self, loader: BatchLoader) -> None:
        total_loss: Any = 0  # It stays on the GPU, since reading it would synchronize.
        for batch in loader.iter_batches():
            total_loss = total_loss + self.backend_.train_batch(batch)
            self.notify("on_batch_end", training=True)
        self.history.new_batch()
        self.history.record_batch("train_loss", float(total_loss) / len(loader.data))
        self.history.record_batch("train_batch_size", len(loader.data))

    def _record_validation_scores(self, validation: Dataset) -> None:
        """Record the scores of the calibrated model, as if training stopped at this epoch."""
        self.calibrate()
        logits = self.infer(validation).numpy()
        if validation.multilabel:  # Class weights would distort the labels' probabilities.
            logits -= self.model_.class_offsets
        else:
            class_weights = np.exp(self.model_.class_offsets)[validation.labels]
            validation = replace(validation, weights=validation.weights * class_weights)
        metrics = [("valid_loss", compute_mean_loss, min), ("valid_acc", compute_accuracy, max)]
        for name, compute_metric, get_best in metrics:
            self.history.record(name, compute_metric(logits, validation))
            scores = self.history[:, name]
            self.history.record(f"{name}_best", scores.index(get_best(scores)) == len(scores) - 1)
