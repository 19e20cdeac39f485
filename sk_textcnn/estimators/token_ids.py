"""Arrays of token ids: building them, and validating them for kernels, which don't check bounds.

In a Pipeline only the array reaches the classifier, so the dtype's metadata holds the
``TextEncoder``. That survives caching, worker processes, row selection and ``check_array``.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.text.inputs import iter_text_blocks
from sk_textcnn.utils.ragged import Ragged

MAX_IDS = 2**24  # For ids without a vocabulary.
MAX_PADDED_IDS = 2**30
# sparse_output="auto" selects CSR for an array above this size and below this density.
MIN_SPARSE_SIZE, MAX_SPARSE_DENSITY = 2**22, 1 / 8
_METADATA_KEY = "sk_textcnn"
_COLUMN_NAME = re.compile(r"ids_([0-9a-f]{12})_\d+$")


def to_array(
    encoder: TextEncoder, ids: Ragged, sparse_output: bool | str = False
) -> np.ndarray | sparse.csr_array:
    """Return int32 ids of shape (n_texts, width). In CSR format the padding is implicit."""
    width = encoder.max_length or max(ids.max_row_length, 1)
    size, dtype = len(ids) * width, np.dtype(np.int32, metadata={_METADATA_KEY: encoder})
    if sparse_output == "auto":
        is_mostly_padding = len(ids.values) < MAX_SPARSE_DENSITY * size
        sparse_output = size > (MIN_SPARSE_SIZE if is_mostly_padding else MAX_PADDED_IDS)
    if sparse_output:
        array = sparse.csr_array(_get_csr_components(ids), shape=(len(ids), width))
        array.data = array.data.view(dtype)
        return array
    if size > MAX_PADDED_IDS:
        raise ValueError(
            f"Padding {len(ids):,} texts to {width:,} ids needs {size:,} ids, over the limit of "
            f"{MAX_PADDED_IDS:,} (4 GiB) for dense output. Set a smaller max_length, or use "
            "sparse_output='auto' with set_output(transform='default')."
        )
    return ids.to_padded(width).view(dtype)


def _get_csr_components(ids: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ``(data, indices, indptr)``, with each row's ids in its leading columns."""
    indptr = ids.offsets.astype(sparse.get_index_dtype(maxval=len(ids.values)))
    indices = np.arange(len(ids.values), dtype=indptr.dtype)
    indices -= indptr[:-1].repeat(ids.lengths)
    return ids.values, indices, indptr


def _check_sparse_ids(X: Any) -> sparse.csr_array:
    """Return ``X`` in canonical CSR format, without explicit zeros. ``X`` is not modified."""
    array = sparse.csr_array(X)
    if not (array.has_canonical_format and array.data.all()):
        array = array.copy()
        array.sum_duplicates()
        array.eliminate_zeros()
    if array.ndim != 2 or not array.shape[0]:
        raise ValueError(f"Sparse X must be 2-D with at least one row; got shape {X.shape}.")
    if get_attached_encoder(X):
        return array
    # vstack and tocsc drop the encoder. Unlike term counts, ids fill each row's leading columns.
    lengths = np.diff(array.indptr)
    is_left_aligned = array.nnz and (array.indices < lengths.repeat(lengths)).all()
    if not (is_left_aligned and array.dtype.kind in "iu"):
        raise TypeError(
            "X is a sparse matrix that does not hold one Tokenizer's ids: it is a bag-of-words "
            "matrix, or it mixes one tokenizer's ids with other columns. A TextCNN reads words in "
            "order: use Tokenizer, not a bag-of-words vectorizer, and pass it all text columns."
        )
    return array


def to_frame(encoder: TextEncoder, ids: Ragged, index: pd.Index | None) -> pd.DataFrame:
    array = to_array(encoder, ids)
    return pd.DataFrame(array, index, name_columns(encoder, array.shape[1]), copy=False)


def name_columns(encoder: TextEncoder, width: int) -> list[str]:
    # pandas may merge columns of equal dtype, so the names tell tokenizers apart as well.
    return [f"ids_{encoder.vocabulary.fingerprint}_{position}" for position in range(width)]


def _get_dtypes(X: Any) -> list[Any]:
    """A frame has a dtype for each column, and a list of arrays one for each row."""
    if isinstance(X, pd.DataFrame):
        return list(X.dtypes)
    return [getattr(part, "dtype", None) for part in (X if isinstance(X, list | tuple) else [X])]


def get_vocabulary_fingerprint(X: Any) -> str | None:
    """Return the vocabulary's fingerprint, from the column names or else from the dtype."""
    names = [_COLUMN_NAME.search(str(name)) for name in getattr(X, "columns", ())]
    if any(names):
        fingerprints = {name[1] if name else None for name in names}
    else:
        fingerprints = {each.vocabulary.fingerprint if each else None for each in _get_encoders(X)}
    if len(fingerprints) > 1:
        raise ValueError(
            "X mixes one tokenizer's ids with another's, or with other columns, so the same id "
            "would mean different tokens. Pass all text columns to one Tokenizer."
        )
    return next(iter(fingerprints), None)


