"""What a function depends on is in a cache's key, or else a version is asked for."""

import collections
import datetime
import enum
import time
from typing import NamedTuple

import numpy as np
import pytest

from gpuloader import Dataset


class Scaler(NamedTuple):
    factor: float

    def apply(self, values):
        return values * self.factor


class Mode(enum.Enum):
    DOUBLE = 2

    def apply(self, values):
        return values * self.value


def subclass_of(base, *arguments):
    return type("Custom", (base,), {"apply": lambda self, values: values * 2})(*arguments)


HIDING = [Scaler(2.0), Mode.DOUBLE, np.ones(1).view(type(subclass_of(np.ndarray, 1)))]
HIDING += [subclass_of(base) for base in (int, float, str, bytes, tuple, frozenset, dict, list)]


def cached(function, folder, **options):
    return Dataset({"x": [1.0, 2.0]}).map(function).cache(folder, **options).column("x").tolist()


@pytest.mark.parametrize("helper", HIDING, ids=lambda helper: type(helper).__mro__[1].__name__)
def test_a_subclass_of_a_plain_type_needs_a_version(tmp_path, helper):
    def scale(table):
        return {"x": helper.apply(table["x"])}

    with pytest.raises(ValueError, match=rf"{type(helper).__name__}, which scale uses.*version"):
        cached(scale, tmp_path)
    assert cached(scale, tmp_path, version="1") == [2, 4]


@pytest.mark.parametrize(
    "function",
    [
        lambda table: {"x": table["x"] + time.time()},
        lambda table: {"x": table["x"] + datetime.date.today().year},
        lambda table: {"x": table["x"] + np.datetime64("now").astype(int)},
        lambda table: {"x": table["x"] + np.array(["today"], "datetime64[D]").astype(int)},
        lambda table: {"x": table["x"] + np.array("NOW", "M8[s]").astype(int)},
    ],
)
def test_a_call_for_the_time_needs_a_version(tmp_path, function):
    with pytest.raises(ValueError, match="version"):
        cached(function, tmp_path)


def test_a_fixed_date_needs_none(tmp_path):
    def since(table):
        return {"x": table["x"] + np.datetime64("1970-01-11").astype(int)}

    assert cached(since, tmp_path) == [11, 12]


def test_the_names_in_a_plain_named_tuple_count(tmp_path):
    def scaled_by(settings):
        return cached(lambda table: {"x": table["x"] * settings.factor}, tmp_path)

    assert scaled_by(collections.namedtuple("Settings", "factor shift")(2, 3)) == [2, 4]
    assert scaled_by(collections.namedtuple("Settings", "shift factor")(2, 3)) == [3, 6]


def test_the_value_of_a_plain_enum_counts(tmp_path):
    for factor in (2, 3):
        mode = enum.Enum("Mode", {"SCALE": factor}).SCALE
        result = cached(lambda table, *, mode=mode: {"x": table["x"] * mode.value}, tmp_path)
        assert result == [factor, 2 * factor]
