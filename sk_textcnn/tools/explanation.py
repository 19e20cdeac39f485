"""Attribution of an estimator's predictions to phrases."""

from itertools import compress
from typing import Any

import pandas as pd

from sk_textcnn.estimators.serialization import get_fitted_steps
from sk_textcnn.inference.explanation import Explainer, Explanation
from sk_textcnn.inference.labels import LabelEncoding
from sk_textcnn.inference.model import Model
from sk_textcnn.predictor import Predictor
from sk_textcnn.text.inputs import check_texts
from sk_textcnn.utils import param_validation as constraints


def explain(model: Any, texts: Any, label: Any = None) -> list[Explanation]:
    """Decompose each text's score exactly into the contributions of its phrases.

    Parameters
    ----------
    model : TextCNNClassifier, Pipeline of a Tokenizer and one, or Predictor
        Fitted, with ``pooling="max"``.
    texts : iterable of str, or table of text columns
        Several columns are joined, and the phrases' offsets refer to the joined text.
    label : default=None
        The class to explain. ``None`` is the one that scores highest for each text.

    Returns
    -------
    list of Explanation
        Each prints as a table, and renders in a notebook as highlighted text.

    Examples
    --------
    >>> from sk_textcnn import TextCNNClassifier
    >>> model = TextCNNClassifier(random_state=0).fit(["a great film", "a dull film"], ["+", "-"])
    >>> (explanation,) = explain(model, ["Such a GREAT film"])
    >>> explanation.label, "GREAT" in explanation.phrases[0].text
    ('+', True)
    """
    return Predictor(_get_model(model)).explain(texts, label)


def top_phrases(model: Any, texts: Any, n: int = 10, min_count: int = 3) -> pd.DataFrame:
    """Return each class's highest-weighted phrases, in the texts predicted as that class.

    Parameters
    ----------
    model, texts
        As in ``explain``.
    n : int, default=10
        Number of phrases for each class.
    min_count : int, default=3
        Omit phrases that contributed fewer times, since their mean is unreliable.

    Returns
    -------
    DataFrame
        ``label``, the normalized ``phrase``, its mean ``weight`` and its ``count``.
    """
    constraints.POSITIVE_INT.check("n", n)
    constraints.POSITIVE_INT.check("min_count", min_count)
    explainer = Explainer(_get_model(model))
    texts = check_texts(texts, explainer.encoder.column_names)
    classes, normalize = explainer.model.classes, explainer.encoder.pre_tokenizer.normalize
    predicted, tables = explainer.model.predict_blocks([texts], LabelEncoding.predict_indicator), []
    for index, label in enumerate(classes.values):
        explanations = explainer.explain(list(compress(texts, predicted[:, index])), label)
        rows = [(normalize(p.text), p.weight) for each in explanations for p in each.phrases]
        weights = pd.DataFrame(rows, columns=["phrase", "weight"]).astype({"weight": float})
        table = weights.groupby("phrase").weight.agg(weight="mean", count="size")
        table = table[table["count"] >= min_count]
        tables.append(table.nlargest(n, "weight").reset_index().assign(label=label))
    return pd.concat(tables, ignore_index=True)[["label", "phrase", "weight", "count"]]


def _get_model(model: Any) -> Model:
    return model._model if isinstance(model, Predictor) else get_fitted_steps(model).model
