"""Checks of users' arguments. Each error names the argument."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def shares_of(argument: str, shares: Any) -> list[float]:
    try:
        array = np.array(shares, np.float64)
    except (TypeError, ValueError):
        array = np.zeros(0)
    if array.ndim != 1 or not ((array >= 0).all() and 0 < array.sum() < np.inf):
        raise ValueError(
            f"{argument} must be a list of numbers, none below 0 and some above, not {shares!r}"
        )
    return array.tolist()


def whole_number(argument: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an integer, not {value!r}")
    if minimum is not None and value < minimum:
        raise ValueError(f"{argument} must be at least {minimum}, not {value}")
    return operator.index(value)


def name_list(argument: str, names: str | Iterable[str]) -> list[str]:
    # Sets are sorted: their own order would differ from one rank to the next.
    names = (
        [names] if isinstance(names, str) else sorted(names) if isinstance(names, set) else names
    )
    listed = list(names) if isinstance(names, Iterable) else [names]
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{argument} takes column names, which are strings, not {name!r}")
    if len(set(listed)) < len(listed):
        repeated = next(name for name in listed if listed.count(name) > 1)
        raise ValueError(f"{argument} has {repeated!r} twice; each name can be used once")
    return listed


def by_name(argument: str, value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{argument} must be a dict by column name, not {value!r}")
    return value or {}


def one_of(argument: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{argument} must be {', '.join(others)} or {last}, not {value!r}")
    return value
