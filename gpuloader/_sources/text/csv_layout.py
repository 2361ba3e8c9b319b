"""How a CSV file is laid out: its delimiter, its header, and where its records end."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice

from gpuloader._sources.text.blocks import TextBlock, last_line_end
from gpuloader._sources.text.csv_types import NUMBER

OPTIONS = "to gpuloader.formats.Csv"
_QUOTED = rb'"(?>[^"]++|"")*+"'
_SAMPLE_BYTES, _SAMPLE_ROWS = 1 << 16, 50


def guess_delimiter(data: bytes, usual: str, quoting: bool) -> str:
    """The one that cuts most of the first rows into equally many fields."""

    def merit(delimiter: str) -> tuple[int, bool, int]:
        text = io.StringIO(data[:_SAMPLE_BYTES].decode(errors="replace"), newline="")
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            rows = csv.reader(text, delimiter=delimiter, quotechar='"' if quoting else None)
            widths.update(islice((len(row) for row in rows if any(row)), _SAMPLE_ROWS))
        cut = ((count, width) for width, count in widths.items() if width > 1)
        count, width = max(cut, default=(0, 0))
        is_likely = 2 * count >= widths.total() and count
        return (count, delimiter == usual == "\t", width) if is_likely else (0, False, 0)

    return max([usual, ",", ";", "\t", "|"], key=merit)


def record_end(block: TextBlock, delimiter: str, only_first: bool = False) -> int:
    """A quote opens a field only at its start, so counting quotes would not do."""
    ends = re.escape(delimiter.encode()) + rb"\r\n"
    fields = rb'(?>[^"\r\n]++|(?<=[^%b])"|%b(?=[%b]))*+' % (ends, _QUOTED, ends)
    if not only_first and b'"' not in block.data:
        return last_line_end(block)
    records = rb"(?>%b(?:\r?\n|\r(?!\Z)))%b" % (fields, b"?" if only_first else b"*+")
    stop = _length(records, block.data)
    if not stop and _length(rb"%b%b[^%b]" % (fields, _QUOTED, ends), block.data):
        raise block.error(
            stop,
            "a quote is left open, or text follows a closing one; double the quotes inside "
            f"quoted fields, or if quotes are plain text pass quoting=False {OPTIONS}",
        )
    return stop


def header_names(block: TextBlock, fields: list[str]) -> list[str]:
    """A column with no name gets an empty one."""
    names = [field.strip() for field in fields]
    named = list(filter(None, names))
    if len(names) > 1 and named == names[:1]:
        raise block.error(0, f"{names[0]!r} looks like a title; pass skip_rows= {OPTIONS}")
    is_counted = len(named) > 1 and named == list(map(str, range(len(named))))  # as by pandas
    if all(re.fullmatch(NUMBER, name) for name in named) and not is_counted:
        raise block.error(0, f"it has numbers where a header should be; pass names= {OPTIONS}")
    for name, count in Counter(named).items():
        if count > 1:
            raise block.error(
                0,
                f"{count} columns are called {name!r}; rename one, or pass names= and "
                f"skip_rows= {OPTIONS}",
            )
    return names


def empty_rows_end(data: bytes) -> int:
    return _length(rb'(?>(?:[ \t,;|]|"")*+(?:\r\n?|\n))*+', data)


def _length(pattern: bytes, data: bytes) -> int:
    return match.end() if (match := re.match(pattern, data)) else 0
