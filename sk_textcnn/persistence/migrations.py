"""Conversion of older model files to the current format. docs/format.md defines their keys."""

from typing import Any

import numpy as np

from sk_textcnn.persistence.container import Arrays
from sk_textcnn.utils.ragged import Ragged

_VERSION_1_BATCH_SIZE, _VERSION_1_LOGIT_SCALE = 32, 2  # Typical values; the file has neither.


def migrate_content(version: int, manifest: dict[str, Any], arrays: Arrays) -> None:
    """Modify ``manifest`` and ``arrays`` in place, one version at a time."""
    for migrate in [_migrate_version_1, _migrate_version_2, _migrate_version_3][version - 1 :]:
        migrate(manifest, arrays)


def _migrate_version_3(manifest: dict[str, Any], arrays: Arrays) -> None:
    """Add a default for each key and array that is new in version 4."""
    if encoder := manifest["model"]["lexicon"]:  # The TextEncoder.
        encoder["column_names"] = []
        encoder["splitter"]["strip_accents"] = None
    manifest["model"]["calibration"]["ridge"] = 0
    if counts := manifest["model"]["counts"]:  # The NaiveBayesModel.
        counts["ridge"], arrays["feature_coefficients"] = False, np.zeros(0, np.float32)
        counts["count_unit"] = counts["weight"] / max(counts["n_occurrences"], 1)
    manifest["model"]["auto_threshold"] = 0.5
    keys = np.arange(len(arrays["output_bias"]))  # The sample hashes used these label keys.
    keys = (keys + 1) ** 3 if manifest["model"]["multilabel"] else keys
    manifest["fit"]["label_keys"] = keys.tolist()
    _rename_english_vectors(manifest)


def _rename_english_vectors(node: dict[str, Any]) -> None:
    """Up to version 3, a tokenizer's ``vectors="english"`` was MiniLM's embeddings alone."""
    if node.get("vectors") == "english":
        node["vectors"] = "all-MiniLM-L6-v2"
    for child in node.values():
        if isinstance(child, dict):
            _rename_english_vectors(child)


def _migrate_version_2(manifest: dict[str, Any], arrays: Arrays) -> None:
    """Add empty n-gram tables, zero class offsets and training statistics; sort the features."""
    model, fit = manifest["model"], manifest["fit"]
    n_classes = len(arrays["output_bias"])
    model["calibration"]["ngrams"] = 0
    arrays["class_offsets"] = np.zeros(n_classes, np.float32)
    for name in ("table_ngrams", "table_ngram_rows", "feature_ngrams"):
        arrays[name] = np.zeros(0, np.uint8)

    fit["n_rows_at_calibration"] = model["calibration"]["n_rows"]
    fit["n_batches_streamed"] = 0
    fit["weight_units"] = [1] * n_classes
    fit["class_totals"] = [fit["n_rows"] / n_classes] * n_classes
    fit["evidence_totals"] = [fit["n_rows"], 0]
    arrays["evidence"] = np.zeros((2, len(arrays["table"])), np.float32)  # Updates per row.
    update_counts = arrays.pop("word_counts").repeat(arrays["bag_lengths"])
    np.add.at(arrays["evidence"][0], arrays["bag_rows"], update_counts)

    if model["counts"]:
        model["counts"]["is_symmetric"] = False
        order = np.lexsort([arrays["feature_next_words"], arrays["feature_words"]])
        entry_indices = np.arange(len(arrays["feature_classes"]))
        entries = Ragged.from_lengths(entry_indices, arrays["feature_n_classes"]).take(order)
        for name in ("feature_words", "feature_next_words", "feature_totals", "feature_n_classes"):
            arrays[name] = arrays[name][order]
        for name in ("feature_classes", "feature_amounts"):
            arrays[name] = arrays[name][entries.values]


def _migrate_version_1(manifest: dict[str, Any], arrays: Arrays) -> None:
    encoder, fit, pipeline = manifest["encoder"], manifest["fit"], manifest["pipeline"]
    if encoder:
        encoder["splitter"]["edition"] = 1  # The version of the tokenization rules.
    if pipeline:
        pipeline["frozen"] = [False] * len(pipeline["names"])

    # Estimates, which only a warm start reads. Ids are sorted by frequency, so Zipf's law applies.
    batch_counts = (dict(epoch).get("train_batch_count", 1) for epoch in fit["history"])
    fit["n_rows"] = _VERSION_1_BATCH_SIZE * max(batch_counts, default=1)
    word_counts = np.ceil(fit["n_rows"] / np.arange(1, len(arrays["bag_lengths"]) + 1))
    arrays["word_counts"] = np.where(arrays["bag_lengths"], word_counts, 0).astype(np.uint32)
    arrays["row_hashes"] = np.zeros(0, np.uint32)

    # The output layer includes the calibration. Dividing it by a power of two is exact.
    parameters = manifest["classifier"]
    parameters |= {"naive_bayes": False}
    is_calibrated = parameters["calibrate"] and parameters["label_smoothing"]
    scale = _VERSION_1_LOGIT_SCALE if is_calibrated else 1
    for name in ("output", "output_bias"):
        arrays[name] = arrays[name] / scale

    manifest["model"] = {
        "lexicon": encoder,
        "reads_texts": fit["ids"] == "words",
        "network": manifest["network"],
        "counts": None,
        "calibration": {"network": scale, "counts": 0, "priors": 0, "n_rows": fit["n_rows"]},
        "classes": fit["classes"],
        "label_form": "matrix" if fit["multilabel"] else "values",
        "multilabel": fit["multilabel"],
    }
