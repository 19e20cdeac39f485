"""skorch's callbacks do here what they do in skorch."""

import threading

import numpy as np
import pytest
from sklearn.base import clone
from skorch import callbacks
from torch.optim.lr_scheduler import OneCycleLR


class Writer:
    """Like TensorBoard's writer and Optuna's trial, it holds a lock and can't be copied."""

    def __init__(self):
        self.lock, self.names = threading.Lock(), []

    def add_scalar(self, tag, scalar_value, global_step):
        self.names.append(tag)

    def close(self):
        pass


class Pruning(callbacks.Callback):
    """Keeps its arguments as Optuna's callback does."""

    def __init__(self, trial, monitor):
        self._trial, self._monitor = trial, monitor

    def on_epoch_end(self, net, **kwargs):
        self._trial.append(net.history[-1, self._monitor])


def test_callbacks_are_copied_shallowly(make_cnn, texts, labels):
    writer, trial = Writer(), []
    model = make_cnn(callbacks=[callbacks.TensorBoard(writer), ("p", Pruning(trial, "valid_acc"))])
    history = clone(model).fit(texts, labels).history_
    assert writer.names.count("Loss/train_loss") == 6
    assert trial == history[:, "valid_acc"]


@pytest.mark.parametrize("scoring", [callbacks.EpochScoring, callbacks.BatchScoring])
@pytest.mark.parametrize("multilabel", [False, True])
def test_scoring_callbacks_get_a_validation_set(make_cnn, texts, labels, scoring, multilabel):
    y = np.array(labels)[:, None] == ["food", "sport"] if multilabel else labels
    history = make_cnn(callbacks=[scoring("accuracy", name="scored")]).fit(texts, y).history_
    assert history[:, "scored"] == pytest.approx(history[:, "valid_acc"])


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_one_cycle_sets_the_rate_and_the_momentum(make_cnn, texts, labels, engine):
    def fit(**params):
        options = {"max_lr": 0.03, "total_steps": 60, "step_every": "batch"}
        scheduler = callbacks.LRScheduler(OneCycleLR, **options, **params)
        return make_cnn(callbacks=[scheduler], engine=engine, calibrate=False).fit(texts, labels)

    cycled, steady = fit(), fit(cycle_momentum=False)
    assert cycled.score(texts, labels) > 0.9
    assert cycled.history_[-1, "train_loss"] != steady.history_[-1, "train_loss"]


def test_scheduler_callback_replaces_the_schedule(make_cnn, texts, labels):
    level = make_cnn(callbacks=[callbacks.LRScheduler("StepLR", step_size=99)]).fit(texts, labels)
    constant = make_cnn(schedule="constant").fit(texts, labels)
    assert level.history_[:, "train_loss"] == pytest.approx(constant.history_[:, "train_loss"])


def test_print_log_prints_each_epoch(make_cnn, texts, labels, capsys):
    make_cnn(callbacks=[callbacks.PrintLog()], early_stopping=True, n_iter_no_change=None).fit(
        texts, labels
    )
    header, _, *epochs = capsys.readouterr().out.splitlines()
    assert ("valid_acc" in header, len(epochs)) == (True, 6)
