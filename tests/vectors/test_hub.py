"""Subword embeddings from a model directory and from a mock Hugging Face hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import save, save_file

from sk_textcnn import Tokenizer
from sk_textcnn.vectors import hub, loading

TOKENS = ["[PAD]", "[UNK]", "good", "film", "##s", "好", "吃"]
EMBEDDINGS = np.random.default_rng(0).normal(size=(len(TOKENS), 8)).astype(np.float32)
BERT_TENSOR_NAME = "embeddings.word_embeddings.weight"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
POTION = "minishlab/potion-base-32M"
WORDPIECE_JSON = {
    "version": "1.0",
    "normalizer": {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": True,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "model": {
        "type": "WordPiece",
        "vocab": {token: index for index, token in enumerate(TOKENS)},
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    },
    # The reader must disable both.
    "truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    "padding": {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
}


def write_tokenizer(directory, **overrides):
    """Write the JSON directly, because the builder APIs of tokenizers 0.23 and 1.0 differ."""
    (directory / "tokenizer.json").write_text(json.dumps(WORDPIECE_JSON | overrides))


@pytest.fixture
def model_directory(tmp_path):
    (model_directory := tmp_path / "model").mkdir()
    write_tokenizer(model_directory)
    tensors = {BERT_TENSOR_NAME: EMBEDDINGS, "encoder.weight": EMBEDDINGS[:2]}
    save_file(tensors, model_directory / "model.safetensors")
    return model_directory


def get_vector(tokenizer, word):
    return tokenizer.vectors_[tokenizer.vocabulary_[word]]


def test_word_vector_is_the_scaled_sum_of_subword_embeddings(model_directory):
    tokenizer = Tokenizer(vectors=model_directory).fit(["films 好吃 films 餐厅 \ud800"])
    assert_allclose(get_vector(tokenizer, "films"), EMBEDDINGS[[3, 4]].sum(0) / 2**0.5, 1e-5)
    assert_allclose(get_vector(tokenizer, "好吃"), EMBEDDINGS[[5, 6]].sum(0) / 2**0.5, 1e-5)
    assert_allclose(get_vector(tokenizer, "good"), EMBEDDINGS[2])
    assert not {"##s", "[pad]"} & set(tokenizer.vocabulary_)
    assert (tokenizer.coverage_, get_vector(tokenizer, "餐厅").any()) == (0.6, False)


@pytest.mark.parametrize("subdirectory", ["", "0_StaticEmbedding"])
def test_directory_overwritten_in_place_is_reloaded(model_directory, tmp_path, subdirectory):
    vectors_directory = tmp_path / "vectors"
    weights_path = (
        shutil.copytree(model_directory, vectors_directory / subdirectory) / "model.safetensors"
    )
    for matrix in (EMBEDDINGS, -EMBEDDINGS):
        weights_path.write_bytes(save({BERT_TENSOR_NAME: matrix}))
        tokenizer = Tokenizer(vectors=vectors_directory).fit(["film"])
        assert_allclose(get_vector(tokenizer, "film"), matrix[3])


def test_added_token_without_embedding_has_no_vector(model_directory):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    write_tokenizer(model_directory, added_tokens=[{"id": 7, "content": "added", **flags}])
    fitted = Tokenizer(vectors=model_directory).fit(["good film added"])
    assert_allclose(
        [get_vector(fitted, word) for word in ("good", "added")], [EMBEDDINGS[2], [0] * 8]
    )


def test_word_start_marker_is_ignored(model_directory):
    token_scores = [("<unk>", 0), ("▁", -1), ("▁good", -1), ("好", -1)]
    write_tokenizer(
        model_directory,
        model={"type": "Unigram", "vocab": token_scores, "unk_id": 0},
        normalizer=None,
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    )
    fitted = Tokenizer(vectors=model_directory).fit(["good 好"])
    assert_allclose([get_vector(fitted, word) for word in ("good", "好")], EMBEDDINGS[2:4])


@pytest.mark.parametrize(
    "tensors",
    [
        {"embeddings": EMBEDDINGS.astype(np.float16)},
        {"embedding.weight": EMBEDDINGS},
        {"model.embeddings.tok_embeddings.weight": EMBEDDINGS},
        {"gpt_neox.embed_in.weight": EMBEDDINGS, "embed_out.weight": -EMBEDDINGS},
        {
            "embeddings": EMBEDDINGS[::-1] / 2,
            "mapping": np.arange(7)[::-1],
            "weights": np.full(7, 2.0),
        },
        {BERT_TENSOR_NAME: torch.tensor(EMBEDDINGS).bfloat16()},
    ],
)
def test_supported_tensor_names_and_dtypes_load(model_directory, tensors):
    tensors = {
        name: x if torch.is_tensor(x) else torch.tensor(x.copy()) for name, x in tensors.items()
    }
    safetensors.torch.save_file(tensors, model_directory / "model.safetensors")
    assert_allclose(
        get_vector(Tokenizer(vectors=model_directory).fit(["film"]), "film"), EMBEDDINGS[3], 0.01
    )


def test_wide_matrix_is_reduced_by_pca(model_directory, monkeypatch):
    monkeypatch.setattr(hub, "MAX_COMPONENTS", 2)
    save_file(
        {BERT_TENSOR_NAME: EMBEDDINGS[:, :2] @ EMBEDDINGS[:2] + 5},
        model_directory / "model.safetensors",
    )
    fitted = Tokenizer(vectors=model_directory).fit(["good film"])
    difference = get_vector(fitted, "good") - get_vector(fitted, "film")
    expected = np.linalg.norm((EMBEDDINGS[2, :2] - EMBEDDINGS[3, :2]) @ EMBEDDINGS[:2])
    assert (len(difference), np.linalg.norm(difference)) == (2, pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize(
    "tensors",
    [
        {"other": EMBEDDINGS},
        {BERT_TENSOR_NAME: EMBEDDINGS[:3]},
        {BERT_TENSOR_NAME: EMBEDDINGS * np.nan},
        b"truncated",
        None,
    ],
)
def test_unusable_embedding_matrix_error_has_directory(model_directory, tensors):
    (path := model_directory / "model.safetensors").unlink()
    if tensors:
        path.write_bytes(tensors) if isinstance(tensors, bytes) else save_file(tensors, path)
    with pytest.raises(ValueError, match="model has no usable embedding matrix"):
        Tokenizer(vectors=model_directory).fit(["good"])


@pytest.mark.parametrize("overrides", [{"model": None}, {"normalizer": {"type": "Unknown"}}])
def test_invalid_tokenizer_json_error_has_filename(model_directory, overrides):
    write_tokenizer(model_directory, **overrides)
    with pytest.raises(ValueError, match=r"tokenizer\.json is invalid"):
        Tokenizer(vectors=model_directory).fit(["good"])


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.model_directory / self.path.rpartition("/")[2]
        content = path.read_bytes() if path.exists() else b""
        self.server.requests.append((self.command, self.path))
        self.send_response(200 if content else 404)
        revision = self.path.split("/")[-2]
        self.send_header("X-Repo-Commit", "0" * 40 if revision == "main" else revision)
        self.send_header("X-Error-Code", "" if content else "EntryNotFound")
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        is_truncated = self.path == self.server.truncated_path
        self.wfile.write(content[:50] if is_truncated else content)

    def log_message(self, *args):
        pass


@pytest.fixture
def mock_hub(model_directory, run_python, tmp_path):
    """A loopback server, and a function that fits tokenizers against it in a subprocess."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.model_directory = model_directory
        server.requests = []
        server.truncated_path = None
        threading.Thread(target=server.serve_forever).start()

        def fit_tokenizers(name):
            code = f"""
                import contextlib, io, json, time
                from concurrent.futures import ThreadPoolExecutor
                from sk_textcnn import Tokenizer
                time.sleep = lambda seconds: None  # Skips the retry backoff.
                def fit_tokenizer(_):
                    try:
                        return Tokenizer(vectors={name!r}).fit(["good"]).vectors_[2].tolist()
                    except (OSError, ValueError) as error:
                        return str(error)
                with contextlib.redirect_stderr(io.StringIO()), ThreadPoolExecutor(3) as pool:
                    print(json.dumps(list(pool.map(fit_tokenizer, range(3)))))
            """
            environment = {
                "HF_HOME": str(tmp_path / "cache"),
                "HF_HUB_CACHE": str(tmp_path / "cache"),
                "HF_HUB_ETAG_TIMEOUT": "10",
                "HF_HUB_DOWNLOAD_TIMEOUT": "10",
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_OFFLINE": "0",
                "NO_PROXY": "*",
            }
            return json.loads(run_python(code, **environment))

        yield server, fit_tokenizers
        server.shutdown()


