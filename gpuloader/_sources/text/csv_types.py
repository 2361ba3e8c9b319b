"""The types that a CSV column can have, and the conversion of its strings to them."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

NUMBER_PATTERN = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)"
# These two apply where the decimal mark is a comma.
_THOUSANDS_SEPARATOR = r"[.'\x{2019}\pZ]"
_NUMBER_WITH_THOUSANDS = rf"[+-]?[1-9]\d{{0,2}}({_THOUSANDS_SEPARATOR}\d{{3}})+(,\d+)?"

NULL_STRINGS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N"]

# Each of these lists is in order of preference.
TIME_TYPES = [
    pa.date32(),
    pa.timestamp("us"),
    pa.timestamp("ns"),
    pa.timestamp("us", "UTC"),
    pa.timestamp("ns", "UTC"),
]
VALUE_TYPES = [pa.bool_(), pa.int64(), pa.uint64(), pa.float64(), *TIME_TYPES]
CANDIDATE_TYPES = [pa.null(), *VALUE_TYPES]


def normalize(texts: pa.ChunkedArray, decimal: str) -> pa.ChunkedArray:
    """Trim the strings, make their decimal mark a point, and turn `NULL_STRINGS` into nulls."""
    texts = pc.utf8_trim_whitespace(texts)
    if decimal != ".":
        has_thousands = full_match(texts, _NUMBER_WITH_THOUSANDS)
        if pc.any(has_thousands).as_py():
            without_separators = pc.replace_substring_regex(texts, _THOUSANDS_SEPARATOR, "")
            texts = pc.if_else(has_thousands, without_separators, texts)
        # Swap the two marks, so that a point that is left is not taken for the decimal mark.
        texts = pc.replace_substring(texts, ".", "\0")
        texts = pc.replace_substring(texts, decimal, ".")
        texts = pc.replace_substring(texts, "\0", ",")
    is_null = pc.is_in(texts, pa.array(NULL_STRINGS))
    return pc.if_else(is_null, None, texts) if pc.any(is_null).as_py() else texts


def convert(values: pa.ChunkedArray, arrow_type: pa.DataType) -> pa.ChunkedArray:
    """Cast normalized strings to a type. It raises `ArrowInvalid` if one of them does not fit."""
    if pa.types.is_null(arrow_type):
        return pa.nulls(len(values))
    if pa.types.is_integer(arrow_type):
        values = pc.ascii_ltrim(values, "+")
    return values.cast(arrow_type)


def full_match(values: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    """Return a mask of the strings that match `pattern` from start to end, ignoring case."""
    return pc.match_substring_regex(values, f"(?i)^({pattern})$")
