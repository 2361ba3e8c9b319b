"""Checks of users' arguments. Each error names the argument."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

Arguments = ParamSpec("Arguments")

# Merlin's argument names, each with the advice that its error gives.
_MERLIN_NAMES = {
    "path_or_source": "pass source",
    "engine": "leave it out",
    "cpu": "pass device='cpu' to the loader",
    "seed_fn": "pass seed",
    "global_size": "pass world_size",
    "global_rank": "pass rank",
    **dict.fromkeys(
        ["npartitions", "part_size", "part_mem_fraction", "parts_per_chunk"],
        "pass buffer_bytes to the loader",
    ),
}


def as_weights(argument: str, shares: Any) -> list[float]:
    """Return weights or fractions as floats. None may be negative, and some must be positive."""
    try:
        array = np.array(shares, np.float64)
    except (TypeError, ValueError):
        array = np.zeros(0)  # refused below
    is_valid = array.ndim == 1 and (array >= 0).all() and 0 < array.sum() < np.inf
    if not is_valid:
        raise ValueError(
            f"{argument} must be a list of numbers, none below 0 and some above, not {shares!r}"
        )
    return array.tolist()


def whole_number(argument: str, value: Any, minimum: int | None = None) -> int:
    """Return `value` as an `int`. Bools, floats and values below `minimum` are refused."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an integer, not {value!r}")
    if minimum is not None and value < minimum:
        raise ValueError(f"{argument} must be at least {minimum}, not {value}")
    return operator.index(value)


def name_list(argument: str, names: str | Iterable[str]) -> list[str]:
    """Return one column name or several as a list of distinct strings."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        listed = [names]
    elif isinstance(names, set):
        listed = sorted(names)  # a set's order would differ from one rank to the next
    else:
        listed = list(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{argument} takes column names, which are strings, not {name!r}")
    if len(set(listed)) < len(listed):
        repeated = next(name for name in listed if listed.count(name) > 1)
        raise ValueError(f"{argument} has {repeated!r} twice; each name can be used once")
    return listed


def dict_by_column(argument: str, value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Return a mapping that is keyed by column name. None becomes an empty one."""
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{argument} must be a dict by column name, not {value!r}")
    return value or {}


def one_of(argument: str, value: Any, *choices: Any) -> Any:
    """Return `value` if it is among `choices`, or else raise an error that lists them."""
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{argument} must be {', '.join(others)} or {last}, not {value!r}")
    return value


def reject_merlin_arguments(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Decorate a constructor so that Merlin's argument names raise an error with advice."""

    @wraps(function)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        for name in options:
            if name in _MERLIN_NAMES:
                raise TypeError(
                    f"{name} is an argument of Merlin's; {_MERLIN_NAMES[name]}, or import from "
                    "gpuloader.merlin, whose classes take Merlin's arguments"
                )
        function(*arguments, **options)

    return wrapper
