"""The manifest's schema, and the conversion of a ``Model`` to and from a manifest and arrays.

Each ``Section`` maps file keys to attributes, and drives validation, writing and reading. A new key
needs one entry here and a default in ``migrations``. The reader validates every shape and index,
because the kernels don't check bounds.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from sk_textcnn.inference.labels import PROBABILITY, LabelEncoding, TargetFormat
from sk_textcnn.inference.model import Model
from sk_textcnn.inference.naive_bayes import Calibration, NaiveBayesModel
from sk_textcnn.inference.network import (
    ARCHITECTURE_CONSTRAINTS,
    VARIANTS,
    Architecture,
    Embedding,
    Network,
)
from sk_textcnn.kernels.subwords import CODE_POINT_MASK, NGRAM_FLAG, NGRAM_SHIFTS
from sk_textcnn.persistence import container
from sk_textcnn.persistence.container import Arrays, from_json
from sk_textcnn.persistence.migrations import migrate_content
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.text.pre_tokenization import SPLITTING_CONSTRAINTS, PreTokenizer
from sk_textcnn.text.vocabulary import SPECIAL_TOKENS, PretrainedVectors, SubwordEncoder, Vocabulary
from sk_textcnn.utils import param_validation as constraints
from sk_textcnn.utils.param_validation import BOOLEAN, NONE, POSITIVE, POSITIVE_INT, Constraint
from sk_textcnn.utils.ragged import Ragged


class Field(NamedTuple):
    key: str
    constraint: Constraint  # On the JSON value.
    attribute: str | None = None  # None if the writer and the reader handle the key themselves.
    decode: Callable[[Any], Any] = from_json  # From the JSON value to the attribute's value.


class Section(Constraint):
    """A JSON object whose keys are all required."""

    def __init__(self, *fields: Field) -> None:
        super().__init__("a JSON object", self._check_keys)
        self._fields = fields
        self._mapped = [(field.attribute, field) for field in fields if field.attribute]

    def encode(self, source: Any) -> dict[str, Any]:
        """Return the attributes of ``source`` as built-in types, by file key."""
        return {field.key: _to_builtin(getattr(source, name)) for name, field in self._mapped}

    def decode(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments that construct the object which ``encode`` received."""
        return {name: field.decode(stored[field.key]) for name, field in self._mapped}

    def _check_keys(self, stored: Any) -> bool:
        if not isinstance(stored, dict):
            return False
        for field in self._fields:
            check_condition(field.key in stored, f"the key {field.key!r} is missing")
            field.constraint.check(field.key, stored[field.key])
        return True


