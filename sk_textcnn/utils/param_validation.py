"""Constraints on parameter values, with a uniform error message."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

# The wording that scikit-learn's estimator checks expect.
NO_SAMPLES_MESSAGE = "Found array with 0 sample(s) while a minimum of 1 is required."


@dataclass(frozen=True)
class Constraint:
    """A description and a predicate of the allowed values. Combine alternatives with ``|``."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Constraint") -> "Constraint":
        return Constraint(
            f"{self.description} or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
        )

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.description}; got {value!r:.200}.")


def check_parameters(owner: object, constraints: Mapping[str, Constraint]) -> None:
    for name, constraint in constraints.items():
        constraint.check(name, getattr(owner, name))


def one_of(*names: str) -> Constraint:
    listed = ", ".join(map(repr, names))
    description = f"one of {listed}" if len(names) > 1 else listed
    return Constraint(description, lambda value: isinstance(value, str) and value in names)


def instance_of(description: str, *types: type) -> Constraint:
    return Constraint(description, lambda value: isinstance(value, types))


def collection_of(description: str, item: Constraint, min_size: int = 0) -> Constraint:
    return Constraint(
        description,
        lambda value: (
            isinstance(value, Collection)
            and not isinstance(value, str | bytes)
            and len(value) >= min_size
            and all(map(item.accepts, value))
        ),
    )


def number(description: str, kind: Any, predicate: Callable[[Any], bool]) -> Constraint:
    return Constraint(
        description,
        lambda value: isinstance(value, kind) and not isinstance(value, bool) and predicate(value),
    )


NONE = Constraint("None", lambda value: value is None)
AUTO = one_of("auto")
BOOLEAN = instance_of("a boolean", bool, np.bool_)
POSITIVE_INT = number("an integer of at least 1", Integral, lambda value: value >= 1)
NON_NEGATIVE_INT = number("an integer of at least 0", Integral, lambda value: value >= 0)
POSITIVE = number("a number above 0", Real, lambda value: 0 < value < math.inf)
NON_NEGATIVE = number("a number of at least 0", Real, lambda value: 0 <= value < math.inf)
RATE = number("a number from 0 up to, but not including, 1", Real, lambda value: 0 <= value < 1)
FRACTION = number("a number between 0 and 1", Real, lambda value: 0 < value < 1)
N_JOBS = number("an integer other than 0", Integral, lambda value: value != 0) | NONE
RANDOM_STATE = (
    NON_NEGATIVE_INT
    | instance_of("a NumPy generator", np.random.RandomState, np.random.Generator)
    | NONE
)


def make_generator(random_state: Any) -> np.random.Generator:
    """Return a private generator. Unlike in scikit-learn, ``None`` does not use the global one."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31 - 1)
    elif isinstance(random_state, np.random.Generator):
        random_state = random_state.integers(2**63)  # Dropout needs PCG64's 64-bit output.
    return np.random.default_rng(random_state)
