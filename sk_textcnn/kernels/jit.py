"""Compilation of kernels (numba functions), with a disk cache that detects invalid entries."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from typing import Any

from numba import typeof, types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.serialize import dumps

from sk_textcnn.utils.parallel import hold_during_fork


def _hash_sources() -> bytes:
    sources = (file for file in files(__package__).iterdir() if file.name.endswith((".py", ".pyc")))
    contents = (file.read_bytes() for file in sorted(sources, key=lambda file: file.name))
    return hashlib.sha256(b"".join(contents)).digest()


# numba invalidates a kernel only if its own file changes, but it inlines code from the others.
_SOURCE_HASH = _hash_sources()
# Reference counting (_nrt) would dominate short loops. Other fastmath flags assume no infinities.
_OPTIONS = {"nopython": True, "error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}

hold_during_fork(global_compiler_lock)


class KernelCache(FunctionCache):
    """Raises RuntimeError if no cache directory is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksummedFiles(
            self.cache_path, self._impl.filename_base, _SOURCE_HASH
        )

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # On a full disk, for example, the kernel runs uncached.
            super().save_overload(sig, data)


class _ChecksummedFiles(IndexDataCacheFile):
    """Each entry holds its key and a checksum, since wrong machine code would crash the process."""

    def save(self, key: Any, compiled: Any) -> None:
        content = dumps({key: compiled})
        super().save(key, (_compute_checksum(content), content))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # The entry is missing, corrupt, or saved under another key.
            checksum, content = super().load(key)
            if checksum == _compute_checksum(content):
                return pickle.loads(content)[key]
        return None

    def _load_index(self) -> dict[Any, str]:
        try:
            return super()._load_index()
        except Exception:
            return {}


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(_SOURCE_HASH + content).digest()


class _LinkOnlyLibrary(JITCodeLibrary):
    """IR for callers to link, which numba would optimize and compile again at each call depth."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        _set_linkage(self._shared_module, "linkonce_odr")
        _set_linkage(self._final_module, "available_externally")  # This emits no machine code.


def _set_linkage(module: Any, linkage: str) -> None:
    for function in module.functions:
        if not function.is_declaration:
            function.linkage = linkage


class _LinkOnlyCompiler(Compiler):
    def define_pipelines(self) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), "subroutine")
        return super().define_pipelines()


class _Subroutine(CPUDispatcher):
    """A function that only kernels call."""

    def __init__(self, function: Callable[..., Any], inline: bool) -> None:
        options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": inline}
        super().__init__(function, {}, _OPTIONS | options, _LinkOnlyCompiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Share one signature among int32, int64 and, unless it is inlined, integer literals."""
        if not self.targetoptions["forceinline"]:
            args = map(types.unliteral, args)
        args = [types.int64 if type_ == types.int32 else type_ for type_ in args]
        return super().get_call_template(args, kws)


class _Kernel(CPUDispatcher):
    """An entry point for Python, cached on disk. Other kernels call it as a subroutine."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, {}, _OPTIONS | {"nogil": True, "no_cfunc_wrapper": True})
        self._subroutine = _Subroutine(function, inline=False)
        with suppress(RuntimeError):  # No directory is writable, so compile in each process.
            self._cache = KernelCache(function)

    @property
    def _numba_type_(self) -> Any:
        return self._subroutine._numba_type_


kernel: Callable[..., Callable[..., Any]] = _Kernel
inline_kernel: Callable[..., Callable[..., Any]] = partial(_Subroutine, inline=True)


def compile_for_arguments(compiled: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Return the kernel's entry point for these argument types, which skips type dispatch.

    For fifty arrays, dispatch takes several times longer than scoring a short text.
    """
    return compiled.compile(tuple(map(typeof, arguments)))
