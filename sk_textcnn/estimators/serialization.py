"""``save`` and ``load``, the state that skops stores, and access to a model's fitted steps."""

import copy
import os
from dataclasses import replace
from functools import cached_property
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from sk_textcnn.estimators.classifier import TextCNNClassifier
from sk_textcnn.estimators.token_ids import IdReader
from sk_textcnn.estimators.tokenizer import Tokenizer, copy_fitted_tokenizer, unwrap_frozen
from sk_textcnn.inference.model import Model
from sk_textcnn.persistence import container, schema
from sk_textcnn.persistence.container import Arrays, ModelSource, from_json, to_json
from sk_textcnn.persistence.migrations import migrate_content
from sk_textcnn.persistence.schema import ModelReader, ModelWriter, check_condition, check_shape
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.training.incremental import TrainingResult, TrainingStatistics
from sk_textcnn.utils.files import AnyPath


class ModelSteps(NamedTuple):
    """A classifier, alone or after a Tokenizer in a Pipeline."""

    classifier: TextCNNClassifier
    tokenizer: Tokenizer | None  # The Pipeline's step, not the classifier's own.

    @property
    def result(self) -> TrainingResult:
        return self.classifier._result

    @property
    def encoder(self) -> TextEncoder | None:
        """None for a classifier that was fitted on external token ids outside a Pipeline."""
        return self.tokenizer.encoder_ if self.tokenizer else self.result.model.encoder

    @property
    def model(self) -> Model:
        """The classifier's model, with its threshold and, if it differs, the Pipeline's encoder."""
        model, encoder = self.result.model, self.encoder
        if (classes := self.classifier._get_label_encoding()) is not model.classes:
            model = replace(model, classes=classes)
        if model.encoder and encoder and model.encoder.get_settings() != encoder.get_settings():
            return replace(model, encoder=encoder)
        return model


def get_fitted_steps(model: Any) -> ModelSteps:
    steps = find_steps(model)
    check_is_fitted(steps.classifier)
    if steps.tokenizer:
        check_is_fitted(steps.tokenizer)
        steps.classifier._reader.check_source(steps.tokenizer.encoder_.vocabulary.fingerprint)
    return steps


def find_steps(model: Any) -> ModelSteps:
    estimators = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    match list(map(unwrap_frozen, estimators)):
        case [TextCNNClassifier() as classifier]:
            return ModelSteps(classifier, None)
        case [Tokenizer() as tokenizer, TextCNNClassifier() as classifier]:
            return ModelSteps(classifier, tokenizer)
    raise TypeError(
        "model must be a TextCNNClassifier, or a Pipeline of a Tokenizer and one; got "
        f"{' then '.join(type(step).__name__ for step in estimators)}. For a search, pass "
        "its best_estimator_. joblib.dump can store any other model."
    )


def save(model: Any, path: AnyPath, *, compact: bool = False) -> None:
    """Write a fitted model to one file, which ``load`` opens without running any code from it.

    The file holds the weights, words, vectors, labels and parameters. It replaces an earlier file
    only once it is complete. A model with a parameter that isn't data, such as a callable
    ``analyzer`` or ``callbacks``, needs ``joblib.dump`` instead.

    Parameters
    ----------
    model : TextCNNClassifier, or Pipeline of a Tokenizer and one
    path : path
    compact : bool, default=False
        Quantize the word vectors and the filters to int8. The file is then about a third of the
        size, and a label or two in a thousand may change.

    Examples
    --------
    >>> import tempfile
    >>> from sk_textcnn import TextCNNClassifier, load
    >>> model = TextCNNClassifier(random_state=0).fit(["good", "bad"], [True, False])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(model, f"{directory}/reviews.model")
    ...     load(f"{directory}/reviews.model").predict(["good"]).tolist()
    [True]
    """
    steps = get_fitted_steps(model)
    if steps.model.encoder is not steps.result.model.encoder:
        raise ValueError("The Pipeline's steps split texts differently. Fit them together first.")
    writer, is_pipeline = _EstimatorWriter(), isinstance(model, Pipeline)
    manifest = {
        "model": writer.write_model(steps.result.model, steps.encoder),
        "fit": writer.write_fit(steps.classifier, steps.classifier.tokenizer_),
        "classifier": writer.write_parameters(steps.classifier),
        "pipeline": writer.write_pipeline(model, steps.tokenizer) if is_pipeline else None,
    }
    arrays = container.quantize_int8(writer.arrays) if compact else writer.arrays
    container.write_file(path, manifest, arrays)


