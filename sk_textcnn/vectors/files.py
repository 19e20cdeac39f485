"""Readers for word2vec and GloVe files: text or binary, optionally compressed or archived."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from sk_textcnn.vectors.sources import VectorSource

_BLOCK_SIZE = 2**20  # Bytes. The default buffer would hold only a few lines.
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_READ_ERRORS = (EOFError, OSError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)

_HEADER = re.compile(rb"\s*(\d+)\s+(\d+)\s*")  # The word count and the dimension.
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


class _VectorLocation(NamedTuple):
    line_number: int
    offset: int  # In bytes, after decompression.
    size: int


class VectorFile(VectorSource):
    """Indexes the file in one pass, then parses and caches only the requested vectors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._locations: dict[str, _VectorLocation] = {}
        self._cache: dict[str, np.ndarray] = {}
        row_count = 0
        with open_decompressed(path, _BLOCK_SIZE) as file:
            declared_count = self._read_header(file)
            scan_rows = self._scan_binary_rows if self._is_binary else self._scan_text_rows
            for word, location in scan_rows(file):
                self._locations.setdefault(word.decode(errors="replace"), location)
                row_count += 1
        if declared_count not in (None, row_count):
            raise self._make_error(1, f"header declares {declared_count} words, got {row_count}")
        if not row_count:
            raise self._make_error(1, "the file contains no vectors")
        super().__init__(list(self._locations), self.dim)

    def get_vectors(self, keys: Sequence[str]) -> np.ndarray:
        if uncached_keys := {key for key in keys if key not in self._cache}:
            with open_decompressed(self.path) as file, np.errstate(over="ignore"):
                # In file order, because seeking backward restarts decompression.
                for key in sorted(uncached_keys, key=self._locations.__getitem__):
                    self._cache[key] = self._parse_vector(file, self._locations[key])
        return np.array([self._cache[key] for key in keys], np.float32).reshape(-1, self.dim)

    def _read_header(self, file: IO[bytes]) -> int | None:
        """Detect the format, seek to the first row, and return the header's word count, if any."""
        block = file.read(_BLOCK_SIZE)
        content = block.removeprefix(codecs.BOM_UTF8).lstrip()
        first_line, _, remainder = content.partition(b"\n")
        if b"\r" in first_line.rstrip() and b"\0" not in first_line:
            raise self._make_error(1, "lines end in a bare carriage return; save with LF or CRLF")
        header = _HEADER.fullmatch(first_line)
        body = remainder if header else content
        first_row_fields = body.lstrip().partition(b"\n")[0].split()
        number_count = len(list(takewhile(_NUMBER.fullmatch, reversed(first_row_fields[1:]))))
        self.dim = int(header[2]) if header else number_count
        if not self.dim:
            raise self._make_error(
                1,
                "expected a word and its numbers (word2vec or GloVe format). For an old fastText "
                ".bin file, which has no magic number, pass the path of its .vec file, or "
                "vectors=gensim.models.fasttext.load_facebook_vectors(path)",
            )
        has_control_bytes = _CONTROL_BYTE.search(body[: 8 * self.dim])
        is_text = number_count == self.dim or (number_count > 0 and not has_control_bytes)
        self._is_binary = bool(header) and not is_text
        body_offset = len(block) - len(body)
        self._first_line_number = block.count(b"\n", 0, body_offset) + 1
        file.seek(body_offset)
        return int(header[1]) if header else None

    def _scan_text_rows(self, file: IO[bytes]) -> Iterator[tuple[bytes, _VectorLocation]]:
        line_offset = file.tell()
        for line_number, line in enumerate(file, self._first_line_number):
            if row := line.rstrip():
                word = self._parse_word(row, line_number)
                offset, size = line_offset + len(word), len(row) - len(word)
                yield word.strip(), _VectorLocation(line_number, offset, size)
            line_offset += len(line)

    def _parse_word(self, row: bytes, line_number: int) -> bytes:
        """Return the bytes that precede the last ``dim`` fields of a text row."""
        if row.count(b" ") == self.dim:
            return row[: row.index(b" ")]
        word, *numbers = row.rsplit(None, self.dim)
        if len(numbers) == self.dim - 1 and row[:1].isspace():
            return b""  # The word is whitespace, which never matches a token.
        if len(numbers) < self.dim:
            raise self._make_error(line_number, f"expected {self.dim} numbers, got {len(numbers)}")
        # A word may contain spaces ("windows 10"), but not end in a vector-like number.
        word_fields = word.split()
        ends_in_number = len(word_fields) > 1 and _NUMBER.fullmatch(word_fields[-1])
        if ends_in_number and (b"." in word_fields[-1] or b"." not in numbers[0]):
            raise self._make_error(line_number, f"expected {self.dim} numbers, got more")
        return word

    def _scan_binary_rows(self, file: IO[bytes]) -> Iterator[tuple[bytes, _VectorLocation]]:
        """Each row is a word, a space and ``dim`` little-endian float32 values."""
        vector_size = 4 * self.dim
        line_number, buffer_offset, buffer = self._first_line_number, file.tell(), b""
        while block := file.read(_BLOCK_SIZE):
            buffer += block
            row_start = 0
            while 0 <= (word_end := buffer.find(b" ", row_start + 1)) < len(buffer) - vector_size:
                vector_start = word_end + 1
                location = _VectorLocation(line_number, buffer_offset + vector_start, vector_size)
                yield buffer[row_start:word_end].strip(), location
                line_number += 1
                row_start = vector_start + vector_size
            buffer_offset += row_start
            buffer = buffer[row_start:]
        if buffer.strip():
            raise self._make_error(line_number, f"the file ends inside a vector of size {self.dim}")

    def _parse_vector(self, file: IO[bytes], location: _VectorLocation) -> np.ndarray:
        line_number, offset, size = location
        file.seek(offset)
        data = file.read(size)
        try:
            vector = np.frombuffer(data, "<f4") if self._is_binary else np.array(data.split(), "f4")
        except ValueError as error:
            raise self._make_error(line_number, str(error)) from error
        if len(vector) != self.dim:
            raise self._make_error(line_number, f"expected {self.dim} numbers, got {len(vector)}")
        if not np.isfinite(vector).all():
            raise self._make_error(line_number, "the vector contains NaN or infinity")
        return vector

    def _make_error(self, line_number: int, message: str) -> ValueError:
        return ValueError(f"{self.path}, line {line_number}: {message}.")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _DECOMPRESSORS