def _to_builtin(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    return list(value) if isinstance(value, tuple) else np.asarray(value).tolist()


def _require_list(item: Constraint) -> Constraint:
    items = constraints.collection_of(f"a list in which each item is {item.description}", item)
    return Constraint(items.description, lambda x: isinstance(x, list) and items.accepts(x))


def _require_encoded(decoded: Constraint) -> Constraint:
    return Constraint(decoded.description, lambda value: decoded.accepts(from_json(value)))


_STRING, _OBJECT = constraints.instance_of("a string", str), Section()
_COUNT, _TOTALS = constraints.NON_NEGATIVE_INT, _require_list(constraints.NON_NEGATIVE)
_COEFFICIENT = constraints.number("a number between -1000 and 1000", Real, lambda x: abs(x) < 1000)

PRE_TOKENIZER = Section(
    Field("analyzer", _require_encoded(SPLITTING_CONSTRAINTS["analyzer"]), "analyzer"),
    Field("segmenter", _require_encoded(SPLITTING_CONSTRAINTS["segmenter"]), "segmenter"),
    Field("lowercase", BOOLEAN, "lowercase"),
    Field("strip_accents", SPLITTING_CONSTRAINTS["strip_accents"], "strip_accents"),
    Field("stop_words", _require_list(_STRING), "stop_words"),
    Field("user_words", _require_list(_STRING), "user_words"),
    Field("edition", SPLITTING_CONSTRAINTS["edition"], "edition"),
)
ENCODER = Section(
    Field("splitter", PRE_TOKENIZER),
    Field("max_length", POSITIVE_INT | NONE, "max_length"),
    Field("column_names", _require_list(_STRING), "column_names", tuple),
    Field("vectors", _STRING | NONE),
)
ARCHITECTURE = Section(
    Field("filter_sizes", ARCHITECTURE_CONSTRAINTS["filter_sizes"], "filter_sizes", tuple),
    Field("n_filters", POSITIVE_INT, "n_filters"),
    Field("n_outputs", POSITIVE_INT, "n_outputs"),
    Field("activation", ARCHITECTURE_CONSTRAINTS["activation"], "activation"),
    Field("pooling", ARCHITECTURE_CONSTRAINTS["pooling"], "pooling"),
    Field("pool_size", POSITIVE_INT, "pool_size"),
)
NETWORK = Section(
    Field("architecture", ARCHITECTURE),
    Field("variant", constraints.one_of(*VARIANTS)),
    Field("vectors", _STRING | NONE),
    Field("scale", POSITIVE),
)
NAIVE_BAYES = Section(
    Field("class_weights", _TOTALS, "class_totals", np.float64),
    Field("weight", POSITIVE, "total_weight"),
    Field("n_rows", POSITIVE_INT, "n_samples"),
    Field("n_occurrences", _COUNT, "n_occurrences"),
    Field("count_unit", POSITIVE, "count_unit"),
    Field("ridge", BOOLEAN),
    Field("is_symmetric", BOOLEAN, "is_symmetric"),
)
CALIBRATION = Section(
    Field("network", _COEFFICIENT, "network"),
    Field("counts", _COEFFICIENT, "words"),
    Field("ngrams", _COEFFICIENT, "ngrams"),
    Field("priors", _COEFFICIENT, "priors"),
    Field("ridge", _COEFFICIENT, "ridge"),
)
MODEL = Section(  # Its attributes are those of LabelEncoding.
    Field("lexicon", ENCODER | NONE),
    Field("reads_texts", BOOLEAN),
    Field("network", NETWORK),
    Field("counts", NAIVE_BAYES | NONE),
    Field("calibration", CALIBRATION),
    Field("classes", _require_encoded(constraints.instance_of("an array", np.ndarray))),
    Field("label_form", constraints.one_of(*map(str, TargetFormat)), "format", TargetFormat),
    Field("multilabel", BOOLEAN, "multilabel"),
    Field("auto_threshold", PROBABILITY, "threshold"),  # ``decision_threshold`` overrides it.
)
TOKENIZER = Section(
    Field("parameters", _OBJECT),
    Field("coverage", constraints.NON_NEGATIVE | NONE),
    Field("output", _STRING | NONE),
)
FIT = Section(  # Its attributes are those of TrainingStatistics.
    Field("n_rows", _COUNT, "n_samples"),
    Field("n_rows_at_calibration", _COUNT, "n_samples_at_calibration"),
    Field("n_batches_streamed", constraints.NON_NEGATIVE, "n_stream_batches"),
    Field("weight_units", _require_list(POSITIVE), "weight_units", np.float64),
    Field("class_totals", _TOTALS, "class_totals", np.float64),
    Field("label_keys", _require_list(_COUNT), "label_keys", np.uint64),
    Field("evidence_totals", _TOTALS, "update_totals", np.float64),
    Field("ids", constraints.one_of("words", "seen", "embeddings")),
    Field("tokenizer", TOKENIZER | NONE),
    Field("history", _require_list(_OBJECT)),
    Field("best_epoch", _COUNT | NONE),
)
PIPELINE = Section(
    Field("names", _require_list(_STRING)),
    Field("frozen", _require_list(BOOLEAN)),
    Field("parameters", _OBJECT),
    Field("tokenizer", TOKENIZER | NONE),
)
MANIFEST = Section(
    Field("model", MODEL),
    Field("fit", FIT),
    Field("classifier", _OBJECT),  # Its keys are the estimator's public parameter names.
    Field("pipeline", PIPELINE | NONE),
)


class ModelWriter:
    """Each ``write_*`` method returns a manifest section and adds its arrays to ``arrays``."""

    encode_value = staticmethod(container.to_json)  # For values that may have any Python type.

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self.fingerprint: str | None = None  # Of the vocabulary that has been written.

    def write_model(self, model: Model, encoder: TextEncoder | None) -> dict[str, Any]:
        """``encoder`` is ``model.encoder`` or, if that is None, the Pipeline's encoder."""
        self.arrays["class_offsets"] = model.class_offsets
        return MODEL.encode(model.classes) | {
            "lexicon": encoder and self.write_encoder(encoder),
            "reads_texts": model.encoder is not None,
            "network": self._write_network(model.network),
            "counts": model.naive_bayes and self._write_naive_bayes(model.naive_bayes),
            "calibration": CALIBRATION.encode(model.calibration),
            "classes": self.encode_value(model.classes.values, "classes_"),
        }

    def write_encoder(self, encoder: TextEncoder) -> dict[str, Any]:
        self.fingerprint = encoder.vocabulary.fingerprint
        self.arrays["words"] = container.to_utf8(encoder.vocabulary.joined)
        self.add_integers("word_lengths", np.diff(encoder.vocabulary.offsets))
        splitter = PRE_TOKENIZER.encode(encoder.pre_tokenizer)
        splitter["analyzer"] = self.encode_value(encoder.pre_tokenizer.analyzer, "analyzer")
        vectors = encoder.pretrained and self.add_matrix(encoder.pretrained.matrix)
        return ENCODER.encode(encoder) | {"splitter": splitter, "vectors": vectors}

    def _write_network(self, network: Network) -> dict[str, Any]:
        embedding = network.embedding
        for name in ("table", "filters", "filter_bias", "output", "output_bias"):
            self.arrays[name] = network.weights[name]
        self.arrays["centre"] = embedding.center
        self.add_integers("bag_rows", embedding.bags.values)
        self.add_integers("bag_lengths", embedding.bags.lengths)
        self._add_ngrams("table_ngrams", embedding.ngrams)
        self.add_integers("table_ngram_rows", embedding.ngram_rows)
        vectors = embedding.pretrained and self.add_matrix(embedding.pretrained.matrix)
        section = {"vectors": vectors, "scale": embedding.scale, "variant": network.variant}
        return section | {"architecture": ARCHITECTURE.encode(network.architecture)}

    def _write_naive_bayes(self, naive_bayes: NaiveBayesModel) -> dict[str, Any]:
        keys = naive_bayes.keys  # Sorted, so the negative keys of the n-grams come first.
        self._add_ngrams("feature_ngrams", keys[keys < 0])
        self.add_integers("feature_words", keys[keys >= 0] >> 32)
        self.add_integers("feature_next_words", keys[keys >= 0] & 0xFFFFFFFF)
        self.add_integers("feature_n_classes", naive_bayes.classes.lengths)
        self.add_integers("feature_classes", naive_bayes.classes.values)
        self.arrays["feature_totals"] = naive_bayes.totals
        self.arrays["feature_amounts"] = naive_bayes.counts
        self.arrays["feature_coefficients"] = naive_bayes.coefficients
        return NAIVE_BAYES.encode(naive_bayes) | {"ridge": naive_bayes.coefficients.size > 0}

    def add_matrix(self, matrix: np.ndarray) -> str:
        """Return the array name of ``matrix``. Equal matrices are stored once."""
        names = [name for name in self.arrays if name.startswith("vectors_")]
        for name in names:
            if self.arrays[name] is matrix or np.array_equal(self.arrays[name], matrix):
                return name
        name = f"vectors_{len(names)}"
        self.arrays[name] = matrix
        return name

    def add_integers(self, name: str, integers: np.ndarray) -> None:
        self.arrays[name] = integers.astype(np.min_scalar_type(int(integers.max(initial=0))))

    def _add_ngrams(self, name: str, keys: np.ndarray) -> None:
        self.add_integers(name, (keys[:, None] >> NGRAM_SHIFTS & CODE_POINT_MASK).ravel())


class ModelReader:
    """Builds objects from a validated manifest. An invalid array raises ``ValueError``."""

    def __init__(self, manifest: dict[str, Any], arrays: Arrays) -> None:
        self.manifest = manifest
        self.arrays = arrays

    @classmethod
    @contextmanager
    def open(cls, source: container.ModelSource) -> Iterator[Self]:
        """Report a ``ValueError`` in the block as a damaged file. Programming errors propagate."""
        version, manifest_json, arrays = container.read_file(source)
        try:
            manifest = json.loads(manifest_json)
            try:  # These steps index data that the schema has not validated yet.
                migrate_content(version, manifest, container.dequantize_int8(arrays))
            except (LookupError, TypeError, ZeroDivisionError) as error:
                raise ValueError(f"it is not valid for version {version} ({error!r})") from error
            MANIFEST.check("manifest", manifest)
            yield cls(manifest, arrays)
        except (OverflowError, RecursionError, ValueError) as error:
            raise container.create_damage_error(source, f"{error!s:.200}".rstrip(".")) from error

    def read_model(self) -> Model:
        stored = self.manifest["model"]
        encoder = self.encoder if stored["reads_texts"] else None
        network = self._read_network(stored["network"], encoder)
        classes = LabelEncoding(from_json(stored["classes"]), **MODEL.decode(stored))
        check_shape("classes", classes.values, network.architecture.n_outputs)
        naive_bayes = stored["counts"] and self._read_naive_bayes(stored["counts"], network)
        calibration = Calibration(**CALIBRATION.decode(stored["calibration"]))
        class_offsets = self.get_floats("class_offsets", len(classes))
        return Model(encoder, network, naive_bayes, calibration, classes, class_offsets)

    @cached_property
    def encoder(self) -> TextEncoder:
        stored = self.manifest["model"]["lexicon"]
        ENCODER.check("lexicon", stored)
        characters = container.from_utf8(self.get_integers("words"))
        lengths = self.get_integers("word_lengths")
        check_condition(lengths.sum() == len(characters), "word_lengths does not match words")
        vocabulary = Vocabulary(characters, lengths)
        has_special_tokens = len(lengths) > 1 and (vocabulary[0], vocabulary[1]) == SPECIAL_TOKENS
        check_condition(has_special_tokens, f"words does not begin with {SPECIAL_TOKENS}")
        pre_tokenizer = PreTokenizer(**PRE_TOKENIZER.decode(stored["splitter"]))
        vectors = self._get_vectors(stored["vectors"], len(vocabulary), None)
        return TextEncoder(pre_tokenizer, vocabulary, pretrained=vectors, **ENCODER.decode(stored))

    def _read_network(self, stored: dict[str, Any], encoder: TextEncoder | None) -> Network:
        architecture = Architecture(**ARCHITECTURE.decode(stored["architecture"]))
        sizes = list(architecture.filter_sizes)
        check_condition(sizes == sorted(sizes)[::-1], f"filter_sizes {sizes} is not descending")
        table = self.get_floats("table", None, None)
        n_rows, dim = table.shape
        shapes = {
            "filters": (sum(sizes) * architecture.n_filters, dim),
            "filter_bias": (architecture.total_filters,),
            "output": (architecture.n_outputs, architecture.n_features),
            "output_bias": (architecture.n_outputs,),
        }
        weights = {name: self.get_floats(name, *shape) for name, shape in shapes.items()}
        bags = self._get_ragged("bag_rows", "bag_lengths", stop=n_rows)
        check_shape("bag_lengths", bags.lengths, len(encoder.vocabulary) if encoder else None)
        ngrams = self._get_ngrams("table_ngrams")
        embedding = Embedding(
            bags,
            stored["variant"] != "static",
            self._get_vectors(stored["vectors"], len(bags), dim),
            self.get_floats("centre", dim),
            float(stored["scale"]),
            SubwordEncoder(encoder.vocabulary.n_words) if encoder else SubwordEncoder(),
            ngrams,
            self.get_integers("table_ngram_rows", len(ngrams), stop=n_rows).astype(np.int64),
        )
        return Network(architecture, stored["variant"], embedding, {"table": table, **weights})

    def _read_naive_bayes(self, stored: dict[str, Any], network: Network) -> NaiveBayesModel:
        n_classes, arguments = network.architecture.n_outputs, NAIVE_BAYES.decode(stored)
        check_shape("class_weights", arguments["class_totals"], n_classes)
        words = self.get_integers("feature_words", stop=network.n_ids).astype(np.int64)
        check_condition(words.all(), "feature_words contains the padding id 0")
        next_words = self.get_integers("feature_next_words", len(words), stop=network.n_ids)
        keys = np.r_[self._get_ngrams("feature_ngrams"), words << 32 | next_words.astype(np.int64)]
        classes = self._get_ragged("feature_classes", "feature_n_classes", stop=n_classes)
        check_shape("feature_n_classes", classes.lengths, len(keys))
        totals = self.get_floats("feature_totals", len(keys))
        counts = self.get_floats("feature_amounts", len(classes.values))
        check_condition((totals >= 0).all() and (counts >= 0).all(), "a feature count is negative")
        n_coefficients = len(counts) if stored["ridge"] else 0
        coefficients = self.get_floats("feature_coefficients", n_coefficients)
        return NaiveBayesModel(keys, totals, classes, counts, coefficients, **arguments)

    def get_array(self, name: str) -> np.ndarray:
        check_condition(name in self.arrays, f"the array {name!r} is missing")
        return self.arrays[name]

    def get_floats(self, name: str, *shape: int | None) -> np.ndarray:
        array = self.get_array(name)
        check_shape(name, array, *shape)
        is_valid = array.dtype == np.float32 and np.isfinite(array).all()
        check_condition(is_valid, f"{name} must contain finite float32 values")
        return array

    def get_integers(self, name: str, size: int | None = None, stop: int = 2**64) -> np.ndarray:
        """Return a 1-D unsigned array with values below ``stop``, of ``size`` or of any size."""
        array = self.get_array(name)
        check_shape(name, array, array.size if size is None else size)
        is_valid = array.dtype.kind == "u" and array.max(initial=0) < stop
        check_condition(is_valid, f"{name} must contain unsigned integers below {stop}")
        return array

    def _get_ragged(self, values_name: str, lengths_name: str, stop: int) -> Ragged:
        lengths = self.get_integers(lengths_name, stop=2**31)
        values = self.get_integers(values_name, int(lengths.sum()), stop)
        return Ragged.from_lengths(values.astype(np.int32), lengths)

    def _get_ngrams(self, name: str) -> np.ndarray:
        code_points = self.get_integers(name, stop=CODE_POINT_MASK + 1).astype(np.int64)
        return (code_points.reshape(-1, len(NGRAM_SHIFTS)) << NGRAM_SHIFTS).sum(axis=1) | NGRAM_FLAG

    def _get_vectors(self, name: str | None, *shape: int | None) -> PretrainedVectors | None:
        return PretrainedVectors.from_matrix(self.get_floats(name, *shape)) if name else None


def check_condition(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_shape(name: str, array: np.ndarray, *shape: int | None) -> None:
    """In ``shape``, None matches any size above 0."""
    sizes = zip(array.shape, shape, strict=False)
    is_match = array.ndim == len(shape) and all(n > 0 if m is None else n == m for n, m in sizes)
    check_condition(is_match, f"{name} has shape {array.shape}; expected {shape}")
