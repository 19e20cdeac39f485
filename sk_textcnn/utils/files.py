"""Path expansion and atomic file writes."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

AnyPath = str | os.PathLike[str]

PICKLE_MAGICS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def expand_path(path: AnyPath) -> Path:
    """Expand ``~``. All readers, writers and guards use this, so they agree on the file."""
    # Not Path.expanduser, which raises for a name such as "~data.csv".
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device, or a descriptor such as /dev/stdout, even if redirected."""
    if not path.exists():
        return False
    while path.is_symlink() and not _is_descriptor(path):
        path = path.parent / path.readlink()
    return _is_descriptor(path) or not path.is_file()


def _is_descriptor(path: Path) -> bool:
    return path.parent.resolve() == Path("/dev/fd").resolve()


def check_writable(path: AnyPath) -> None:
    target = expand_path(path)
    if target.is_dir():
        raise IsADirectoryError(f"Can't write {path}: it is a directory. Pass a file name.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"Can't write {path}: permission is denied.")
    if is_stream(target):
        return
    directory = Path(os.path.realpath(target)).parent  # The temporary file is written there.
    if not directory.is_dir():
        raise FileNotFoundError(f"Can't write {path}: there is no directory {directory}.")
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"Can't write {path}: the directory {directory} is read-only.")


@contextmanager
def atomic_write(path: AnyPath, mode: str = "b", **options: Any) -> Iterator[IO[Any]]:
    """Yield a temporary file that replaces ``path`` if the block exits without an exception."""
    check_writable(path)
    target = expand_path(path)
    if is_stream(target):
        with _name_errors(path, target), target.open(f"a{mode}", **options) as file:
            yield file
        return
    target = Path(os.path.realpath(target))
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    with _name_errors(path, temporary), _unwind_on_signals(), ExitStack() as cleanup:
        cleanup.callback(temporary.unlink, missing_ok=True)
        with temporary.open(f"x{mode}", **options) as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)


@contextmanager
def _name_errors(path: AnyPath, written: Path) -> Iterator[None]:
    """Report ``path`` in an OSError that names no file, or names the file ``written``."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, str(written)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


@contextmanager
def _unwind_on_signals() -> Iterator[None]:
    """Run the block's cleanup before SIGTERM or SIGHUP terminates the process."""

    def raise_exit(number: int, frame: Any) -> None:
        on_exit.callback(signal.raise_signal, number)
        raise SystemExit(128 + number)  # The exit status of PID 1, which ignores raise_signal.

    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as on_exit, ExitStack() as handlers:
        for number in _STOP_SIGNALS:
            if is_main_thread and signal.getsignal(number) == signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, raise_exit)
        yield
