"""Plots, in the style of scikit-learn's displays. They need the ``plot`` extra."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import pandas as pd

from sk_textcnn.estimators.serialization import get_fitted_steps
from sk_textcnn.tools.comparison import SCORE_NAMES
from sk_textcnn.utils import import_extra
from sk_textcnn.utils import param_validation as constraints

_CURVES = {
    "loss": {"train_loss": "Training", "valid_loss": "Validation"},
    "accuracy": {"valid_acc": "Validation"},
}
# matplotlib's default font has no Han glyphs, and it falls back only to the fonts that are listed.
_HAN_FONTS = ("CJK", "Source Han", "PingFang", "Hiragino Sans GB", "YaHei", "SimHei", "WenQuanYi")


class TrainingCurveDisplay:
    """Loss or accuracy after each epoch. Create it with ``from_estimator``.

    Training loss includes dropout and label smoothing, so it often lies above validation loss.

    Attributes
    ----------
    ax_, figure_ : matplotlib Axes and Figure
    lines_ : list of matplotlib lines
    """

    def __init__(self, history: Sequence[Mapping[str, Any]], best_epoch: int | None = None) -> None:
        self.history = history
        self.best_epoch = best_epoch

    @classmethod
    def from_estimator(cls, model: Any, *, metric: str = "loss", ax: Any = None) -> Self:
        """Plot a fitted classifier's or Pipeline's ``"loss"``, or its validation ``"accuracy"``."""
        result = get_fitted_steps(model).result
        return cls(result.history, result.best_epoch).plot(ax, metric=metric)

    def plot(self, ax: Any = None, *, metric: str = "loss") -> Self:
        """Draw on ``ax``, or on a new figure."""
        constraints.one_of(*_CURVES).check("metric", metric)
        epochs = pd.DataFrame(list(self.history)).set_index("epoch")
        curves = {name: epochs[key] for key, name in _CURVES[metric].items() if key in epochs}
        if not curves:
            raise ValueError(
                "Accuracy is recorded only on a validation set. Fit with early_stopping=True or "
                "X_val, or plot metric='loss'."
            )
        ax = _get_axes(ax, height=3.6)
        self.lines_ = [ax.plot(curve, ".-", label=name)[0] for name, curve in curves.items()]
        if self.best_epoch:
            ax.axvline(self.best_epoch, color="gray", linestyle=":", label="Best epoch")
        ax.set(xlabel="Epoch", ylabel=metric.capitalize())
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.legend()
        self.ax_, self.figure_ = ax, ax.figure
        return self


class ComparisonDisplay:
    """Each model's mean score and standard deviation. Create it with ``from_scores``.

    Attributes
    ----------
    ax_, figure_ : matplotlib Axes and Figure
    errorbar_ : matplotlib ErrorbarContainer
    """

    def __init__(self, scores: pd.DataFrame) -> None:
        self.scores = scores

    @classmethod
    def from_scores(cls, scores: pd.DataFrame, *, metric: str = "accuracy", ax: Any = None) -> Self:
        """Plot one score of the table that ``compare`` returns, the best model on top."""
        return cls(scores).plot(ax, metric=metric)

    def plot(self, ax: Any = None, *, metric: str = "accuracy") -> Self:
        """Draw on ``ax``, or on a new figure."""
        constraints.instance_of("the table from compare", pd.DataFrame).check("scores", self.scores)
        constraints.one_of(*filter(self.scores.__contains__, SCORE_NAMES)).check("metric", metric)
        scores = self.scores.sort_values(metric, na_position="first")
        means, deviations = 100 * scores[metric], 100 * scores[f"{metric}_std"].fillna(0)
        rows = range(len(scores))
        ax = _get_axes(ax, height=1.2 + 0.5 * len(scores))
        self.errorbar_ = ax.errorbar(means, rows, xerr=deviations, fmt="o", capsize=4)
        for row, mean in zip(rows, means, strict=True):
            ax.annotate(f"{mean:.1f}", (mean, row), (0, 7), textcoords="offset points", ha="center")
        names = list(map(str, scores.index))
        ax.set_yticks(rows, names, fontfamily=get_font_families(), parse_math=False)
        ax.set_ylim(-0.5, len(scores) - 0.3)
        ax.set_xlabel(f"{SCORE_NAMES[metric]}, % (mean and standard deviation over the folds)")
        ax.grid(axis="x", alpha=0.3)
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _get_axes(ax: Any, height: float) -> Any:
    pyplot = import_extra("matplotlib.pyplot", extra="plot")
    return ax or pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def get_font_families() -> list[str]:
    installed = import_extra("matplotlib.font_manager", extra="plot").get_font_names()
    han_fonts = [name for name in sorted(installed) if any(part in name for part in _HAN_FONTS)]
    return [*import_extra("matplotlib", extra="plot").rcParams["font.family"], *han_fonts]
