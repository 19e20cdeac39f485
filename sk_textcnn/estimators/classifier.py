"""The scikit-learn classifier: its parameters and its public methods."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.callback import with_callbacks
from sklearn.utils import Tags, check_consistent_length

from sk_textcnn.estimators import TextEstimatorMixin, check_fitted, clone_sharing, parameters
from sk_textcnn.estimators.targets import check_labels, encode_known_labels
from sk_textcnn.estimators.token_ids import IdReader
from sk_textcnn.estimators.tokenizer import Tokenizer
from sk_textcnn.inference.labels import LabelEncoding, TargetFormat
from sk_textcnn.inference.model import LogitDecoder
from sk_textcnn.inference.network import VARIANTS
from sk_textcnn.text.inputs import is_single_text, to_feature_names
from sk_textcnn.training.incremental import TrainingResult
from sk_textcnn.utils.param_validation import check_parameters, one_of

# torch takes seconds to import and prediction doesn't need it, so training is imported on use.
if TYPE_CHECKING:
    import torch
    from skorch.history import History


class TextCNNClassifier(TextEstimatorMixin, ClassifierMixin, BaseEstimator):
    """Kim's (2014) convolutional network for text, combined with naive Bayes scores.

    It supports binary, multi-class and multi-label classification, on raw strings or on a
    ``Tokenizer``'s output. Other arrays of non-negative ids (0 is padding) need ``variant="rand"``,
    ``embeddings`` or the fitted ``tokenizer`` that produced them.

    Most users need only the first seven parameters. The others follow by topic: word embeddings,
    the network, scores, optimization, early stopping and hardware.

    Parameters
    ----------
    tokenizer : Tokenizer, default=None
        Cloned and fitted when ``X`` is raw texts. ``None`` is ``Tokenizer()``. Inside a
        ``FrozenEstimator`` it keeps its vocabulary. If fitted, it supplies that of ids without one.
    class_weight : "balanced" or dict, default=None
        Multiplies each class's probability, so a class with a higher weight is predicted more
        often. ``"balanced"`` treats all classes as equally frequent. For multi-label data, it
        multiplies each label's odds.
    filter_sizes : tuple of int, default=(1, 2, 3)
        Convolution widths, in tokens. A repeated width gets more filters.
    max_epochs : int or "auto", default="auto"
        ``"auto"`` is 3 with pretrained vectors and 4 without; more for few samples or many classes,
        and down to 2 for large datasets.
    random_state : int or NumPy generator, default=None
        An integer makes the fit reproducible.
    n_jobs : int, default=None
        The number of threads. ``None`` is every core, or the worker's share of them under joblib.
    verbose : int, default=0
        1 shows a progress bar.

    Other Parameters
    ----------------
    variant : {"auto", "rand", "static", "non-static", "multichannel"}, default="auto"
        Embeddings that are randomly initialized; pretrained and frozen; pretrained and fine-tuned;
        or one frozen and one fine-tuned channel with shared filters. ``"auto"`` is
        ``"non-static"`` with pretrained vectors and ``"rand"`` without.
    embedding_dim : int, default=None
        ``None`` is the size of the pretrained vectors, or else 32 or 64, as for ``n_filters``.
    subwords : bool or "auto", default="auto"
        Also embed each word's character n-grams, which represent out-of-vocabulary (OOV) tokens.
        With ``"auto"``, only Chinese words and words without a pretrained vector train the n-grams.
        With ``False``, and for ids without a vocabulary, all OOV tokens share one vector.
    embeddings : array of shape (n_ids, dim), default=None
        Pretrained vectors for ids from another tokenizer. A row of zeros marks a missing vector.
    standardize_vectors : bool, default=True
        Center and rescale pretrained vectors, so that one learning rate suits every source. With
        ``init="uniform"`` they get the variance of the random embeddings, as in the paper.
    embedding_dropout : float or "auto", default="auto"
        Dropout on the embeddings, with one mask for each unique word of a batch. ``"auto"`` is 0.
    n_filters : int or "auto", default="auto"
        Filters for each entry of ``filter_sizes``. ``"auto"`` is 64, or 32 in a ``fit`` without
        pretrained vectors on under 25,000 samples of at most 8 classes.
    activation : {"relu", "tanh", "sigmoid", "softplus", "identity", "cube"}, default="relu"
        ReLU, tanh and identity are usually the best.
    pooling : {"max", "k-max", "local-max", "average"}, default="max"
        Only ``"max"`` has compiled kernels. ``"k-max"`` keeps the ``pool_size`` largest values in
        order, and ``"local-max"`` the largest in each of ``pool_size`` equal segments of the text.
    pool_size : int, default=3
        Features for each filter, with ``"k-max"`` and ``"local-max"``.
    dropout : float, default=0.2
        Dropout on the pooled features.
    max_norm : float, default=None
        The maximum L2 norm of each class's output weights during training.
    init : {"auto", "xavier", "kaiming", "normal", "uniform"}, default="auto"
        The initialization of the filters, the output layer and words without a vector. The paper's
        is ``"uniform"``. ``"auto"`` is ``"normal"`` with pretrained vectors, else ``"xavier"``.
    naive_bayes : bool, default=True
        Add naive Bayes and ridge scores of words, bigrams and character n-grams to the logits.
    calibrate : bool, default=True
        Fit the weights of the network's and the naive Bayes logits by temperature scaling, on
        samples that have not been trained on yet. With ``False``, the weights are fixed.
    decision_threshold : float, dict or "auto", default="auto"
        The probability from which ``predict`` gives ``classes_[1]`` for binary targets, or a label
        for multi-label ones; or a dict of them by label. ``"auto"`` is 0.5 for binary targets, and
        tuned for F1 on the calibration holdout for multi-label ones. Changing it needs no refit.
    label_smoothing : float, default=0.1
        Keeps the network's logits bounded. Calibration corrects the resulting underconfidence.
    optimizer : {"adam", "adadelta"}, default="adam"
        Adadelta is the paper's, and needs more epochs.
    learning_rate : float or "auto", default="auto"
        ``"auto"`` is 1 for Adadelta. For Adam it is 0.003 with pretrained vectors and 0.005
        without, and down to half of that for large datasets.
    schedule : {"linear", "constant"}, default="linear"
        ``"linear"`` warms the learning rate up over a tenth of the steps, then decays it to zero.
        An ``LRScheduler`` callback replaces the schedule.
    batch_size : int or "auto", default="auto"
        ``"auto"`` is 32, growing with the dataset to at most 256.
    warm_start : bool, default=False
        ``fit`` continues from the previous weights and vocabulary, for ``max_epochs`` more epochs.
        New labels are added to ``classes_``, and the learning rate is scaled by the new samples'
        share of the total sample weight.
    callbacks : list of skorch callbacks, default=None
        Each fit uses shallow copies, so a writer or a list inside one is shared. They see labels as
        indices into ``classes_``. For scikit-learn's callbacks, use ``set_callbacks``.
    early_stopping : bool or "auto", default="auto"
        Score a validation set after each epoch, and keep the best epoch's weights. ``"auto"`` does
        so only if ``fit`` receives ``X_val``.
    monitor : {"loss", "accuracy"}, default="loss"
        The validation metric for early stopping.
    validation_fraction : float, default=0.1
        The fraction of samples held out, if there is no ``X_val``, for ``early_stopping=True`` or a
        callback that needs them. Under five samples are not held out, and every class keeps one.
    n_iter_no_change : int or None, default=3
        Stop after this many epochs without improvement. ``None`` runs all epochs.
    device : str or torch.device, default="cpu"
        Prediction falls back to the CPU on a machine that lacks the device.
    engine : {"auto", "torch"}, default="auto"
        ``"auto"`` uses compiled kernels where possible, and CUDA graphs on a GPU. ``"torch"`` is
        the reference implementation, which gives the same results more slowly.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels. For an indicator matrix, its column names or else its column indices.
    decision_threshold_ : float, dict or None
        The threshold in use. None for multi-class targets.
    history_ : skorch.history.History
        A dict for each epoch, with ``train_loss`` and, given a validation set, ``valid_loss`` and
        ``valid_acc``. ``history_[:, "train_loss"]`` gives one column.
    n_iter_ : int
        The number of epochs in all calls. A ``partial_fit`` counts as one.
    best_epoch_ : int or None
        The epoch whose weights early stopping kept, counted from 1.
    variant_ : str
        The resolved ``variant``.
    tokenizer_ : Tokenizer or None
        The fitted tokenizer. None if ``X`` was ids and no fitted ``tokenizer`` was needed.
    feature_names_in_ : ndarray of str
        The text columns, if ``fit``, or the ``Tokenizer`` that made the ids, received a data frame.
        Later calls select these columns by name, and raise an error if one is missing.

    Examples
    --------
    >>> texts = ["great film", "dull film", "这家店很好吃", "这家店很难吃"]
    >>> model = TextCNNClassifier(random_state=0).fit(texts, ["pos", "neg", "pos", "neg"])
    >>> model.predict(["great", "难吃"]).tolist()
    ['pos', 'neg']
    """

    _result: TrainingResult
    _reader: IdReader

    __module__ = "sk_textcnn"  # The public path, which skops and pickle record.

    def __init__(
        self,
        *,
        variant: str = "auto",
        naive_bayes: bool = True,
        embedding_dim: int | None = None,
        init: str = "auto",
        subwords: bool | str = "auto",
        standardize_vectors: bool = True,
        embedding_dropout: float | str = "auto",
        embeddings: np.ndarray | None = None,
        filter_sizes: Sequence[int] = (1, 2, 3),
        n_filters: int | str = "auto",
        activation: str = "relu",
        pooling: str = "max",
        pool_size: int = 3,
        dropout: float = 0.2,
        max_norm: float | None = None,
        optimizer: str = "adam",
        learning_rate: float | str = "auto",
        schedule: str = "linear",
        label_smoothing: float = 0.1,
        calibrate: bool = True,
        decision_threshold: float | Mapping[Any, float] | str = "auto",
        batch_size: int | str = "auto",
        max_epochs: int | str = "auto",
        early_stopping: bool | str = "auto",
        monitor: str = "loss",
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = 3,
        class_weight: str | Mapping[Any, float] | None = None,
        warm_start: bool = False,
        callbacks: Sequence[Any] | None = None,
        tokenizer: Tokenizer | None = None,
        device: "str | torch.device" = "cpu",
        engine: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.variant = variant
        self.naive_bayes = naive_bayes
        self.embedding_dim = embedding_dim
        self.init = init
        self.subwords = subwords
        self.standardize_vectors = standardize_vectors
        self.embedding_dropout = embedding_dropout
        self.embeddings = embeddings
        self.filter_sizes = filter_sizes
        self.n_filters = n_filters
        self.activation = activation
        self.pooling = pooling
        self.pool_size = pool_size
        self.dropout = dropout
        self.max_norm = max_norm
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.schedule = schedule
        self.label_smoothing = label_smoothing
        self.calibrate = calibrate
        self.decision_threshold = decision_threshold
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.early_stopping = early_stopping
        self.monitor = monitor
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.callbacks = callbacks
        self.tokenizer = tokenizer
        self.device = device
        self.engine = engine
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @classmethod
    def kim2014(cls, variant: str = "non-static", **params: Any) -> Self:
        """Return the paper's configuration of one of its four variants. ``params`` override it."""
        one_of(*VARIANTS).check("variant", variant)
        dim = 300 if variant == "rand" else None
        return cls(variant=variant, embedding_dim=dim, **parameters.KIM_2014).set_params(**params)

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Train from scratch or, with ``warm_start``, from the previous fit.

        Parameters
        ----------
        X : texts, or ids of shape (n_texts, n_words)
            Strings, a ``Tokenizer``'s output, or non-negative ids with 0 as padding. Several text
            columns (a data frame, a 2-D array or a list of tuples) are joined in order.
        y : array-like of shape (n_texts,) or (n_texts, n_labels)
            Labels of any one type. For multi-label data, a list or set of labels for each text, or
            an indicator matrix: dense, sparse, or a data frame whose columns name the labels.
        sample_weight : array-like of shape (n_texts,), default=None
            Relative weights. A sample of weight zero is ignored.
        X_val, y_val : default=None
            A validation set, used instead of ``validation_fraction``. ``X_val`` may be raw texts
            even where ``X`` is a tokenizer's ids, as in ``pipe.fit(X, y, cnn__X_val=texts, ...)``.
        """
        return self._train(X, y, sample_weight=sample_weight, X_val=X_val, y_val=y_val)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train incrementally, for one epoch on one batch of samples.

        The first call fixes the vocabulary: that of the ids' tokenizer, of a ``tokenizer`` that is
        already fitted, or else of these texts. Batches should come in random order, and may be of
        any size. Every sample has been trained on when the call returns.

        Parameters
        ----------
        X, y, sample_weight
            As in ``fit``.
        classes : array-like, default=None
            Every label that any batch may have. The first call needs it, unless ``y`` is a matrix.
        """
        check_parameters(self, parameters.PARTIAL_FIT_CONSTRAINTS)
        return self._train(X, y, sample_weight=sample_weight, classes=classes, is_partial_fit=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return each text's label or, for multi-label data, its labels in the format of ``y``."""
        classes = self._get_label_encoding()
        return self._predict(X, lambda _, logits: classes.predict(logits))

    def predict_top_k(self, X: Any, k: int) -> tuple[np.ndarray, ...]:
        """Return the ``k`` most probable labels and their probabilities, each (n_samples, k)."""
        return self._get_label_encoding().predict_top_k(partial(self._predict, X), k)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities, with a column for each of ``classes_``."""
        return self._predict(X, LabelEncoding.compute_probabilities)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of ``predict_proba``, finite even where that underflows to zero."""
        return self._predict(X, LabelEncoding.compute_log_probabilities)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return each class's logit or, with two classes, the log-odds of ``classes_[1]``."""
        return self._predict(X, LabelEncoding.compute_scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy; for multi-label data, the subset accuracy."""
        classes = self._get_label_encoding()
        if classes.format == TargetFormat.VALUES:
            return super().score(X, y, sample_weight)
        expected, is_known = encode_known_labels(classes, check_labels(y))
        predicted = self._predict(X, lambda _, logits: classes.predict_indicator(logits))
        check_consistent_length(predicted, expected, sample_weight)
        is_correct = is_known & (predicted == expected).all(axis=1)
        return float(np.average(is_correct, weights=sample_weight))

    def embed(self, X: Any) -> np.ndarray:
        """Return the pooled features that the output layer reads, widest filters first."""
        return self._predict(X, None)

    def summary(self) -> pd.DataFrame:
        """Return each layer's shapes and parameter count."""
        check_fitted(self, "_result")
        network, naive_bayes = self._result.model.network, self._result.model.naive_bayes
        architecture, embedding, dim = network.architecture, network.embedding, network.dim
        n_filters, n_features = architecture.n_filters, architecture.n_features
        table, n_classes = network.weights["table"], len(self.classes_)

        layers: list[tuple[str, tuple, tuple, int, bool]] = []
        if embedding.pretrained:
            matrix = embedding.pretrained.matrix
            layers.append(("pretrained vectors", matrix.shape, ("words", dim), matrix.size, False))
        layers.append(("embedding", table.shape, ("words", dim), table.size, embedding.trainable))
        for width in architecture.filter_sizes:
            name = f"convolution, width {width}, {architecture.activation}"
            shape, n_parameters = (n_filters, width, dim), n_filters * (width * dim + 1)
            layers.append((name, shape, ("windows", n_filters), n_parameters, True))
        layers.append((f"{architecture.pooling} pooling", (), (n_features,), 0, False))
        n_parameters = n_classes * (n_features + 1)
        layers.append(("output", (n_classes, n_features), (n_classes,), n_parameters, True))
        if naive_bayes:
            name = "naive Bayes counts of words, bigrams and n-grams"
            counts_shape = len(naive_bayes.keys), n_classes
            layers.append((name, counts_shape, (n_classes,), len(naive_bayes.classes.values), True))
        columns = ["layer", "weight_shape", "output_shape", "parameters", "trainable"]
        return pd.DataFrame(layers, columns=columns).set_index("layer")

    @property
    def history_(self) -> "History":
        from skorch.history import History

        check_fitted(self, "_result")
        return History(self._result.history)

    @property
    def decision_threshold_(self) -> float | dict[Any, float] | None:
        return self._get_label_encoding().describe_threshold()

    @property
    def feature_names_in_(self) -> np.ndarray:
        check_fitted(self, "_result")
        return to_feature_names(self._reader.column_names)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``tokenizer__min_count`` and the like apply to the default tokenizer."""
        has_nested = any(name.startswith("tokenizer__") for name in params)
        if has_nested and params.get("tokenizer", self.tokenizer) is None:
            params["tokenizer"] = Tokenizer()
        return super().set_params(**params)

    def get_metadata_routing(self) -> Any:
        """Return the routing, in which ``fit`` requests ``X_val`` and ``y_val`` by default."""
        routing = super().get_metadata_routing()
        if hasattr(routing, "_self_request"):  # scikit-learn 1.9 has no automatic requests.
            routing._self_request.fit.add_auto_request("X_val", "y_val")
        return routing

    @with_callbacks
    def _train(self, X: Any, y: Any, **arguments: Any) -> Self:
        from sk_textcnn.estimators.fitting import FitArguments, fit_classifier

        check_parameters(self, parameters.CONSTRAINTS)
        fit_classifier(self, FitArguments(X, y, **arguments))
        return self

    @staticmethod
    def _get_fitted_attributes(
        result: TrainingResult, reader: IdReader, tokenizer: Tokenizer | None
    ) -> dict[str, Any]:
        return {
            "_result": result,
            "_reader": reader,
            "tokenizer_": tokenizer,
            "classes_": result.model.classes.values,
            "variant_": result.model.network.variant,
            "n_iter_": len(result.history),
            "best_epoch_": result.best_epoch,
        }

    def _get_label_encoding(self) -> LabelEncoding:
        check_fitted(self, "_result")
        return self._result.model.classes.replace_threshold(self.decision_threshold)

    def _predict(self, X: Any, decode_logits: LogitDecoder | None) -> np.ndarray:
        check_fitted(self, "_result")
        check_parameters(self, parameters.PREDICTION_CONSTRAINTS)
        device = None
        if self.engine != "auto" or self.device != "cpu":
            from sk_textcnn.inference.torch_backend import get_torch_device

            device = get_torch_device(self.engine, self.device)
        model = self._result.model
        if is_single_text(X) and decode_logits and model.encoder and device is None:
            return model.predict_text(X[0], decode_logits)
        return model.predict_blocks(self._reader.iter_blocks(X), decode_logits, self.n_jobs, device)

    def __sklearn_clone__(self) -> Self:
        return clone_sharing(self, "callbacks")  # They may hold a log writer or an Optuna trial.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False  # Only ids are accepted, not arbitrary numbers.
        tags.classifier_tags.multi_label = True
        return tags
