"""The exported files: validated against the model, then written together or not at all."""

import json
import os
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from sk_textcnn.estimators.serialization import ModelSteps, get_fitted_steps
from sk_textcnn.export.tokenizer_json import build_tokenizer, is_encodable, load_tokenizer
from sk_textcnn.inference.labels import LabelEncoding
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.utils import import_extra
from sk_textcnn.utils.files import AnyPath, atomic_write, check_writable, expand_path

FILES = ("model.onnx", "tokenizer.json", "config.json")
MODEL_TYPE = "sk_textcnn"
TOLERANCE = 1e-4
MAX_BYTES = 2**31 - 2**26  # One ONNX file holds 2 GiB, including the vocabulary.

_EDGE_CASE_TEXTS = [
    "",
    "Don’t PAY 1,000.50 or 1½ for zqxvian o'clock\tfilms!!",
    "这家店很好吃，ｃａｆé 영화가 อร่อย KIRIK İyi جَمِيل 👍🏽🇫🇷",
    "x" * 99,
]


def export_onnx(model: Any, path: AnyPath, tokenizer: AnyPath | None = None) -> None:
    """Write a fitted model as one ONNX file. This needs the ``onnx`` extra.

    The input ``ids`` is int64, of any batch size and length, with 0 as padding. The output is
    ``probabilities``. The file's metadata holds, as JSON, the ``classes``, the ``vocabulary`` (the
    words in id order) and the ``tokenizer``'s settings, which ``Tokenizer.from_vocabulary`` takes.

    Parameters
    ----------
    model : TextCNNClassifier, or Pipeline of a Tokenizer and one
    path : path
    tokenizer : path, default=None
        Where to write a Hugging Face ``tokenizer.json`` that gives the graph its ids. Some texts
        are first run through both files, and neither is written unless they agree with the model.
    """
    steps, paths = get_fitted_steps(model), [path] if tokenizer is None else [path, tokenizer]
    for output_path in paths:
        check_writable(output_path)
    if len({os.path.realpath(expand_path(output_path)) for output_path in paths}) < len(paths):
        raise ValueError(f"path and tokenizer must be different files, but both are {path}.")
    _write_files(paths, [_serialize_graph(steps)] if tokenizer is None else _serialize_both(steps))


def export_directory(model: Any, directory: AnyPath) -> None:
    """Write ``FILES`` to a new directory, or over an earlier export."""
    steps, directory = get_fitted_steps(model), expand_path(directory)
    paths, is_new = [directory / name for name in FILES], not directory.exists()
    if any(path.exists() for path in paths) and not _is_own_config(paths[-1]):
        raise ValueError(f"{directory} has another program's {FILES}. Use a new directory.")
    check_writable(directory if is_new else paths[0])
    classes = steps.model.classes
    config = {  # The keys are those of transformers. A browser can't read the graph's metadata.
        "model_type": MODEL_TYPE,
        "problem_type": f"{'multi' if classes.multilabel else 'single'}_label_classification",
        "id2label": dict(enumerate(map(str, classes.values))),
        "decision_threshold": classes.describe_threshold() and classes.threshold,
    }
    contents = [*_serialize_both(steps), json.dumps(config, indent=2, default=_to_builtin).encode()]
    directory.mkdir(exist_ok=True)
    try:
        _write_files(paths, contents)
    finally:
        if is_new and not any(directory.iterdir()):
            directory.rmdir()


def _is_own_config(path: AnyPath) -> bool:
    with suppress(LookupError, OSError, TypeError, ValueError):
        return json.loads(expand_path(path).read_bytes())["model_type"] == MODEL_TYPE
    return False


def _write_files(paths: list[Any], contents: list[bytes]) -> None:
    with ExitStack() as stack:  # No path is replaced until every temporary file is written.
        for path, content in zip(paths, contents, strict=True):
            file = stack.enter_context(atomic_write(path))
            file.write(content)
            file.flush()