def load(path: ModelSource) -> TextCNNClassifier | Pipeline:
    """Open a file written by ``save``, as the classifier or Pipeline that was saved.

    ``path`` may also be bytes or an open binary file. No code from the file runs. A damaged file,
    a pickle or a newer format raises a ``ValueError``.
    """
    with _EstimatorReader.open(path) as reader:
        estimator = reader.read_estimator()
    find_steps(estimator).result.model.warm_up()
    return estimator


def encode_state(estimator: Any) -> dict[str, Any]:
    """Return the estimator's attributes, with its fitted state as a JSON-like manifest and arrays.

    The arrays are not copied, so skops stores vectors that several estimators share only once.
    """
    estimator, writer = copy.copy(estimator), _EstimatorWriter()
    writer.encode_value = lambda value, name: value  # skops serializes labels and callables.
    if hasattr(estimator, "encoder_"):
        manifest: dict[str, Any] = {"model": {"lexicon": writer.write_encoder(estimator.encoder_)}}
        del estimator.encoder_
    elif hasattr(estimator, "_result"):
        model = estimator._result.model
        manifest = {
            "model": writer.write_model(model, model.encoder),
            "fit": writer.write_fit(estimator, None),  # tokenizer_ encodes its own state.
            "classifier": {},
            "pipeline": None,
        }
        del estimator._result, estimator._reader
    else:
        return vars(estimator)
    saved = {"version": container.VERSION, "manifest": manifest, "arrays": writer.arrays}
    return vars(estimator) | {"saved_model": saved}


def restore_state(estimator: Any, version: int, manifest: dict[str, Any], arrays: Arrays) -> None:
    """Validate the fitted state that ``encode_state`` wrote, and set it on ``estimator``."""
    container.check_version("The serialized estimator", str(version))
    migrate_content(version, manifest, arrays)
    reader = _EstimatorReader(manifest, arrays)
    if isinstance(estimator, Tokenizer):
        estimator.encoder_ = reader.encoder
    else:
        schema.MANIFEST.check("manifest", manifest)
        reader.restore_fit(estimator, estimator.tokenizer_)


class _EstimatorWriter(ModelWriter):
    def write_fit(self, classifier: Any, tokenizer: Tokenizer | None) -> dict[str, Any]:
        reader, result = classifier._reader, classifier._result
        self.arrays["row_hashes"] = result.statistics.sample_hashes
        self.arrays["evidence"] = result.statistics.update_counts  # Keys: see docs/format.md.
        return schema.FIT.encode(result.statistics) | {
            "ids": "words" if reader.encoder else "seen" if reader.n_seen else "embeddings",
            "tokenizer": tokenizer and self._write_tokenizer(tokenizer),
            "history": [{key: to_json(row[key], key) for key in row} for row in result.history],
            "best_epoch": result.best_epoch,
        }

    def write_pipeline(self, pipeline: Pipeline, tokenizer: Tokenizer | None) -> dict[str, Any]:
        parameters = pipeline.get_params(deep=False)
        names, steps = zip(*parameters.pop("steps"), strict=True)
        return {
            "names": names,
            "frozen": [isinstance(step, FrozenEstimator) for step in steps],
            "parameters": {name: to_json(value, name) for name, value in parameters.items()},
            "tokenizer": tokenizer and self._write_tokenizer(tokenizer),
        }

    def write_parameters(self, estimator: Any) -> dict[str, Any]:
        parameters = estimator.get_params(deep=False)
        return {name: self._write_parameter(name, value) for name, value in parameters.items()}

    def _write_parameter(self, name: str, value: Any) -> Any:
        fitted = copy_fitted_tokenizer(value) if name == "tokenizer" else None
        if fitted and fitted.encoder_.vocabulary.fingerprint == self.fingerprint:
            kind = "frozen" if isinstance(value, FrozenEstimator) else "fitted"
            return {kind: self._write_tokenizer(fitted)}
        if isinstance(value, Tokenizer):
            return {"tokenizer": self.write_parameters(value)}
        if name == "embeddings" and value is not None:
            return {"matrix": self.add_matrix(np.asarray(value, np.float32))}
        items = value if isinstance(value, list | tuple) else [value]
        if name == "vectors" and not all(isinstance(i, str | os.PathLike | None) for i in items):
            return {"encoder": "vectors"}  # Only the vocabulary's vectors are stored.
        if name == "device":
            return str(value)
        return to_json(list(value) if isinstance(value, pd.Series | pd.Index) else value, name)

    def _write_tokenizer(self, tokenizer: Tokenizer) -> dict[str, Any]:
        return {
            "parameters": self.write_parameters(tokenizer),
            "coverage": tokenizer.coverage_,
            "output": getattr(tokenizer, "_sklearn_output_config", {}).get("transform"),
        }


