"""Which type a column of text spells. It is one that holds every value of every file."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._base.errors import DataError

NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)"
# With a decimal comma or separators of thousands, where 1,234 can be read in two ways.
_LOCAL_NUMBER = r"[+-]?(\d+,\d+(e[+-]?\d+)?|\d{1,3}([,.'\x{2019}\pZ]\d{3})+([,.]\d+)?)"
_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N"]
_TIMES = [pa.date32()] + [pa.timestamp(u, zone) for zone in (None, "UTC") for u in ("us", "ns")]
_TYPES = [pa.null(), pa.bool_(), pa.int64(), pa.uint64(), pa.float64(), *_TIMES]  # best first


class Evidence(NamedTuple):
    """Of a column in one block. `local` and `other` are examples of what is no plain number."""

    fits: frozenset[pa.DataType]
    values: int
    numbers: int = 0
    local: str | None = None
    other: str | None = None


def cleaned(texts: pa.ChunkedArray, decimal: str) -> pa.ChunkedArray:
    """Without padding, with nulls for what stands for them, and with a decimal point."""
    texts = pc.utf8_trim_whitespace(texts)
    if decimal != ".":  # swapped, so that a separator of thousands is not taken for a point
        for old, new in ((".", "\0"), (decimal, "."), ("\0", ",")):
            texts = pc.replace_substring(texts, old, new)
    is_null = pc.is_in(texts, pa.array(_NULLS))
    return pc.if_else(is_null, None, texts) if pc.any(is_null).as_py() else texts


def converted(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if pa.types.is_null(kind):
        return pa.nulls(len(values))
    return (pc.ascii_ltrim(values, "+") if pa.types.is_integer(kind) else values).cast(kind)


def evidence_of(texts: pa.ChunkedArray, clean: pa.ChunkedArray) -> Evidence:
    values = clean.drop_null()
    if not len(values):
        is_empty = pc.all(_matches(texts, r"\s*")).as_py()
        return Evidence(frozenset(_TYPES if is_empty else _TYPES[1:]), 0)
    is_number = _matches(clean, NUMBER)
    if (numbers := pc.sum(is_number).as_py()) == len(values):
        return Evidence(frozenset(_number_types(values)), numbers, numbers)
    is_local = pc.and_not(_matches(clean, _LOCAL_NUMBER), is_number)
    is_other = pc.invert(pc.or_(is_number, is_local))
    local, other = (
        next(iter(texts.filter(each)[:1].to_pylist()), None) for each in (is_local, is_other)
    )
    fits = []
    if pc.all(_matches(values, "true|false")).as_py():
        fits = [pa.bool_()]
    elif pc.all(_matches(values, r"\d{4}-\d\d-\d\d.*")).as_py():
        fits = [kind for kind in _TIMES if _holds(kind, values)]
    return Evidence(frozenset(fits), len(values), numbers, local, other)


def merged_evidence(found: list[tuple[str, Evidence]]) -> dict[str, Any]:
    """Of a whole column, in JSON's types. `found` has each block's file and evidence."""
    fits = frozenset(_TYPES).intersection(*{each.fits for _, each in found})
    return {
        "fits": [str(kind) for kind in _TYPES if kind in fits],
        "values": sum(each.values for _, each in found),
        "numbers": sum(each.numbers for _, each in found),
        "local": next(([file, each.local] for file, each in found if each.local), None),
        "other": next(([file, each.other] for file, each in found if each.other), None),
    }


def settled_type(name: str, merged: dict[str, Any], is_cast: bool) -> pa.DataType:
    """What may be numbers is not quietly text."""
    fits, values = [kind for kind in _TYPES if str(kind) in merged["fits"]], merged["values"]
    if fits and (values or pa.null() in fits):
        return fits[0]
    as_text = f"keep it as text with dtypes={{{name!r}: str}}"
    local, other = (
        example and f"{example[0]}: column {name!r} has {example[1]!r}"
        for example in (merged["local"], merged["other"])
    )
    if local and not other:
        raise DataError(
            f"{local}, with a decimal comma or a separator of thousands; name the decimal mark "
            f"with gpuloader.formats.Csv(..., decimal=), remove the separators, or {as_text}"
        )
    if other and not is_cast and 2 * merged["numbers"] >= values:
        warnings.warn(
            f"{other} among its numbers, so all of it is text; correct that, or {as_text}",
            stacklevel=1,
        )
    return pa.string()


def _number_types(values: pa.ChunkedArray) -> list[pa.DataType]:
    if pc.any(_matches(values, r"[+-]?0\d.*")).as_py():  # a code, whose zeros matter
        return []
    is_whole = _matches(values, r"[+-]?\d+")
    kinds = [pa.int64(), pa.uint64()] if pc.all(is_whole).as_py() else []
    kinds = [kind for kind in kinds if _holds(kind, values)]
    sizes = pc.abs(values.cast(pa.float64()))
    rounds = pc.and_(is_whole, pc.greater_equal(sizes, 2.0**53))
    overflows = pc.any(_matches(values.filter(pc.is_inf(sizes)), r".*\d")).as_py()
    return kinds if overflows or pc.any(rounds).as_py() else [*kinds, pa.float64()]


def _holds(kind: pa.DataType, values: pa.ChunkedArray) -> bool:
    with suppress(pa.ArrowInvalid):
        converted(values[:64], kind)  # a cast that fails is slow, and goes on to the end
        converted(values, kind)
        return True
    return False


def _matches(values: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(values, f"(?i)^({pattern})$")
