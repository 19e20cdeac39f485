"""A saved model for serving."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from sk_textcnn.inference.explanation import Explainer, Explanation, Explanations
from sk_textcnn.inference.labels import LabelEncoding, predict_above_thresholds, resolve_thresholds
from sk_textcnn.inference.model import LogitDecoder, Model
from sk_textcnn.persistence.container import ModelSource, from_json, get_source_name
from sk_textcnn.persistence.schema import ModelReader
from sk_textcnn.text.inputs import check_texts, is_single_text, iter_text_blocks, to_feature_names
from sk_textcnn.utils import param_validation as constraints


class Predictor:
    """Predicts from raw texts with a saved model, without torch, scikit-learn or pandas.

    Create one with ``Predictor.load``. It gives the same results as the estimator that was saved,
    and may be called from several threads and after a fork.

    Attributes
    ----------
    classes_ : ndarray
        The labels, in the order of ``predict_proba``'s columns.
    multilabel : bool
        Whether a text may have several labels.
    decision_threshold_ : float, dict or None
        That of the saved classifier.
    feature_names_in_ : ndarray of str
        The text columns, if the model was fitted on named columns. They are selected by name.

    Examples
    --------
    >>> import tempfile
    >>> from sk_textcnn import TextCNNClassifier, save
    >>> model = TextCNNClassifier(random_state=0).fit(["good", "bad"], ["pos", "neg"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(model, f"{directory}/reviews.model")
    ...     predictor = Predictor.load(f"{directory}/reviews.model")
    >>> predictor.predict(["Good!"]).tolist()
    ['pos']
    """

    def __init__(self, model: Model, n_jobs: int | None = None) -> None:
        constraints.N_JOBS.check("n_jobs", n_jobs)
        self._model = model
        self._column_names = model.encoder.column_names if model.encoder else ()
        self.n_jobs = n_jobs
        self.classes_ = model.classes.values
        self.multilabel = model.classes.multilabel
        self.decision_threshold_ = model.classes.describe_threshold()

    @property
    def feature_names_in_(self) -> np.ndarray:
        return to_feature_names(self._column_names)

    @classmethod
    def load(cls, path: ModelSource, *, n_jobs: int | None = None) -> Self:
        """Open a file written by ``save``. No code from the file runs.

        Parameters
        ----------
        path : path, bytes or open binary file
        n_jobs : int, default=None
            Threads for a large batch. ``None`` is ``OMP_NUM_THREADS`` if it is set, or else every
            core that a container's quota allows.
        """
        with ModelReader.open(path) as reader:
            model = reader.read_model()
            threshold = from_json(reader.manifest["classifier"].get("decision_threshold", "auto"))
            model = replace(model, classes=model.classes.replace_threshold(threshold))
        if model.encoder is None:
            raise ValueError(
                f"{get_source_name(path)} was fitted on bare ids, so it can't read texts. "
                "Open it with sk_textcnn.load, and pass ids to that model."
            )
        model.warm_up()
        return cls(model, n_jobs)

    def predict(self, texts: Any, min_probability: Any = None) -> np.ndarray:
        """Return each text's label or, for a multi-label model, its labels.

        Parameters
        ----------
        texts : iterable of str, or table of text columns
        min_probability : float, dict or sequence, default=None
            One threshold, a dict of them by label, or one for each of ``classes_``. A text whose
            top label is below its threshold gets ``None``. For multi-label models, it replaces
            ``decision_threshold_``.
        """
        if min_probability is None:
            return self._predict_texts(texts, LabelEncoding.predict)
        thresholds = resolve_thresholds(self._model.classes, min_probability)
        return self._predict_texts(texts, partial(predict_above_thresholds, thresholds))

    def predict_proba(self, texts: Any) -> np.ndarray:
        """Return probabilities, with a column for each of ``classes_``."""
        return self._predict_texts(texts, LabelEncoding.compute_probabilities)

    def predict_top_k(self, texts: Any, k: int) -> tuple[np.ndarray, ...]:
        """Return the ``k`` most probable labels and their probabilities, each (n_texts, k)."""
        return self._model.classes.predict_top_k(partial(self._predict_texts, texts), k)

    def explain(self, texts: Any, label: Any = None) -> list[Explanation]:
        """Attribute each text's score to its phrases, as ``sk_textcnn.explain`` does."""
        texts = check_texts(texts, self._column_names)
        return Explanations(Explainer(self._model).explain(texts, label))

    def _predict_texts(self, texts: Any, decode_logits: LogitDecoder) -> np.ndarray:
        if is_single_text(texts):
            return self._model.predict_text(texts[0], decode_logits)
        blocks = iter_text_blocks(texts, self._column_names, allow_empty=True)
        return self._model.predict_blocks(blocks, decode_logits, self.n_jobs)
