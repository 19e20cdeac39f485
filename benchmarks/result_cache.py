"""A JSON Lines cache of results, so that an interrupted benchmark can resume."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

RESULTS_DIRECTORY = Path(__file__).with_name("results")


def get_or_compute(cache_path: Path, key: dict[str, Any], compute: Callable[[], dict]) -> dict:
    """Return ``key`` merged with its result, calling ``compute`` only on a cache miss."""
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    with cache_path.open("a+", encoding="utf-8") as file:
        file.seek(0)
        for entry in map(json.loads, file):
            if key.items() <= entry.items():
                return entry
        entry = key | compute()
        print(json.dumps(entry), file=file)
    return entry
