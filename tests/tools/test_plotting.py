import io

import pandas as pd
import pytest
from matplotlib.figure import Figure

from sk_textcnn import ComparisonDisplay, TrainingCurveDisplay


@pytest.fixture
def ax():
    return Figure().subplots()


def test_training_curves_show_the_history(make_cnn, texts, labels, ax):
    model = make_cnn(early_stopping=True).fit(texts, labels)
    display = TrainingCurveDisplay.from_estimator(model, ax=ax)
    drawn = [list(line.get_ydata()) for line in display.lines_]
    assert drawn == [model.history_[:, "train_loss"], model.history_[:, "valid_loss"]]
    assert ax.lines[-1].get_xdata()[0] == model.best_epoch_
    (line,) = display.plot(ax, metric="accuracy").lines_
    assert list(line.get_ydata()) == model.history_[:, "valid_acc"]


def test_accuracy_needs_a_validation_set(fitted, ax):
    assert len(TrainingCurveDisplay.from_estimator(fitted, ax=ax).lines_) == 1
    with pytest.raises(ValueError, match="early_stopping=True"):
        TrainingCurveDisplay.from_estimator(fitted, metric="accuracy", ax=ax)


def test_comparison_plots_means_and_deviations_in_order(ax):
    scores = pd.DataFrame({"accuracy": [0.75, 0.5], "accuracy_std": [0.125, None]}, ["$a_$", "b"])
    display = ComparisonDisplay.from_scores(scores, ax=ax)
    display.figure_.savefig(io.BytesIO())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", "$a_$"]
    bars = display.errorbar_.lines[2][0].get_segments()
    assert [bar[:, 0].tolist() for bar in bars] == [[50, 50], [62.5, 87.5]]
    with pytest.raises(ValueError, match="metric must be 'accuracy'"):
        display.plot(ax, metric="micro_f1")
