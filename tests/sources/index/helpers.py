"""Files to index, and the comparison of a dataset that has an index with one that has none."""

import gzip
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather

from gpuloader import Dataset, Loader
from gpuloader._sources.parquet.footer_cache import FOOTER_CACHE
from tests.helpers import rows_of, write

ID = pc.field("id")
DAY = pc.field("day")


def traits_of(dataset):
    """Return all that an index must leave as it is."""
    loader = Loader(dataset, 4, shuffle=True, seed=3, buffer_bytes=4000)
    return {
        "schema": [vars(field) for field in dataset.schema.values()],
        "targets": dataset.targets,
        "weights": dataset._reader.partition_bytes.tolist(),
        "state": loader.state_dict(),
        "rows": repr(rows_of(loader)),
    }


def assert_alike(source, index, caches, **options):
    """Assert that the index changes no trait and no cache key, and return the dataset that has it.

    `caches` is a scratch folder.
    """
    plain = Dataset(source, **options)
    indexed = Dataset(source, index=index, **options)
    FOOTER_CACHE.clear()
    assert traits_of(pickle.loads(pickle.dumps(indexed))) == traits_of(plain)
    shutil.rmtree(caches, ignore_errors=True)
    plain.cache(caches)
    indexed.cache(caches)
    assert len(os.listdir(caches)) == 1
    return indexed


def members_of(index):
    """Return the content of each file in an index, which is a ZIP archive."""
    with zipfile.ZipFile(index) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_day(folder, day):
    """Write a Hive partition of 20 rows in Parquet. The types drift, and one column comes late."""
    ids = np.arange(20 * day, 20 * day + 20)
    columns = {
        "id": ids.astype("i4" if day % 2 else "i8"),
        "items": [[row, row] for row in ids.tolist()],
        "word": [None] * 20 if day == 1 else [f"w{row % 3}" for row in ids],
    }
    if day > 1:
        columns["late"] = ids / 2
    return write(folder / f"day={day}" / "part.parquet", columns, row_group_size=6)


def write_days_as(folder, suffix):
    """Write the ids 0 to 49 as three Hive partitions of CSV, JSON Lines, text or Arrow IPC.

    The first lacks the column `late`, the second is empty, and the last, if text, is compressed.
    """
    for day, ids in enumerate([range(30), range(0), range(30, 50)]):
        path = folder / f"day={day}" / f"part.{suffix}"
        path.parent.mkdir(parents=True)
        columns = {"id": list(ids), "code": [str(i % 4) for i in ids]}
        if day > 0:
            columns["late"] = [i / 2 for i in ids]
        if suffix == "arrow":
            table = pa.table(columns if ids else {"id": pa.array([], "i8")})
            pyarrow.feather.write_feather(table, path, chunksize=8)
        else:
            lines = _lines_of(pa.table(columns), suffix)
            data = "".join(f"{line}\n" for line in lines).encode()
            path.write_bytes(gzip.compress(data) if day == 2 else data)
    return folder


def _lines_of(table, suffix):
    rows = table.to_pylist()
    if suffix == "csv":
        header = ",".join(table.column_names)
        return [header, *(",".join(map(str, row.values())) for row in rows)]
    if suffix == "jsonl":
        return [json.dumps(row | {"long": 2**63 + 1, "a": {"b": [1]}}) for row in rows]
    return [str(row["id"]) for row in rows]
