import gzip
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("gensim")

from gensim import downloader
from gensim.models import FastText, KeyedVectors, Word2Vec
from gensim.models.fasttext import load_facebook_vectors, save_facebook_model
from gensim.test.utils import datapath
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from vectors.test_files import EXPECTED, TEXTS, assert_has_vectors, fit_tokenizer, make_archive
from vectors.test_sources import get_vector

from sk_textcnn import Tokenizer
from sk_textcnn.vectors import gensim_models


@pytest.mark.parametrize(
    "save",
    [
        save_facebook_model,
        lambda model, path: model.save(path),
        lambda model, path: model.wv.save(path, sep_limit=0),
        lambda model, path: model.wv.save_word2vec_format(path),
        lambda model, path: model.wv.save_word2vec_format(path, binary=True),
    ],
)
@pytest.mark.parametrize("name", ["model", "model.gz"])
def test_all_gensim_formats_give_the_same_matrix(tmp_path, save, name):
    sentences = [["good", "café", "好吃", "unseen"]]
    model = FastText(sentences, vector_size=5, min_count=1, bucket=50, workers=1)
    if save is save_facebook_model and name.endswith(".gz"):
        with gzip.open(tmp_path / name, "wb") as file:
            save(model, file)
    else:
        save(model, str(tmp_path / name))
    mapping = {word: model.wv[word] for word in model.wv.index_to_key}
    expected = Tokenizer(vectors=mapping).fit(TEXTS).vectors_
    assert_allclose(fit_tokenizer(tmp_path / name).vectors_, expected, atol=1e-7)
    assert_array_equal(Tokenizer(vectors=model.wv).fit(TEXTS).vectors_, expected)


def test_word2vec_model_file_loads(tmp_path):
    model = Word2Vec([list(EXPECTED)], vector_size=4, min_count=1, workers=1)
    model.save(str(tmp_path / "model"))
    assert_has_vectors(
        fit_tokenizer(tmp_path / "model"), {word: model.wv[word] for word in EXPECTED}
    )


def test_truncated_model_error_has_path(tmp_path):
    KeyedVectors(3).save(str(tmp_path / "whole.kv"))
    with pytest.raises(ValueError, match=r"truncated\.kv is truncated"):
        fit_tokenizer(tmp_path / "truncated.kv", (tmp_path / "whole.kv").read_bytes()[:-30])


def test_fasttext_loads_from_an_archive_unless_it_is_supervised(tmp_path):
    model = FastText([list(EXPECTED)], vector_size=5, min_count=1, bucket=50, workers=1)
    save_facebook_model(model, str(path := tmp_path / "model.bin"))
    content = bytearray(path.read_bytes())
    assert_has_vectors(
        fit_tokenizer(make_archive(tmp_path, "zip", model=content)), {"good": model.wv["good"]}
    )
    content[72] = 2  # The number of labels.
    with pytest.raises(ValueError, match=r"^[^\n]*is a supervised[^\n]*$"):
        fit_tokenizer(path, content)


def test_alternatives_to_fasttext_binary_without_magic_number_load():
    path = datapath("lee_fasttext.bin")
    with pytest.raises(ValueError, match=r"\.vec file.*load_facebook_vectors\(path\)"):
        Tokenizer(vectors=path).fit(["the"])
    from_binary = Tokenizer(vectors=load_facebook_vectors(path)).fit(["the"])
    from_text = Tokenizer(vectors=datapath("lee_fasttext.vec")).fit(["the"])
    assert_allclose(get_vector(from_binary, "the"), get_vector(from_text, "the"), atol=1e-4)


def test_gensim_data_is_downloaded_once_and_cached(tmp_path, monkeypatch):
    requests = []

    def download_file(name, return_path):
        requests.append(name)
        time.sleep(0.2)  # Lets the second worker reach the lock.
        (temporary_directory := tmp_path / "temporary_directory").mkdir()
        (temporary_directory / f"{name}.gz").write_bytes(gzip.compress(b"soup 1 2"))
        return str(temporary_directory.rename(tmp_path / name) / f"{name}.gz")

    def fit_vector(_):
        return get_vector(Tokenizer(vectors="glove-twitter-25").fit(["soup"]), "soup")

    monkeypatch.setattr(downloader, "BASE_DIR", str(tmp_path))
    monkeypatch.setattr(downloader, "load", download_file)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit_vector, range(3))) == [[1, 2]] * 3
    assert requests == ["glove-twitter-25"]


@pytest.mark.parametrize("algorithm", ["word2vec", "fasttext"])
def test_trained_vectors_reflect_context_and_are_reproducible(algorithm, monkeypatch):
    monkeypatch.setattr(gensim_models, "TOKEN_BUDGET", 100_000)
    rng = np.random.default_rng(0)
    groups = [[f"{topic}{n}" for n in range(40)] for topic in "ab"]
    texts = [" ".join(rng.choice(group, 8)) for group in groups * 300]
    first, repeated, other = (
        Tokenizer(vectors=algorithm, random_state=seed).fit(iter(texts)) for seed in (0, 0, 1)
    )
    similarity = np.corrcoef([get_vector(first, word) for word in ("a1", "a2", "b1")])
    assert similarity[0, 1] > similarity[0, 2] + 0.2
    assert_array_equal(first.vectors_, repeated.vectors_)
    assert not np.array_equal(first.vectors_, other.vectors_)


def test_clones_share_keyed_vectors(make_cnn):
    vectors = KeyedVectors(3)
    assert clone(make_cnn(tokenizer=Tokenizer(vectors=vectors))).tokenizer.vectors is vectors


def test_trained_vectors_are_concatenated_with_another_source():
    tokenizer = Tokenizer(vectors=[{"good": [1, 2]}, "word2vec"]).fit(iter(["good soup"]))
    good, soup = (get_vector(tokenizer, word) for word in ("good", "soup"))
    assert (len(good), good[:2], soup[:2]) == (102, [1, 2], [0, 0])
    assert any(soup[2:])