def get_downloads(server):
    return [path for method, path in server.requests if method == "GET" and "/resolve/" in path]


@pytest.mark.parametrize(
    ("name", "url_path"),
    [
        ("all-MiniLM-L6-v2", f"/{MINILM}/resolve/{hub.REVISIONS[MINILM]}"),
        ("hf:owner/name", "/owner/name/resolve/main"),
    ],
)
def test_model_is_downloaded_once_and_cached(mock_hub, name, url_path):
    server, fit_tokenizers = mock_hub
    assert_allclose(fit_tokenizers(name), [EMBEDDINGS[2]] * 3)
    assert get_downloads(server) == [f"{url_path}/{filename}" for filename in hub.MODEL_FILES]
    server.requests.clear()
    assert_allclose(fit_tokenizers(name), [EMBEDDINGS[2]] * 3)
    assert not server.requests


def test_english_concatenates_two_pinned_models_with_unit_norm_rows(mock_hub):
    server, fit_tokenizers = mock_hub
    unit_vector = EMBEDDINGS[2] / np.linalg.norm(EMBEDDINGS[2])
    assert_allclose(fit_tokenizers("english"), [np.tile(unit_vector, 2)] * 3, 1e-5)
    assert sorted(get_downloads(server)) == sorted(
        f"/{repository}/resolve/{hub.REVISIONS[repository]}/{filename}"
        for repository in (MINILM, POTION)
        for filename in hub.MODEL_FILES
    )


def test_interrupted_download_leaves_no_partial_file(mock_hub, model_directory, tmp_path):
    server, fit_tokenizers = mock_hub
    server.truncated_path = f"/{POTION}/resolve/{hub.REVISIONS[POTION]}/model.safetensors"
    assert all(
        error.startswith(f"Could not download model.safetensors of {POTION}")
        for error in fit_tokenizers("english")
    )
    cached_blobs = {path.read_bytes() for path in (tmp_path / "cache").glob("*potion*/blobs/*")}
    assert cached_blobs == {(model_directory / "tokenizer.json").read_bytes()}
    (model_directory / "model.safetensors").unlink()
    assert (
        "no usable embedding matrix: it has no model.safetensors"
        in fit_tokenizers("hf:owner/name")[0]
    )


def test_every_language_has_a_pinned_model():
    assert tuple(hub.LANGUAGE_MODELS) == loading.LANGUAGES
    assert set().union(*hub.LANGUAGE_MODELS.values()) == set(hub.REVISIONS)