class _EstimatorReader(ModelReader):
    def read_estimator(self) -> TextCNNClassifier | Pipeline:
        classifier = self._build_estimator(TextCNNClassifier, self.manifest["classifier"])
        self.restore_fit(classifier, self._read_tokenizer(self.manifest["fit"]["tokenizer"]))
        if (stored := self.manifest["pipeline"]) is None:
            return classifier
        estimators = filter(None, [self._read_tokenizer(stored["tokenizer"]), classifier])
        pipeline = self._build_estimator(Pipeline, stored["parameters"] | {"steps": []})
        for name, step, frozen in zip(stored["names"], estimators, stored["frozen"], strict=True):
            pipeline.steps.append((name, FrozenEstimator(step) if frozen else step))
        return pipeline

    def restore_fit(self, classifier: TextCNNClassifier, tokenizer: Tokenizer | None) -> None:
        stored, model = self.manifest["fit"], self.read_model()
        is_consistent = (stored["ids"] == "words") == bool(model.encoder)
        check_condition(is_consistent, "fit.ids contradicts model.reads_texts")
        reader = IdReader(
            model.encoder,
            n_embeddings=model.network.n_ids if stored["ids"] == "embeddings" else None,
            n_seen=model.network.n_ids if stored["ids"] == "seen" else None,
        )
        arguments = schema.FIT.decode(stored)
        for name in ("weight_units", "class_totals", "label_keys"):
            check_shape(name, arguments[name], len(model.classes))
        check_shape("evidence_totals", arguments["update_totals"], 2)
        counts = self.get_floats("evidence", 2, len(model.network.weights["table"]))
        hashes = self.get_integers("row_hashes")
        statistics = TrainingStatistics(sample_hashes=hashes, update_counts=counts, **arguments)
        history = tuple({key: from_json(row[key]) for key in row} for row in stored["history"])
        result = TrainingResult(model, statistics, history, stored["best_epoch"])
        classifier.__dict__.update(classifier._get_fitted_attributes(result, reader, tokenizer))

    def _read_tokenizer(self, stored: dict[str, Any] | None) -> Tokenizer | None:
        if stored is None:
            return None
        tokenizer = self._build_estimator(Tokenizer, stored["parameters"])
        tokenizer.encoder_, tokenizer.coverage_ = self.encoder, stored["coverage"]
        return tokenizer.set_output(transform=stored["output"])

    def _build_estimator(self, estimator_class: type, parameters: dict[str, Any]) -> Any:
        unknown = sorted(parameters.keys() - signature(estimator_class).parameters.keys())
        check_condition(not unknown, f"{estimator_class.__name__} has no parameters {unknown}")
        arguments = {name: self._read_parameter(value) for name, value in parameters.items()}
        return estimator_class(**arguments)

    def _read_parameter(self, value: Any) -> Any:
        match value:
            case {"tokenizer": dict(parameters)}:
                return self._build_estimator(Tokenizer, parameters)
            case {"fitted": stored} | {"frozen": stored} if schema.TOKENIZER.accepts(stored):
                tokenizer = self._read_tokenizer(stored)
                return FrozenEstimator(tokenizer) if "frozen" in value else tokenizer
            case {"matrix": str(name)}:
                return self.get_array(name)
            case {"encoder": "vectors"}:
                return self._vectors_by_word
        return from_json(value)

    @cached_property
    def _vectors_by_word(self) -> dict[str, np.ndarray] | None:
        if not self.manifest["model"]["lexicon"] or not (vectors := self.encoder.pretrained):
            return None
        rows = zip(self.encoder.vocabulary.words, vectors.matrix, vectors.has_vector, strict=True)
        return {word: vector for word, vector, has_vector in rows if has_vector}
