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
    """A named tuple with a method."""

    factor: float

    def apply(self, values):
        return values * self.factor


class Mode(enum.Enum):
    """An enum with a method."""

    DOUBLE = 2

    def apply(self, values):
        return values * self.value


def subclass_of(base):
    """Return a subclass with a method `apply` that doubles its argument."""
    return type("Custom", (base,), {"apply": lambda self, values: values * 2})


# A key hashes each of these as a plain value, and so would miss a change to its method.
OBJECTS_WITH_METHODS = [
    Scaler(2.0),
    Mode.DOUBLE,
    np.ones(1).view(subclass_of(np.ndarray)),
    *(subclass_of(base)() for base in (int, float, str, bytes, tuple, frozenset, dict, list)),
]


def name_of_base_class(instance):
    return type(instance).__mro__[1].__name__


def map_and_cache(function, folder, **options):
    """Cache what `function` makes of the column `x`, which is [1, 2], and return the result."""
    dataset = Dataset({"x": [1.0, 2.0]}).map(function).cache(folder, **options)
    return dataset.column("x").tolist()


@pytest.mark.parametrize("helper", OBJECTS_WITH_METHODS, ids=name_of_base_class)
def test_a_subclass_of_a_plain_type_needs_a_version(tmp_path, helper):
    def scale(table):
        return {"x": helper.apply(table["x"])}

    with pytest.raises(ValueError, match=rf"{type(helper).__name__}, which scale uses.*version"):
        map_and_cache(scale, tmp_path)
    assert map_and_cache(scale, tmp_path, version="1") == [2, 4]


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
def test_a_function_that_reads_the_clock_needs_a_version(tmp_path, function):
    with pytest.raises(ValueError, match="version"):
        map_and_cache(function, tmp_path)


def test_a_fixed_date_needs_no_version(tmp_path):
    def add_ten_days(table):
        return {"x": table["x"] + np.datetime64("1970-01-11").astype(int)}

    assert map_and_cache(add_ten_days, tmp_path) == [11, 12]


def test_the_field_names_of_a_plain_named_tuple_are_in_the_key(tmp_path):
    def scale_by(settings):
        return map_and_cache(lambda table: {"x": table["x"] * settings.factor}, tmp_path)

    factor_first = collections.namedtuple("Settings", "factor shift")
    factor_last = collections.namedtuple("Settings", "shift factor")
    assert scale_by(factor_first(2, 3)) == [2, 4]
    assert scale_by(factor_last(2, 3)) == [3, 6]


def test_the_value_of_a_plain_enum_is_in_the_key(tmp_path):
    for factor in (2, 3):
        mode = enum.Enum("Mode", {"SCALE": factor}).SCALE

        def scale(table, *, mode=mode):
            return {"x": table["x"] * mode.value}

        assert map_and_cache(scale, tmp_path) == [factor, 2 * factor]
