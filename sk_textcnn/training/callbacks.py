"""The built-in skorch callbacks, and the handling of the user's."""

import copy
import math
from collections.abc import Iterable
from typing import Any

from skorch.callbacks import Callback, EarlyStopping
from skorch.callbacks.scoring import ScoringBase
from tqdm.auto import tqdm

from sk_textcnn.training.config import TrainingConfig


def build_callbacks(config: TrainingConfig, n_steps: int, has_validation: bool) -> list[Any]:
    callbacks: list[Any] = [DivergenceCheck()]
    if config.max_norm is not None:
        callbacks.append(MaxNorm(config.max_norm))
    # Shallow copies: each fit has its own counters, but shares a log writer or an Optuna trial.
    for entry in config.callbacks:
        callback = copy.copy(_strip_name(entry))
        callbacks.append((entry[0], callback) if isinstance(entry, tuple) else callback)
    if config.verbose:
        callbacks.append(ProgressBar(n_steps))
    if has_validation and config.monitor:  # Last, because stopping skips the later callbacks.
        early_stopping = EarlyStopping(
            monitor={"loss": "valid_loss", "accuracy": "valid_acc"}[config.monitor],
            lower_is_better=config.monitor == "loss",
            patience=config.n_iter_no_change or math.inf,
            threshold=0,
            load_best=True,
            sink=_ignore_message,
        )
        callbacks.append(("sk_textcnn_early_stopping", early_stopping))
    return callbacks


def has_callback(callbacks: Iterable[Any], callback_type: type) -> bool:
    return any(isinstance(_strip_name(entry), callback_type) for entry in callbacks)


def needs_validation(entry: Any) -> bool:
    """Whether a user's callback scores the validation set or monitors its scores."""
    callback = _strip_name(entry)
    if isinstance(callback, ScoringBase):
        return not callback.on_train
    # Optuna's pruning callback stores the metric's name as ``_monitor``.
    return any("valid" in str(getattr(callback, name, "")) for name in ("monitor", "_monitor"))


def _strip_name(entry: Any) -> Any:
    return entry[-1] if isinstance(entry, tuple) else entry


def _ignore_message(message: str) -> None:
    """Unlike a lambda, this can be pickled by a ``Checkpoint``."""


class MaxNorm(Callback):
    """Clip the L2 norm of each class's output weights after every step."""

    def __init__(self, limit: float) -> None:
        self.limit = limit

    def on_batch_end(self, net: Any, training: bool, **kwargs: Any) -> None:
        if training:
            net.module_.output.detach().renorm_(2, 0, self.limit)


class DivergenceCheck(Callback):
    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        self._check_finite(net, net.history[-1, "train_loss"])

    def on_train_end(self, net: Any, **kwargs: Any) -> None:
        # No loss is computed after the last step, so check the weights.
        self._check_finite(net, sum(weight.sum().item() for weight in net.module_.parameters()))

    def _check_finite(self, net: Any, value: float) -> None:
        if not math.isfinite(value):
            raise ValueError(
                f"Training diverged in epoch {len(net.history)}: the loss or the weights became "
                f"NaN or infinite. Lower learning_rate, which is {net.lr:g}."
            )


class ProgressBar(Callback):
    """One progress bar for all epochs, on standard error."""

    def __init__(self, n_steps: int) -> None:
        self.n_steps = n_steps

    def __getstate__(self) -> dict[str, Any]:
        return {"n_steps": self.n_steps}  # A Checkpoint may pickle the net; ``bar_`` has a stream.

    def on_train_begin(self, net: Any, **kwargs: Any) -> None:
        self.bar_ = tqdm(total=self.n_steps, desc="Training", unit="batch")

    def on_train_end(self, net: Any, **kwargs: Any) -> None:
        self.bar_.close()

    def on_batch_end(self, net: Any, training: bool, **kwargs: Any) -> None:
        if training:
            self.bar_.update()

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        epoch = net.history[-1]
        names = ("epoch", "train_loss", "valid_loss", "valid_acc")
        self.bar_.set_postfix({name: epoch[name] for name in names if name in epoch})
