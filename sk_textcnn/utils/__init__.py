"""Utilities for every layer: ragged arrays, threads, atomic writes and parameter validation."""

from dataclasses import fields
from importlib import import_module
from types import ModuleType
from typing import Any


def get_field_values(self: Any) -> dict[str, Any]:
    """A dataclass's ``__getstate__`` that omits its cached properties."""
    return {field.name: getattr(self, field.name) for field in fields(self)}


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise ImportError(
            f"This needs {package}, from the {extra!r} extra. Run: pip install {package}"
        ) from error
