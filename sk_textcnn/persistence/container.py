"""The safetensors file of a saved model, its int8 quantization and its typed JSON values."""

import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from sk_textcnn.utils.files import PICKLE_MAGICS, AnyPath, atomic_write, expand_path

FORMAT = "sk_textcnn"
VERSION = 4
MAX_CHARACTERS = 2**28  # Of a string array, in which every item is padded to the longest.

Arrays = dict[str, np.ndarray]
ModelSource = AnyPath | bytes | IO[bytes]

_PREFIX_SIZE = 8  # The file starts with the size of its JSON header.
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|(datetime|timedelta)64\[\w+\]|[OSTU]")
# For each kind of value that JSON lacks: its type, and its conversion to and from simpler values.
_KINDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "scalar": (np.generic, np.atleast_1d, lambda array: np.reshape(array, 1)[0]),
    "tuple": (tuple, list, tuple),
    "set": (set, partial(sorted, key=repr), set),
    "frozenset": (frozenset, partial(sorted, key=repr), frozenset),
    "dict": (Mapping, lambda mapping: list(map(list, mapping.items())), dict),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (PurePath, PurePath.as_posix, Path),
}
_DEFAULT_ADVICE = (
    "Use joblib.dump for this model or, if prediction doesn't need that parameter, set it to None "
    "first (on tokenizer_ too, if it is the tokenizer's)."
)
_ANALYZER_ADVICE = (
    "Refit with a built-in analyzer; Tokenizer(segmenter='jieba') replaces jieba.lcut. Or use "
    "joblib.dump; if the analyzer can't be pickled, refit with a module-level wrapper function."
)


def write_file(path: AnyPath, manifest: dict[str, Any], arrays: Arrays) -> None:
    # safetensors ignores strides, so a transposed array must be copied.
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    arrays["manifest"] = to_utf8(json.dumps(manifest, ensure_ascii=False, separators=(",", ":")))
    metadata = {"format": FORMAT, "version": str(VERSION), "sha256": _compute_checksum(arrays)}
    with atomic_write(path) as file:
        file.write(save(arrays, metadata))


def read_file(source: ModelSource) -> tuple[int, str, Arrays]:
    """Return the format version, the manifest's JSON and the arrays, after a checksum test."""
    name = get_source_name(source)
    file: Any = io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source
    with nullcontext(file) if hasattr(file, "read") else expand_path(file).open("rb") as stream:
        prefix = stream.read(_PREFIX_SIZE + 1)
        if not isinstance(prefix, bytes):
            raise ValueError(f"{name} is open as text. Open it with mode 'rb'.")
        # Don't read all of a large file in another format.
        content = prefix + stream.read() if prefix.endswith(b"{") else prefix
    try:
        arrays = load(content)  # Validates the array sizes against the file size.
    except (KeyError, SafetensorError) as error:  # KeyError is a dtype that NumPy lacks.
        if prefix.startswith(PICKLE_MAGICS):
            raise ValueError(
                f"{name} looks like a pickle, which load won't open because it can run code. "
                "If you trust the file, use joblib.load."
            ) from None
        message = f"{name} is truncated, damaged or not a model written by save ({error})."
        raise ValueError(message) from None
    header_end = _PREFIX_SIZE + int.from_bytes(content[:_PREFIX_SIZE], "little")
    metadata = json.loads(content[_PREFIX_SIZE:header_end]).get("__metadata__") or {}
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{name} is damaged or not a model written by save.")
    check_version(name, metadata.get("version"))
    if "manifest" not in arrays or metadata.get("sha256") != _compute_checksum(arrays):
        raise create_damage_error(source, "its manifest is missing or its checksum doesn't match")
    return int(metadata["version"]), from_utf8(arrays.pop("manifest")), arrays


def get_source_name(source: ModelSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The given file"


def create_damage_error(source: ModelSource, reason: str) -> ValueError:
    return ValueError(f"{get_source_name(source)} is damaged: {reason}. Copy or save it again.")


def check_version(source_name: str, version: str | None) -> None:
    if version not in list(map(str, range(1, VERSION + 1))):
        raise ValueError(
            f"{source_name} has format version {version!r:.20}, but this release reads "
            f"up to version {VERSION}. Upgrade sk_textcnn."
        )


def _compute_checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.data)
    return digest.hexdigest()


def quantize_int8(arrays: Arrays) -> Arrays:
    """Replace each large matrix with int8 values and a float32 scale for each row."""
    quantized = dict(arrays)
    for name, matrix in arrays.items():
        if name in ("table", "filters") or name.startswith("vectors_"):
            scales = np.abs(matrix).max(axis=1, keepdims=True) / np.float32(127)
            levels = np.rint(matrix / np.where(scales, scales, 1)).clip(-127, 127)
            quantized |= {name: levels.astype(np.int8), f"{name}_scales": scales}
    return quantized


def dequantize_int8(arrays: Arrays) -> Arrays:
    for name in [name for name, array in arrays.items() if array.dtype == np.int8]:
        scales, expected_shape = arrays.pop(f"{name}_scales"), (len(arrays[name]), 1)
        if scales.shape != expected_shape:
            raise ValueError(f"{name}_scales has shape {scales.shape}; expected {expected_shape}")
        with np.errstate(all="ignore"):  # ModelReader rejects non-finite values.
            arrays[name] = arrays[name] * scales
    return arrays


def to_utf8(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


def from_utf8(array: np.ndarray) -> str:
    return array.tobytes().decode(errors="surrogatepass")


def to_json(value: Any, name: str) -> Any:
    """Encode the parameter or attribute ``name``. A type that JSON lacks is ``{kind: content}``."""
    for kind, (value_type, simplify, _) in _KINDS.items():
        if isinstance(value, value_type):
            return {kind: to_json(simplify(value), name)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | range):
        return [to_json(item, name) for item in value]
    if isinstance(value, np.ndarray) and value.ndim == 1:
        kind = value.dtype.kind
        dtype = kind if kind in "OSTU" else value.dtype.name
        items = value.view(np.int64) if kind in "Mm" else value
        if _DTYPE.fullmatch(dtype):
            return {"array": [dtype, to_json(items.tolist(), name)]}
    advice = _ANALYZER_ADVICE if name == "analyzer" else _DEFAULT_ADVICE
    raise ValueError(f"save stores only data, but {name} holds {value!r:.80}. {advice}")


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(from_json, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    with suppress(KeyError, TypeError):  # An unknown kind, or content that does not match it.
        content = from_json(content)
        if kind != "array":
            return _KINDS[kind][2](content)
        dtype, items = content
        n_characters = len(items) * max((len(str(item)) for item in items), default=0)
        if _DTYPE.fullmatch(dtype) and n_characters <= MAX_CHARACTERS:
            return np.array(list(items), dtype)
    raise ValueError(f"a value of kind {kind!r:.40} is invalid or too large")