def _serialize_graph(steps: ModelSteps) -> bytes:
    import_extra("onnx", extra="onnx")
    from sk_textcnn.export.onnx_graph import build_graph

    model, network, classes = steps.model, steps.model.network, steps.model.classes
    n_values = (network.n_ids + len(network.embedding.ngrams)) * network.dim
    if naive_bayes := model.naive_bayes:
        n_values += (network.n_ids + int(np.sum(naive_bayes.keys < 0))) * len(classes)
        n_values += 3 * len(model.combiner.table.ratios) + 5 * len(naive_bayes.keys)
    if 4 * (n_values + network.weights["filters"].size) > MAX_BYTES:
        raise ValueError(
            f"{network.n_ids:,} words, with vectors of size {network.dim} and {len(classes):,} "
            "classes, exceed ONNX's limit of 2 GiB. Lower the tokenizer's max_vectors or max_words."
        )
    metadata = {"classes": list(classes.values), "multilabel": classes.multilabel}
    metadata["decision_threshold"] = classes.describe_threshold() and classes.threshold
    if encoder := steps.encoder:
        metadata["vocabulary"] = encoder.vocabulary.words
        if isinstance(encoder.pre_tokenizer.analyzer, str):
            metadata["tokenizer"] = encoder.get_settings()
    properties = {key: json.dumps(value, default=_to_builtin) for key, value in metadata.items()}
    return build_graph(model, properties)


def _to_builtin(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.number | np.bool_) else str(value)


def _serialize_both(steps: ModelSteps) -> list[bytes]:
    """Return the graph and the tokenizer, if they reproduce the model's probabilities."""
    reference, encoder = import_extra("onnx.reference", "onnx"), _get_exportable_encoder(steps)
    graph, texts = _serialize_graph(steps), _generate_test_texts(encoder)
    tokenizer_json = build_tokenizer(encoder)
    encodings = load_tokenizer(tokenizer_json).encode_batch(texts)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    (probabilities,) = reference.ReferenceEvaluator(graph).run(None, {"ids": ids})
    expected = steps.model.predict_blocks([texts], LabelEncoding.compute_probabilities)
    errors = np.abs(probabilities - expected).max(axis=1)
    if not errors.max() <= TOLERANCE:
        raise ValueError(
            f"The exported files differ from the model by {errors.max():.2g} in a probability, on "
            f"{texts[errors.argmax()]!r:.200}, so nothing was written. Serve it from Python."
        )
    return [graph, tokenizer_json.encode()]


def _get_exportable_encoder(steps: ModelSteps) -> TextEncoder:
    if (encoder := steps.model.encoder) is None:
        reason, fix = "was fitted on external token ids", "on texts"
    elif callable(encoder.pre_tokenizer.analyzer):
        reason, fix = "has a callable analyzer", "with analyzer='word', 'char' or 'whitespace'"
    elif encoder.pre_tokenizer.edition < 3 or not encoder.vocabulary.has_bytes:
        reason, fix = "has an older release's tokenization rules", "with this release"
    elif (segmenter := encoder.pre_tokenizer.segmenter) != "vocabulary":
        reason, fix = f"has segmenter={segmenter!r}", "with segmenter='vocabulary'"
    else:
        return encoder
    raise ValueError(
        f"This model {reason}, which a tokenizer.json can't express. Train it again {fix}, "
        "or serve it from Python."
    )


def _generate_test_texts(encoder: TextEncoder) -> list[str]:
    """Return edge cases, and random sequences of the model's words with and without spaces."""
    texts, rng = list(_EDGE_CASE_TEXTS), np.random.default_rng(0)
    custom = sorted(encoder.pre_tokenizer.user_words | encoder.pre_tokenizer.stop_words)
    for words in filter(None, [encoder.vocabulary.words[: encoder.vocabulary.n_words], custom]):
        rows = [[words[index] for index in row] for row in rng.integers(len(words), size=(16, 6))]
        texts += [separator.join(row) for row in rows for separator in (" ", "")]
    return list(filter(is_encodable, texts))
