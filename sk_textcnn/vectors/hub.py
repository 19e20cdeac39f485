"""Word vectors from the input embedding matrix of a Hugging Face model. The model never runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError, safe_open
from scipy import sparse
from sklearn.preprocessing import normalize
from tokenizers import Tokenizer, models

from sk_textcnn.utils.ragged import Ragged
from sk_textcnn.vectors.sources import VectorSource

MODEL_FILES = ("tokenizer.json", "model.safetensors")
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_POTION = "minishlab/potion-base-32M"
_BERT = "google-bert/bert-base-chinese"
_PARAPHRASE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LANGUAGE_MODELS = {"english": [_MINILM, _POTION], "chinese": [_BERT], "multilingual": [_PARAPHRASE]}
REVISIONS = {  # Pinned, so that a language name always gives the same vectors.
    _MINILM: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    _POTION: "1e5a03f8eeb2c98b928fbbd846f22f816360919f",
    _BERT: "8f23c25b06e129b6c986331a13d8d025a92cf0ea",
    _PARAPHRASE: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}
# Principal components for a single model, and for each model of a pair. More gain little accuracy.
MAX_COMPONENTS, PAIRED_COMPONENTS = 192, 128
PCA_SAMPLE_SIZE = 30_000

# The embedding layer's name in BERT, ModernBERT, GPT-2, GPT-NeoX, T5 and Llama.
_LAYER_NAMES = ("word_embeddings", "tok_embeddings", "wte", "embed_in", "shared", "embed_tokens")
_TENSOR_SUFFIXES = tuple(f"{layer}.weight" for layer in _LAYER_NAMES)
_STATIC_TENSOR_NAMES = ("embedding.weight", "embeddings")  # sentence-transformers and model2vec.
_WORD_START_MARKERS = "▁Ġ"
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")


class SubwordEmbeddings(VectorSource):
    """A word's vector is the sum of its n subword tokens' embeddings, divided by sqrt(n)."""

    def __init__(self, name: str, paths: list[Path], is_paired: bool = False) -> None:
        tokenizer_path, weights_path = paths
        try:
            tokenizer = Tokenizer.from_file(str(tokenizer_path))
            self._tokenizer, added_ids = _prepare_tokenizer(tokenizer)
        except Exception as error:  # tokenizers 0.23 raises the base class.
            raise _make_model_error(name, f"{tokenizer_path.name} is invalid ({error})") from error
        vocabulary = self._tokenizer.get_vocab()
        n_tokens = max(set(vocabulary.values()) - added_ids, default=0) + 1
        matrix = _read_embeddings(name, weights_path, n_tokens)
        if is_paired:  # potion's row norms are weights for mean pooling, which hurt max pooling.
            matrix = normalize(matrix)
        self._embeddings = _apply_pca(matrix, PAIRED_COMPONENTS if is_paired else MAX_COMPONENTS)
        self._unknown_ids = {vocabulary.get(token) for token in _UNKNOWN_TOKENS}
        self._unknown_ids |= {index for index in added_ids if index >= len(self._embeddings)}
        self._marker_ids = {vocabulary.get(marker) for marker in _WORD_START_MARKERS}
        tokens = sorted(vocabulary, key=vocabulary.__getitem__)
        stripped_tokens = dict.fromkeys(token.lstrip(_WORD_START_MARKERS) for token in tokens)
        # Excludes continuation tokens ("##ing") and special tokens ("[CLS]").
        words = [token for token in stripped_tokens if token.isalnum() or len(token) == 1]
        super().__init__(words, self._embeddings.shape[1])
        self._token_id_cache: dict[str, tuple[int, ...]] = {}
        if isinstance(tokenizer.model, models.WordPiece):  # Skip encoding whole-token words.
            entries = ((t, i) for t, i in vocabulary.items() if t.isascii() and i < n_tokens)
            self._token_id_cache = {t: (i,) for t, i in entries if t.isalpha() and t.islower()}

    def find_key(self, word: str, options: tuple) -> str:
        return word

    def get_vectors(self, keys: Sequence[str]) -> np.ndarray:
        token_ids = Ragged.from_rows([self._encode_word(key) for key in keys])
        weights = (token_ids.lengths[token_ids.row_indices] ** -0.5).astype(np.float32)
        shape = len(keys), len(self._embeddings)
        pooling_matrix = sparse.csr_array((weights, token_ids.values, token_ids.offsets), shape)
        return pooling_matrix @ self._embeddings

    def _encode_word(self, word: str) -> tuple[int, ...]:
        """Return no ids if any token is unknown, since all such words would share one vector."""
        if word not in self._token_id_cache:
            text = f" {word}" if word.isprintable() else ""
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
            known_ids = ids if self._unknown_ids.isdisjoint(ids) else []
            self._token_id_cache[word] = tuple(i for i in known_ids if i not in self._marker_ids)
        return self._token_id_cache[word]


def load_hub_models(name: str) -> list[SubwordEmbeddings]:
    has_owner = "/" in name or name.startswith("hf:")
    repository = name.removeprefix("hf:") if has_owner else f"sentence-transformers/{name}"
    repositories = LANGUAGE_MODELS.get(name, [repository])
    paths = {repo: [_download_file(repo, file) for file in MODEL_FILES] for repo in repositories}
    return [SubwordEmbeddings(repo, paths[repo], is_paired=len(paths) > 1) for repo in paths]


def load_model_directory(directory: Path) -> SubwordEmbeddings:
    """Some sentence-transformers models store their files in the first module's subdirectory."""
    for candidate in [directory, *sorted(directory.glob("0_*"))]:
        paths = [candidate / filename for filename in MODEL_FILES]
        if all(path.is_file() for path in paths):
            return SubwordEmbeddings(str(directory), paths)
    raise _make_model_error(str(directory), f"it must contain {' and '.join(MODEL_FILES)}")