def get_attached_encoder(X: Any) -> TextEncoder | None:
    """Return the encoder in the dtype's metadata, or None if there is none."""
    return next(filter(None, _get_encoders(X)), None)


def _get_encoders(X: Any) -> list[TextEncoder | None]:
    return [(getattr(dtype, "metadata", None) or {}).get(_METADATA_KEY) for dtype in _get_dtypes(X)]


def is_id_array(X: Any) -> bool:
    """Whether ``X`` is a 2-D table of numbers. Any other input is treated as texts."""
    if _is_table_of_integers(X) or sparse.issparse(X):
        return True
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        is_row = isinstance(first, Sequence | np.ndarray) and not isinstance(first, str | bytes)
        return is_row and all(isinstance(value, Number) for value in first)  # type: ignore[union-attr]
    if not hasattr(X, "__array__") or len(getattr(X, "shape", ())) == 1:
        return False
    if {getattr(dtype, "kind", "O") for dtype in _get_dtypes(X)} <= set("biufc"):
        return len(getattr(X, "shape", ())) > 1
    cells = np.asarray(X, dtype=object)
    if cells.ndim < 2 or any(isinstance(cell, str) for cell in cells.flat):
        return False
    return not pd.isna(cells).all()  # Missing values alone are reported as missing texts.


@dataclass(frozen=True)
class IdReader:
    """Validates texts or ids for one model. Ids from another tokenizer have no encoder."""

    encoder: TextEncoder | None
    n_embeddings: int | None = None  # The number of rows in ``embeddings``, for such ids.
    n_seen: int | None = None  # Without ``embeddings``: the highest training id, plus one.

    @property
    def n_ids(self) -> int:
        return self.n_seen or self._limit

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.encoder.column_names if self.encoder else ()

    @property
    def _limit(self) -> int:
        return len(self.encoder.vocabulary) if self.encoder else self.n_embeddings or MAX_IDS

    def extend_range(self, training: Ragged) -> "IdReader":
        if self.encoder or self.n_embeddings:
            return self
        return replace(self, n_seen=max(int(training.values.max(initial=0)) + 1, self.n_seen or 0))

    def read(self, X: Any, n_jobs: int | None) -> Ragged:
        if self.encoder and not is_id_array(X):
            encode = self.encoder.encode_parallel
            return Ragged.concatenate(
                encode(block, n_jobs) for block in iter_text_blocks(X, self.column_names)
            )
        return Ragged.concatenate(self.iter_blocks(X))  # type: ignore[arg-type]

    def iter_blocks(self, X: Any) -> Iterator[list[str] | Ragged]:
        """Yield blocks of validated texts, or of unpadded ids below ``n_ids``."""
        if is_id_array(X):
            return iter([self.read_ids(X)])
        if self.encoder is None:
            raise ValueError(
                "This model was fitted on ids without a vocabulary, so X can't be texts. "
                "Pass a 2-D array of ids. Reshape your data with ids[None] if it is one row."
            )
        return iter_text_blocks(X, self.column_names)

    def check_source(self, fingerprint: str | None) -> None:
        if self.encoder and fingerprint not in (None, self.encoder.vocabulary.fingerprint):
            raise ValueError(
                "The ids in X come from a different tokenizer than the one in fit, so they denote "
                "other tokens. Transform the texts with the tokenizer of the training ids, or "
                "pass raw texts to the classifier itself (pipe[-1]), which keeps its vocabulary."
            )

    def read_ids(self, X: Any) -> Ragged:
        """Validate dense or sparse ids, and return them without padding."""
        self.check_source(get_vocabulary_fingerprint(X))
        if sparse.issparse(X):
            array = _check_sparse_ids(X)
            values, offsets = array.data, array.indptr.astype(np.int64)
        else:
            padded = self._check_dense(X)
            positions = np.flatnonzero(padded != 0)
            values = padded.take(positions)
            offsets = positions.searchsorted(np.arange(len(padded) + 1) * padded.shape[1])
        self._check_values(values)
        if self.n_seen:  # Ids above the training range map to the zero vector.
            values = np.where(values < self.n_seen, values, 0)
        # The kernels need a writable array, and the view removes the dtype's metadata.
        return Ragged(np.require(values, np.int32, ["C", "W", "E"]).view(np.int32), offsets)

    def _check_dense(self, X: Any) -> np.ndarray:
        if isinstance(X, list | tuple) and len(set(map(np.size, X))) > 1:
            raise ValueError("The rows of ids differ in length. Pad them with 0 to one length.")
        # check_array takes longer than predicting one text.
        return X if _is_table_of_integers(X) else check_array(X, input_name="X")

    def _check_values(self, ids: np.ndarray) -> None:
        if (lowest := ids.min(initial=0)) < 0:
            raise ValueError(f"Negative values in data: word ids start at 0, but X holds {lowest}.")
        if (highest := ids.max(initial=0).item()) >= self._limit:
            raise ValueError(f"Word ids must be below {self._limit:,}, but X holds {highest}.")
        if ids.dtype.kind == "f" and (ids != np.floor(ids)).any():
            raise ValueError("Word ids must be whole numbers, but X holds fractions.")


def _is_table_of_integers(X: Any) -> bool:
    return type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "iu" and X.size > 0
