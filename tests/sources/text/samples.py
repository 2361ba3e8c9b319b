"""Sample rows, and functions that save them in each format and load them back."""

import csv
import gzip
import io
import json

import pyarrow as pa

from gpuloader import Dataset, Loader
from tests.helpers import rows_of

WORDS = ["plain", "a,b;c", 'say "hi"', "two\nlines", "\n", '"\n"', "naïve 東京", "", " pad ", "NA"]
ROWS = [
    {"id": i, "price": i / 4, "note": WORDS[i % len(WORDS)], "ok": i % 3 == 0} for i in range(120)
]
# A file name for each format that `save_rows` writes.
NAMES = ["a.csv", "a.csv.gz", "a.tsv", "a.jsonl", "a.ndjson.gz", "a.feather", "a.arrow"]

# Rows with nothing unusual, to which a test adds one fault.
PAIRS = [{"a": 1, "b": 2}] * 200
PAIRS_CSV = "a,b\n" + "1,2\n" * 200
PAIRS_JSON = '{"a": 1, "b": 2}\n' * 200


def as_csv(rows=ROWS, lineterminator="\n", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator=lineterminator, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_json(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def quote(text):
    """Return the text as a quoted CSV field."""
    return '"' + text.replace('"', '""') + '"'


def save(path, data):
    """Write text or bytes, gzipped if the name says so, and return the path."""
    if isinstance(data, str):
        data = data.encode()
    if path.suffix == ".gz":
        data = gzip.compress(data)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def save_rows(path, rows=ROWS):
    """Write rows in the format that the name says, and return the path."""
    if path.suffix in (".feather", ".arrow"):
        table = pa.Table.from_pylist(rows)
        open_writer = pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with open_writer(path, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=7)
        return path
    if "json" in path.name:
        return save(path, as_json(rows))
    delimiter = "\t" if ".tsv" in path.name else ","
    return save(path, as_csv(rows, delimiter=delimiter))


def load_rows(source, **options):
    """Return all the rows of a source, as dicts."""
    return rows_of(Loader(Dataset(source, **options), 50))
