import bz2
import codecs
import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sk_textcnn import Tokenizer
from sk_textcnn.vectors import files

TEXTS = ["good café", "好吃 good"]
ROWS = b"good 0.5 -1 2e-1\ncaf\xc3\xa9 1 2 3\n\xe5\xa5\xbd\xe5\x90\x83 4 5 6\nunseen 7 8 9\n"
EXPECTED = {"good": [0.5, -1, 0.2], "café": [1, 2, 3], "好吃": [4, 5, 6], "unseen": [7, 8, 9]}
BINARY_ROWS = [f"{w} ".encode() + np.array(v, "<f4").tobytes() for w, v in EXPECTED.items()]
BINARY = b"4 3\n" + b"".join(BINARY_ROWS)


def fit_tokenizer(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return Tokenizer(vectors=path).fit(TEXTS)


def assert_has_vectors(tokenizer, expected):
    ids = [tokenizer.vocabulary_[word] for word in expected]
    assert_allclose(tokenizer.vectors_[ids], list(expected.values()), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "glove.txt": ROWS,
        "word2vec.txt": b"4 3\n" + ROWS,
        "fasttext.vec": b"4 3\n" + ROWS.replace(b"\n", b" \n"),
        "gensim.bin": BINARY,
        "original.bin": b"4 3\n" + b"\n".join(BINARY_ROWS) + b"\n",
        "text-named.bin": b"4 3\n" + ROWS,
        "vec.gz": gzip.compress(b"4 3\n" + ROWS),
        "bin.GZ": gzip.compress(BINARY),
        "txt.bz2": bz2.compress(ROWS),
        "bom.txt": codecs.BOM_UTF8 + ROWS,
        "bom-header.txt": codecs.BOM_UTF8 + b"4 3\n" + ROWS,
        "crlf.txt": (b"4 3\n" + ROWS).replace(b"\n", b"\r\n"),
        "blank-lines.txt": b"\n4 3\n\n" + ROWS + b"\n \n",
        "no-last-newline.txt": ROWS.rstrip(),
        "tabs.txt": ROWS.replace(b" ", b"\t"),
        "wide-gaps.txt": b" " + ROWS.replace(b" ", b"  "),
        "duplicate.txt": b"5 3\n" + ROWS + b"good 9 9 9\n",
        "spaced-token.txt": b". . . 0.3 0.4 0.5\n" + ROWS + b"at home 1 1 1\n",
        "numbered-token.txt": b"5 3\nwindows 10 0.3 0.4 0.5\n" + ROWS,
        "space-token.txt": b"5 3\n" + ROWS + b"  0.3 0.4 0.5\n",
        "space-token.bin": b"5 3\n" + b"".join(BINARY_ROWS) + b"  " + bytes(12),
        "broken-utf8.txt": b"5 3\ncaf\xc3 9 9 9\n" + ROWS,
        "broken-utf8.bin": b"5 3\ncaf\xc3 " + bytes(12) + b"".join(BINARY_ROWS),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_all_file_formats_give_the_same_vectors(tmp_path, name, content):
    assert_has_vectors(fit_tokenizer(tmp_path / name, content), EXPECTED)


def test_symlink_name_selects_the_decompressor(tmp_path):
    (tmp_path / "blob").write_bytes(gzip.compress(ROWS))
    (tmp_path / "vectors.gz").symlink_to("blob")
    assert_has_vectors(fit_tokenizer(tmp_path / "vectors.gz"), EXPECTED)


def test_binary_rows_may_span_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_SIZE", 23)
    assert_has_vectors(fit_tokenizer(tmp_path / "vectors.bin", BINARY), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS[:-3], "line 4: expected 3 numbers, got 2"),
        (BINARY[:-4], "line 5: the file ends inside a vector"),
        (ROWS.replace(b"1 2 3", b"1 2"), "line 2: expected 3 numbers, got 2"),
        (ROWS.replace(b"1 2 3", b"1 2 3 4"), "line 2: expected 3 numbers, got more"),
        (ROWS.replace(b"1 2 3", b"1 two 3"), "line 2: could not convert"),
        (ROWS.replace(b"1 2 3", b"1 NaN 3"), "line 2: the vector contains NaN"),
        (ROWS.replace(b"1 2 3", b"1 1e99 3"), "line 2: the vector contains NaN or infinity"),
        (BINARY[:-4] + np.float32("nan").tobytes(), "line 5: the vector contains NaN"),
        (b"5 3\n" + ROWS, "line 1: header declares 5 words, got 4"),
        (b"3 3\n" + ROWS, "line 1: header declares 3 words, got 4"),
        (b"4 4\n" + ROWS, "line 2: expected 4 numbers, got 3"),
        (b"4 2\n" + ROWS, "line 2: expected 2 numbers, got more"),
        (ROWS.replace(b"\n", b"\r"), "line 1: lines end in a bare carriage return"),
        (b"", "line 1: expected a word and its numbers"),
        (b"text,label\ngood,1\n", "line 1: expected a word and its numbers"),
        (ROWS.decode().encode("utf-16"), "line 1: expected a word and its numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_error_has_path_and_line_number(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"malformed\.vec, {message}"):
        fit_tokenizer(tmp_path / "malformed.vec", content)


def test_fasttext_binary_without_magic_number_names_the_alternatives(tmp_path):
    header = struct.pack("<12id", 300, 5, 5, 5, 5, 1, 2, 2, 2_000_000, 3, 6, 100, 1e-4)
    with pytest.raises(ValueError, match=r"no magic number.*\.vec file.*load_facebook_vectors"):
        fit_tokenizer(tmp_path / "old.bin", header)


def test_truncated_gzip_error_has_path(tmp_path):
    with pytest.raises(ValueError, match=r"truncated\.gz is truncated"):
        fit_tokenizer(tmp_path / "truncated.gz", gzip.compress(ROWS)[:-12])


def make_archive(directory, kind, **members):
    (content_directory := directory / "content_directory" / "nested").mkdir(parents=True)
    for name, content in {"._hidden": b"macOS", **members}.items():
        (content_directory / name).write_bytes(content)
    return Path(shutil.make_archive(directory / "vectors", kind, content_directory.parent))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar"])
@pytest.mark.parametrize("content", [ROWS, BINARY], ids=["text", "binary"])
def test_single_member_archive_loads(tmp_path, kind, content):
    assert_has_vectors(fit_tokenizer(path := make_archive(tmp_path, kind, words=content)), EXPECTED)
    with pytest.raises(ValueError, match="is truncated or corrupt"):
        fit_tokenizer(path, path.read_bytes()[:60])


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_multi_member_archive_error_lists_members(tmp_path, kind):
    with pytest.raises(
        ValueError, match=r"one file; got 2(?=.*small)(?=.*large).*Extract the vector file"
    ):
        fit_tokenizer(make_archive(tmp_path, kind, small=ROWS, large=ROWS))