def _download_file(repository: str, filename: str) -> Path:
    """huggingface_hub shows progress, locks the file, and deletes a partial download."""
    revision = REVISIONS.get(repository)
    try:
        cached_path = try_to_load_from_cache(repository, filename, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(hf_hub_download(repository, filename, revision=revision))
    except RemoteEntryNotFoundError:
        raise _make_model_error(repository, f"it has no {filename}") from None
    except Exception as error:  # The HTTP clients' exceptions share no narrower base class.
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"Could not download {filename} of {repository} ({reason:.200}). Check the name and "
            f"the connection, or set vectors to a directory with {' and '.join(MODEL_FILES)}."
        ) from error


def _prepare_tokenizer(tokenizer: Any) -> tuple[Any, set[int]]:
    """Return an encoder without padding or truncation, and the ids of its added tokens."""
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later.
        tokenizer.padding = tokenizer.truncation = None
        compiled_tokenizer = tokenizer.compile()
        return compiled_tokenizer, set(compiled_tokenizer.added_tokens)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, set(tokenizer.get_added_tokens_decoder())


def _read_embeddings(name: str, path: Path, n_tokens: int) -> np.ndarray:
    """Return the input embedding matrix: finite, float32, with at least ``n_tokens`` rows."""
    try:
        with safe_open(path, "np") as file:
            keys = sorted(file.keys())
            matches = (k for k in keys if k.endswith(_TENSOR_SUFFIXES) or k in _STATIC_TENSOR_NAMES)
            if (key := next(matches, None)) is None:
                raise _make_model_error(name, f"{path.name} has no known embedding tensor")
            if file.get_slice(key).get_dtype() == "BF16":  # NumPy has no bfloat16.
                with safe_open(path, "pt") as torch_file:
                    matrix = torch_file.get_tensor(key).float().numpy()
            else:
                matrix = file.get_tensor(key).astype(np.float32, copy=False)
            if "mapping" in keys:  # model2vec may share rows between tokens, and weight them.
                matrix = matrix[file.get_tensor("mapping")]
            if "weights" in keys:
                matrix = matrix * file.get_tensor("weights").astype(np.float32)[:, None]
    except (IndexError, SafetensorError) as error:
        raise _make_model_error(name, f"{path.name} is truncated or corrupt") from error
    if matrix.ndim != 2 or len(matrix) < n_tokens or not np.isfinite(matrix).all():
        raise _make_model_error(name, f"{key} must have a finite row for each of {n_tokens} tokens")
    return matrix


def _apply_pca(matrix: np.ndarray, n_components: int) -> np.ndarray:
    """Project the rows onto their first principal components, unless the matrix is narrower."""
    if matrix.shape[1] <= n_components:
        return matrix
    sample = matrix[:: max(len(matrix) // PCA_SAMPLE_SIZE, 1)]
    mean = sample.mean(axis=0)
    centered_sample = sample - mean
    eigenvectors = np.linalg.eigh(centered_sample.T @ centered_sample).eigenvectors
    components = np.fliplr(eigenvectors)[:, :n_components]  # By decreasing variance.
    # An eigenvector's sign depends on the platform, so make its largest entry positive.
    largest_entries = components[np.abs(components).argmax(axis=0), np.arange(n_components)]
    components = components * np.sign(largest_entries)
    return matrix @ components - mean @ components


def _make_model_error(name: str, reason: str) -> ValueError:
    return ValueError(f"vectors: {name} has no usable embedding matrix: {reason}.")
