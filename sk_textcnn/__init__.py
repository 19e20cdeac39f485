"""Kim's TextCNN as a scikit-learn estimator, fast on a CPU, for English and Chinese."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"  # The build reads the package version from this line.

# Each name is imported on first use, so that serving loads neither torch nor scikit-learn.
_MODULES = {
    "ComparisonDisplay": "tools.plotting",
    "Explanation": "inference.explanation",
    "Phrase": "inference.explanation",
    "Predictor": "predictor",
    "TextCNNClassifier": "estimators.classifier",
    "Tokenizer": "estimators.tokenizer",
    "TrainingCurveDisplay": "tools.plotting",
    "compare": "tools.comparison",
    "distill": "tools.distillation",
    "explain": "tools.explanation",
    "export_onnx": "export.files",
    "load": "estimators.serialization",
    "load_sample": "tools.datasets",
    "make_baseline": "estimators.baselines",
    "save": "estimators.serialization",
    "top_phrases": "tools.explanation",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from sk_textcnn.estimators.baselines import make_baseline as make_baseline
    from sk_textcnn.estimators.classifier import TextCNNClassifier as TextCNNClassifier
    from sk_textcnn.estimators.serialization import load as load
    from sk_textcnn.estimators.serialization import save as save
    from sk_textcnn.estimators.tokenizer import Tokenizer as Tokenizer
    from sk_textcnn.export.files import export_onnx as export_onnx
    from sk_textcnn.inference.explanation import Explanation as Explanation
    from sk_textcnn.inference.explanation import Phrase as Phrase
    from sk_textcnn.predictor import Predictor as Predictor
    from sk_textcnn.tools.comparison import compare as compare
    from sk_textcnn.tools.datasets import load_sample as load_sample
    from sk_textcnn.tools.distillation import distill as distill
    from sk_textcnn.tools.explanation import explain as explain
    from sk_textcnn.tools.explanation import top_phrases as top_phrases
    from sk_textcnn.tools.plotting import ComparisonDisplay as ComparisonDisplay
    from sk_textcnn.tools.plotting import TrainingCurveDisplay as TrainingCurveDisplay


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
