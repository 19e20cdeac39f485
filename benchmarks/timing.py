"""Wall-clock time, in seconds, and memory measurement."""

from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import psutil


def time_call(function: Callable[[], object]) -> float:
    sleep(0.05)  # Lets the previous call's idle threads stop spinning.
    start = perf_counter()
    function()
    return perf_counter() - start


def time_median(function: Callable[[], object], n_repeats: int) -> float:
    return median(time_call(function) for _ in range(n_repeats))


def time_interleaved(functions: Mapping[str, Callable], n_repeats: int) -> dict[str, float]:
    """Return each function's median time. Calls alternate, so that drift affects all equally."""
    setups = {name: lambda function=function: function for name, function in functions.items()}
    return time_interleaved_with_setup(setups, n_repeats)


def time_interleaved_with_setup(
    setups: Mapping[str, Callable[[], Callable]], n_repeats: int
) -> dict[str, float]:
    """Like ``time_interleaved``, but an untimed setup returns the function for each repeat."""
    runs = [{name: time_call(setup()) for name, setup in setups.items()} for _ in range(n_repeats)]
    return {name: median(run[name] for run in runs) for name in setups}


def get_resident_megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def get_peak_megabytes() -> float:
    """Return the peak RSS (Linux only). Unlike getrusage, it excludes the parent's peak."""
    status_lines = Path("/proc/self/status").read_text().splitlines()
    (line,) = (line for line in status_lines if "VmHWM" in line)
    return int(line.split()[1]) * 1024 / 1e6
