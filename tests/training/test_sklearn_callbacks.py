"""scikit-learn's callback API and metadata routing, and interruption."""

import pickle

import numpy as np
import pytest
import sklearn
from scipy import sparse
from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from sk_textcnn import Tokenizer

pytestmark = pytest.mark.skipif(
    sklearn.__version__.startswith("1.9."), reason="needs scikit-learn 1.10"
)


class StopAfterTwoEpochs(FitCallback):
    def __init__(self):
        self.events = []

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(context.task_name)

    def on_fit_task_end(self, estimator, context):
        return context.task_id == 1


def test_callback_sees_each_epoch_and_can_stop_training(make_cnn, texts, labels):
    callback = StopAfterTwoEpochs()
    model = make_cnn(calibrate=False).set_callbacks(callback).fit(texts, labels)
    assert callback.events == ["setup", "fit", "epoch", "epoch", "teardown"]
    assert pickle.loads(pickle.dumps(model)).n_iter_ == 2


def test_scoring_monitor_scores_the_model_of_each_epoch(make_cnn, fitted, texts, labels):
    monitor = ScoringMonitor(scoring_train="neg_log_loss")
    model = make_cnn().set_callbacks(monitor).fit(texts, labels)
    records = [row for row in monitor.get_logs().train_scores if row["task_name"] == "epoch"]
    scores = [row["neg_log_loss"] for row in records]
    assert len(scores) == 6
    assert scores[0] < scores[-1]
    assert np.array_equal(model.predict_proba(texts), fitted.predict_proba(texts))


def test_progress_bar_shows_the_epochs_of_a_grid_search(make_cnn, texts, labels, capsys):
    pipeline = make_pipeline(Tokenizer(), make_cnn())
    search = GridSearchCV(pipeline, {"textcnnclassifier__dropout": [0.1]}, cv=2)
    search.set_callbacks(ProgressBar(max_propagation_depth=None)).fit(texts, labels)
    assert "TextCNNClassifier" in capsys.readouterr().out


def test_validation_set_is_routed_without_a_request(make_cnn, texts, labels):
    texts, labels = list(texts), list(labels)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(Tokenizer(), make_cnn())
        pipeline.fit(texts[:240], labels[:240], X_val=texts[240:], y_val=labels[240:])
    expected = make_cnn().fit(texts[:240], labels[:240], X_val=texts[240:], y_val=labels[240:])
    assert pipeline[-1].history_[:, "valid_loss"] == expected.history_[:, "valid_loss"]


def test_training_never_calls_len_on_a_sparse_array(make_cnn, texts, labels, monkeypatch):
    """NumPy discards what ``__len__`` raises, so a KeyboardInterrupt there would be lost."""
    calls = []
    monkeypatch.setattr(sparse.csr_array, "__len__", lambda array: calls.append(array))
    model = make_cnn(warm_start=True).fit(texts, labels)
    model.fit(texts[:50], labels[:50]).partial_fit(texts, labels)
    make_cnn().fit(texts, np.array(labels)[:, None] == ["food", "sport"])
    assert not calls
