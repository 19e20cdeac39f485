import errno
import shutil
from pathlib import Path

import numba
import numpy as np
import pytest

import sk_textcnn
from sk_textcnn.kernels.jit import kernel

PRINT_CACHE_HITS = """
    import numpy as np
    from sk_textcnn.kernels import hash_table
    from sk_textcnn.utils.ragged import Ragged
    rows, hashes = Ragged.from_rows([[1], [2], [1]]), np.zeros(3, np.uint64)
    hash_table.hash_rows(rows.values, rows.offsets, hashes)
    assert hash_table.factorize(hashes)[1].tolist() == [0, 1, 0]
    kernels = hash_table.hash_rows, hash_table._assign_codes
    print(sum(kernel.stats.cache_hits.total() for kernel in kernels))
"""


@pytest.fixture
def kernel_directory(tmp_path):
    """The kernels directory in a copy of the package, which ``run_python`` imports."""
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(
        Path(sk_textcnn.__file__).parent, tmp_path / "sk_textcnn", ignore=ignored
    )
    return copy / "kernels"


@pytest.fixture
def count_cache_hits(run_python, tmp_path, kernel_directory):
    return lambda: int(run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path / "cache")))


def test_change_to_any_kernel_file_recompiles_all_kernels(kernel_directory, count_cache_hits):
    assert (count_cache_hits(), count_cache_hits()) == (0, 2)
    with (kernel_directory / "simd.py").open("a") as file:
        file.write("UNUSED = 1\n")
    assert count_cache_hits() == 0


def test_corrupt_cache_is_recompiled(count_cache_hits, tmp_path):
    def zero_middle_bytes(content):
        return content[:1000] + bytes(1000) + content[2000:]

    count_cache_hits()
    for pattern, corrupt in [("*.nbi", lambda content: b""), ("*.nbc", zero_middle_bytes)]:
        for file in (tmp_path / "cache").rglob(pattern):
            file.write_bytes(corrupt(file.read_bytes()))
        assert count_cache_hits() == 0
    assert count_cache_hits() == 2


def double_value(value):
    return 2 * value


def raise_disk_full(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("failing_function", ["tempfile.TemporaryFile", "os.replace"])
def test_kernel_runs_uncached_on_full_disk(cache_directory, monkeypatch, failing_function):
    compiled = kernel(double_value)
    monkeypatch.setattr(failing_function, raise_disk_full)
    assert compiled(2) == 4
    assert not list(cache_directory.rglob("*.nb*"))


def test_entry_of_another_signature_is_not_loaded(cache_directory, monkeypatch):
    assert kernel(double_value)(2) == 4
    (index_path,) = cache_directory.rglob("*.nbi")
    index_path.write_bytes(b"")
    # The new index maps the float signature to the data file that holds the integer signature.
    with monkeypatch.context() as patch:
        patch.setattr("numba.core.caching.IndexDataCacheFile._save_data", raise_disk_full)
        assert kernel(double_value)(0.25) == 0.5
    recompiled = kernel(double_value)
    assert recompiled(0.25) == 0.5
    assert recompiled.stats.cache_hits.total() == 0
    cached = kernel(double_value)
    assert cached(0.25) == 0.5
    assert cached.stats.cache_hits.total() == 1


def test_callee_is_compiled_once_and_without_an_entry_point(cache_directory):
    callee = kernel(double_value)
    assert kernel(lambda value: callee(value) + callee(np.int32(value)) + callee(1))(5) == 22
    assert callee.signatures == []
    assert callee._subroutine.signatures == [(numba.int64,)]
    (result,) = callee._subroutine.overloads.values()
    assert result.library.get_pointer_to_function(result.fndesc.llvm_func_name) == 0