def check_single_member(path: Path) -> None:
    """Separate from ``open_decompressed``, because listing a tar archive reads all of it."""
    with _open_members(path) as members:
        names = [name for name, _ in members]
    if len(names) != 1:
        raise ValueError(
            f"vectors: the archive {path} must contain one file; got {len(names)}: {names!r:.300}. "
            "Extract the vector file and pass its path."
        )


@contextmanager
def open_decompressed(path: Path, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> Iterator[IO[bytes]]:
    """Open a regular file, a compressed file or the first member of an archive."""
    with _open_members(path) as members:
        _, open_member = next(members)
        with open_member() as file:
            yield io.BufferedReader(file, buffer_size)


@contextmanager
def _open_members(path: Path) -> Iterator[Iterator[tuple[str, Any]]]:
    """Yield an iterator over each member's name and a function that opens that member."""
    with path.open("rb") as raw_file:
        try:
            if not is_archive(path):
                decompress = _DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)
                yield iter([(path.name, partial(decompress, raw_file))])
            elif path.suffix.lower() == ".zip":
                with zipfile.ZipFile(raw_file) as zip_file:
                    names = filter(_is_visible_file, zip_file.namelist())
                    yield ((name, partial(zip_file.open, name)) for name in names)
            else:
                with tarfile.open(fileobj=raw_file) as tar:
                    infos = (info for info in tar if info.isfile() and _is_visible_file(info.name))
                    yield ((info.name, partial(tar.extractfile, info)) for info in infos)
        except _READ_ERRORS as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{path} is truncated or corrupt: {reason}") from error


def _is_visible_file(name: str) -> bool:
    """Exclude directories, and dotfiles such as the metadata that macOS adds to archives."""
    return not name.endswith("/") and not PurePosixPath(name).name.startswith(".")
