"""A thread pool for work that releases the GIL, and fork safety."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import count, pairwise
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, Self

import numpy as np

# In array elements processed. Below this, waking a thread costs more than it saves.
MIN_PARALLEL_COST = 500_000
MAX_SLICE_DIVISOR = 16  # A thread gets at least 1/16 of a full slice.
CGROUP = Path("/sys/fs/cgroup")

_IMPORTING_PROCESS = os.getpid()


def get_thread_count(n_jobs: int | None) -> int:
    """``None`` follows torch if it is loaded, and otherwise the limit that joblib sets for it."""
    if os.getpid() != _IMPORTING_PROCESS:
        return 1  # After a fork, torch's OpenMP deadlocks on threads that weren't copied.
    if n_jobs is not None:
        return max(n_jobs if n_jobs > 0 else _count_cores() + 1 + n_jobs, 1)
    if get_torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return min(get_torch_threads(), get_cpu_quota())
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(limit), 1) if limit.isdecimal() else _count_cores()


def _count_cores() -> int:
    return min(os.process_cpu_count() or 1, get_cpu_quota())


@cache
def get_cpu_quota() -> int:
    """Read the cgroup CPU limit as joblib does, which is not installed for serving."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # Without a limit, the quota is "max" or -1.
            content = " ".join((CGROUP / name).read_text() for name in names)
            quota, period = map(int, content.split())
            if quota > 0:
                return math.ceil(quota / period)
    return sys.maxsize


def map_slices[Result](
    function: Callable[[int, int], Result], sizes: np.ndarray, slice_size: int, n_jobs: int | None
) -> list[Result]:
    """Call ``function(start, stop)`` on row ranges whose ``sizes`` sum to about ``slice_size``."""
    ends = sizes.cumsum()
    if not len(ends) or ends[-1] <= slice_size // MAX_SLICE_DIVISOR:
        return [function(0, len(sizes))]
    n_slices = -(-ends[-1] // slice_size)
    n_threads = min(get_thread_count(n_jobs), ends[-1] * MAX_SLICE_DIVISOR // slice_size)
    n_slices += -n_slices % n_threads  # So that the threads finish together.
    boundaries = ends.searchsorted(np.arange(1, n_slices) * ends[-1] // n_slices).tolist()
    slices = list(pairwise(dict.fromkeys([0, *boundaries, len(sizes)])))
    with ThreadPool(n_threads) as pool:
        return pool.map(lambda rows: function(*rows), slices)


class ThreadPool:
    """The calling thread and its workers, which start lazily.

    A training step calls ``parallel_for`` six times, so it avoids the overhead of futures.
    """

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._n_workers = 0
        self._jobs: SimpleQueue[Any] = SimpleQueue()

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadPool, ()  # A Checkpoint may pickle the net, and threads can't be pickled.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for _ in range(self._n_workers):  # Joining them would cost a short call 5%.
            self._jobs.put(None)
        self._n_workers, self._jobs = 0, SimpleQueue()

    def parallel_for(self, cost: float, function: Callable[..., object], *arguments: Any) -> None:
        """Call ``function(*arguments, part, n_parts)`` for each part. ``cost`` sets ``n_parts``."""
        # Workers wake sequentially, so the optimal count grows as the square root of the cost.
        n_parts = min(self.size, int((2 * cost / MIN_PARALLEL_COST) ** 0.5))
        if n_parts < 2:
            function(*arguments, 0, 1)
        else:
            self._run_parts(n_parts, function, arguments)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Each thread takes the next item as soon as it is free."""
        results: list[Any] = [None] * len(items)
        indices, failed = count(), False

        def process_items(part: int, n_parts: int) -> None:
            nonlocal failed
            try:
                while not failed and (index := next(indices)) < len(items):
                    results[index] = function(items[index])
            except BaseException:
                failed = True
                raise

        self._run_parts(min(self.size, len(items)), process_items, ())
        return results

    def _run_parts(self, n_parts: int, function: Callable[..., object], arguments: Any) -> None:
        errors: SimpleQueue[Exception | None] = SimpleQueue()
        for part in range(1, n_parts):
            self._jobs.put((errors, function, (*arguments, part, n_parts)))
        while self._n_workers < n_parts - 1:
            self._n_workers += 1
            Thread(target=_run_worker, args=[self._jobs], name="sk_textcnn", daemon=True).start()
        function(*arguments, 0, n_parts)
        with suppress(Empty):
            while not self._jobs.empty():  # Run the jobs that no worker has started.
                _run_job(*self._jobs.get_nowait())
        for _ in range(1, n_parts):
            if error := errors.get():
                raise error


SERIAL_POOL = ThreadPool()


def _run_worker(jobs: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        _run_job(*job)


def _run_job(
    errors: SimpleQueue[Exception | None], function: Callable[..., object], arguments: Any
) -> None:
    try:
        function(*arguments)
    except Exception as error:  # For the caller to raise.
        errors.put(error)
    else:
        errors.put(None)


def hold_during_fork(lock: Any) -> None:
    """Make a fork wait for ``lock``, which no thread of the child process could release."""
    if hasattr(os, "register_at_fork"):  # Windows doesn't fork.
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
