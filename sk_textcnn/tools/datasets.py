"""The bundled sample dataset."""

import csv
from importlib.resources import files


def load_sample() -> tuple[list[str], list[str]]:
    """Return 320 short texts, half English and half Chinese, and the topic of each.

    A language model wrote and labeled them. Use them to try the package, not to measure accuracy.

    Examples
    --------
    >>> texts, labels = load_sample()
    >>> len(texts), sorted(set(labels))
    (320, ['food', 'sport', 'technology', 'travel'])
    """
    with (files(__package__) / "sample.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["label"] for row in rows]
