"""The scikit-learn estimators, and the fitted checks, cloning and pickling that they share."""

import copy
import copyreg
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin
from sklearn.utils.validation import check_is_fitted


class TextEstimatorMixin(CallbackSupportMixin):
    """Adds callback support, and a skops state for which users trust only the estimators' types.

    skops serializes ``__getstate__``. pickle, joblib and ``copy`` use ``__reduce__``, which passes
    the attributes unconverted.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), vars(self).copy()  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        from sk_textcnn.estimators.serialization import encode_state

        return encode_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if saved := self.__dict__.pop("saved_model", None):
            from sk_textcnn.estimators.serialization import restore_state

            restore_state(self, saved["version"], saved["manifest"], saved["arrays"])


def check_fitted(estimator: object, attribute: str) -> None:
    if not hasattr(estimator, attribute):  # scikit-learn's check takes longer than a prediction.
        check_is_fitted(estimator, attribute)


def clone_sharing(estimator: Any, *names: str) -> Any:
    """Clone ``estimator``, but share the parameters in ``names`` instead of copying them."""
    stripped = copy.copy(estimator).set_params(**dict.fromkeys(names))
    shared = {name: getattr(estimator, name) for name in names}
    return BaseEstimator.__sklearn_clone__(stripped).set_params(**shared)
