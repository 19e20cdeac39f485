import hashlib
import importlib
from pathlib import Path

import corpora
import pooch
import pytest
from result_cache import get_or_compute

MODULE_NAMES = sorted(path.stem for path in Path(corpora.__file__).parent.glob("*.py"))


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    entry = {
        "url": "https://example.invalid/a.txt",
        "sha256": hashlib.sha256(b"caf\xe9").hexdigest(),
        "encoding": "cp1252",
    }
    monkeypatch.setattr(corpora, "MANIFEST", {"a.txt": entry})
    monkeypatch.setenv("SK_TEXTCNN_DATA", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_module_imports_and_documents_its_command(module_name):
    module = importlib.import_module(module_name)
    assert hasattr(module, "main") == (f"python benchmarks/{module_name}.py" in module.__doc__)


def test_download_error_names_the_cache_path(data_directory, monkeypatch):
    def raise_connection_error(*arguments):
        raise ConnectionError

    monkeypatch.setattr(pooch, "retrieve", raise_connection_error)
    with pytest.raises(SystemExit) as error:
        corpora.read_file("a.txt")
    assert f"Download it manually to {data_directory / 'a.txt'}" in str(error.value)


def test_cached_file_must_match_its_checksum(data_directory):
    (data_directory / "a.txt").write_bytes(b"caf\xe9")
    assert corpora.read_file("a.txt") == "café"
    (data_directory / "a.txt").write_bytes(b"cafe")
    with pytest.raises(SystemExit, match="does not have the expected SHA-256"):
        corpora.read_file("a.txt")


def test_parse_tree_yields_every_phrase():
    phrases = corpora._parse_phrases("(1 (2 not) (3 (2 2) (4 good)))")
    expected = [("not", "2"), ("2", "2"), ("good", "4"), ("2 good", "3"), ("not 2 good", "1")]
    assert list(phrases) == expected


def test_result_cache_computes_each_key_once(tmp_path):
    values = iter(range(9))
    results = [
        get_or_compute(tmp_path / "cache", {"fold": fold}, lambda: {"score": next(values)})
        for fold in (0, 1, 0)
    ]
    assert [result["score"] for result in results] == [0, 1, 0]
