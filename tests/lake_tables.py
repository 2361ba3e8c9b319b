"""Rows for Delta and Iceberg tables, and commits that Spark makes but their libraries only read."""

import base64
import json
import struct
import uuid
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader import Dataset, Loader
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns

# Delta writes a UUID in Z85, which is Python's base 85 with other digits.
_BASE85 = bytes(base64.b85encode(bytes([0, 0, 0, digit]))[-1] for digit in range(85))
_Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
_BASE85_TO_Z85 = bytes.maketrans(_BASE85, _Z85)
_ROARING_MAGIC = 1681511377  # begins a deletion vector in both formats
_PUFFIN_MAGIC = b"PFA1"


def events(start, stop):
    """Return the rows with these ids. Every other column follows from the id."""
    ids = range(start, stop)
    return pa.table(
        {
            "id": ids,
            "day": pa.array([i % 3 for i in ids], pa.int32()),
            "a": [10 * i for i in ids],
            "b": [-i for i in ids],
            "items": [[i] * (i % 4) for i in ids],
            "user": [{"age": i, "tags": [{"name": f"t{i}", "rank": i + 1}]} for i in ids],
        }
    )


def assert_loads(source, expected, **options):
    """Assert that the source's rows, sorted by `id`, are those of the table `expected`."""
    schema = Dataset(source).schema
    number_kinds = "biuf"  # NumPy's codes for bools, integers and floats
    fills = {name: FILL for name, field in schema.items() if field.dtype.kind in number_kinds}
    columns = loaded_columns(Loader(Dataset(source, fill_null=fills, **options), 16))
    order = np.argsort(columns["id"])
    in_order = {name: [values[row] for row in order] for name, values in columns.items()}
    assert_same(in_order, expected_columns(expected))


def _roaring_bitmap(positions):
    from pyroaring import BitMap64

    return struct.pack("<I", _ROARING_MAGIC) + BitMap64(positions).serialize()


def _with_length_and_checksum(data):
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def delta_actions(folder, kind):
    """Return the actions of one kind, such as "add", in all of a Delta table's commits."""
    commits = sorted((folder / "_delta_log").glob("*.json"))
    actions = [json.loads(line) for path in commits for line in path.read_text().splitlines()]
    return [action[kind] for action in actions if kind in action]


def delta_commit(folder, *actions):
    """Write these actions as a Delta table's next commit."""
    version = len(list((folder / "_delta_log").glob("*.json")))
    text = "\n".join(map(json.dumps, actions))
    (folder / "_delta_log" / f"{version:020}.json").write_text(text)


def delta_protocol(*features):
    """Return the action that makes readers and writers need these features."""
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": {**versions, "readerFeatures": features, "writerFeatures": features}}


def delta_alter(folder, change, *more_actions):
    """Commit a new schema. `change` edits the list of the schema's fields in place."""
    metadata = delta_actions(folder, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    change(schema["fields"])
    metadata["schemaString"] = json.dumps(schema)
    delta_commit(folder, {"metaData": metadata}, *more_actions)


def delta_delete(folder, positions_of, *features):
    """Give each file a deletion vector of `positions_of(its number of rows)`."""
    actions = [delta_protocol("deletionVectors", *features)]
    for add in delta_actions(folder, "add"):
        positions = positions_of(json.loads(add["stats"])["numRecords"])
        vector = _write_delta_vector(folder, positions)
        actions.append({"remove": {"path": add["path"], "dataChange": True}})
        actions.append({"add": add | {"deletionVector": vector}})
    delta_commit(folder, *actions)


def _write_delta_vector(folder, positions):
    """Write a deletion vector to a file of its own, and return its descriptor."""
    name = uuid.uuid4()
    bitmap = _roaring_bitmap(positions)
    format_version = b"\1"
    content = format_version + _with_length_and_checksum(bitmap)
    (folder / f"deletion_vector_{name}.bin").write_bytes(content)
    return {
        "storageType": "u",  # the file is named by a UUID
        "pathOrInlineDv": base64.b85encode(name.bytes).translate(_BASE85_TO_Z85).decode(),
        "offset": len(format_version),
        "sizeInBytes": len(bitmap),
        "cardinality": len(positions),
    }


def iceberg_delete(table, positions_of, file_format="PARQUET", content="POSITION_DELETES"):
    """Commit a delete file for each data file, of `positions_of(its number of rows)`."""
    from pyiceberg import manifest

    files = []
    for task in table.scan().plan_files():
        data_file = task.file
        positions = positions_of(data_file.record_count)
        folder = Path(data_file.file_path.removeprefix("file://")).parent
        path = folder / f"{uuid.uuid4()}-deletes"
        if file_format == "PUFFIN":
            path.write_bytes(_puffin_file(data_file.file_path, positions))
        else:
            deletes = {"file_path": [data_file.file_path] * len(positions), "pos": positions}
            pq.write_table(pa.table(deletes), path)
        file = manifest.DataFile.from_args(
            content=manifest.DataFileContent[content],
            file_path=str(path),
            file_format=manifest.FileFormat[file_format],
            partition=data_file.partition,
            record_count=len(positions),
            file_size_in_bytes=path.stat().st_size,
        )
        files.append(file)
    iceberg_commit(table, files, manifest.ManifestContent.DELETES)


def iceberg_commit(table, files, content):
    """Add files as they are, with none of pyiceberg's checks."""
    from pyiceberg import manifest

    class Writer(manifest.ManifestWriterV2):
        def content(self):
            return content

    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as commit:
        output = commit.new_manifest_output()
        codec = "null"  # Avro's name for no compression
        with Writer(table.spec(), table.schema(), output, commit.snapshot_id, codec) as writer:
            for file in files:
                added = manifest.ManifestEntryStatus.ADDED
                writer.add(manifest.ManifestEntry.from_args(status=added, data_file=file))
        existing = commit._existing_manifests()
        commit._existing_manifests = lambda: [writer.to_manifest_file(), *existing]


def _puffin_file(data_path, positions):
    """Return the bytes of a Puffin file that holds one data file's deletion vector."""
    vector = _with_length_and_checksum(_roaring_bitmap(positions))
    blob = {
        "type": "deletion-vector-v1",
        "fields": [],
        "snapshot-id": -1,
        "sequence-number": -1,
        "offset": len(_PUFFIN_MAGIC),
        "length": len(vector),
        "properties": {"referenced-data-file": data_path},
    }
    metadata = json.dumps({"blobs": [blob]}).encode()
    flags = 0
    footer = _PUFFIN_MAGIC + metadata + struct.pack("<II", len(metadata), flags) + _PUFFIN_MAGIC
    return _PUFFIN_MAGIC + vector + footer
