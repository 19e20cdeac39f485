"""The constraints on the classifier's parameters, and their values in Kim's (2014) paper."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sk_textcnn.estimators.tokenizer import Tokenizer, unwrap_frozen
from sk_textcnn.inference.labels import THRESHOLD
from sk_textcnn.inference.network import ARCHITECTURE_CONSTRAINTS, VARIANTS
from sk_textcnn.training.config import OPTIMIZERS
from sk_textcnn.training.initialization import INITIALIZERS
from sk_textcnn.utils import param_validation as constraints
from sk_textcnn.utils.param_validation import AUTO, BOOLEAN, NONE, POSITIVE_INT, Constraint, one_of


def _has_device(name: object) -> bool:
    from sk_textcnn.inference.torch_backend import has_device  # Imports torch.

    return has_device(name)


_CALLBACK = Constraint(
    "a callback or a (name, callback) pair",
    lambda value: hasattr(value[-1] if isinstance(value, tuple) else value, "on_epoch_end"),
)
PREDICTION_CONSTRAINTS = {
    "engine": one_of("auto", "torch"),
    "n_jobs": constraints.N_JOBS,
}
PARTIAL_FIT_CONSTRAINTS = {
    "early_stopping": Constraint(
        "False or 'auto' for partial_fit, which runs one epoch",
        lambda value: value in ("auto", False),
    ),
    "class_weight": Constraint(
        "a dict or None for partial_fit, since one batch doesn't give the class frequencies",
        lambda value: not isinstance(value, str),
    ),
}
CONSTRAINTS = {
    "variant": one_of("auto", *VARIANTS),
    "embedding_dim": POSITIVE_INT | NONE,
    "init": one_of("auto", *INITIALIZERS),
    "subwords": BOOLEAN | AUTO,
    "standardize_vectors": BOOLEAN,
    "embedding_dropout": constraints.RATE | AUTO,
    "embeddings": Constraint("a matrix", lambda value: np.ndim(value) == 2) | NONE,
    **ARCHITECTURE_CONSTRAINTS,
    "n_filters": POSITIVE_INT | AUTO,
    "dropout": constraints.RATE,
    "max_norm": constraints.POSITIVE | NONE,
    "optimizer": one_of(*OPTIMIZERS),
    "learning_rate": constraints.POSITIVE | AUTO,
    "schedule": one_of("linear", "constant"),
    "label_smoothing": constraints.RATE,
    "naive_bayes": BOOLEAN,
    "calibrate": BOOLEAN,
    "batch_size": POSITIVE_INT | AUTO,
    "max_epochs": POSITIVE_INT | AUTO,
    "early_stopping": BOOLEAN | AUTO,
    "monitor": one_of("loss", "accuracy"),
    "validation_fraction": constraints.FRACTION,
    "n_iter_no_change": POSITIVE_INT | NONE,
    "class_weight": one_of("balanced")
    | Constraint(
        "a dict of weights of at least 0",
        lambda value: (
            isinstance(value, Mapping)
            and all(map(constraints.NON_NEGATIVE.accepts, value.values()))
        ),
    )
    | NONE,
    "decision_threshold": THRESHOLD,
    "warm_start": BOOLEAN,
    "callbacks": constraints.collection_of("a list of skorch callbacks", _CALLBACK) | NONE,
    "tokenizer": Constraint(
        "a Tokenizer", lambda value: isinstance(unwrap_frozen(value), Tokenizer)
    )
    | NONE,
    "device": Constraint("'cpu' or a torch device that this machine has", _has_device),
    "random_state": constraints.RANDOM_STATE,
    "verbose": constraints.NON_NEGATIVE_INT | BOOLEAN,
    **PREDICTION_CONSTRAINTS,
}

# The paper scales by the keep probability at test time, so its max-norm of 3 is 1.5 in torch.
KIM_2014: dict[str, Any] = {
    "init": "uniform",
    "subwords": False,
    "standardize_vectors": True,
    "embedding_dropout": 0.0,
    "filter_sizes": (3, 4, 5),
    "n_filters": 100,
    "activation": "relu",
    "pooling": "max",
    "dropout": 0.5,
    "max_norm": 1.5,
    "optimizer": "adadelta",
    "learning_rate": 1.0,
    "schedule": "constant",
    "label_smoothing": 0.0,
    "naive_bayes": False,
    "calibrate": False,
    "batch_size": 50,
    "max_epochs": 25,
    "early_stopping": True,
    "monitor": "accuracy",
    "validation_fraction": 0.1,
    "n_iter_no_change": None,
}
