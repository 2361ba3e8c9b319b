"""Helpers that many tests share: random tables, batches as Python rows, and other processes."""

import itertools
import json
import os
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader import Loader, Source

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
ARROW_VERSION = int(pa.__version__.partition(".")[0])
# Earlier versions can neither write nor read a null in the place of a fixed-size list.
ARROW_TAKES_NULL_FIXED_LISTS = ARROW_VERSION >= 27
NUMBERS = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NUMBERS += ["float16", "float32", "float64"]


def random_numbers(rng, dtype, count):
    if dtype == "bool":
        return rng.random(count) < 0.5
    if dtype.startswith("float"):
        return rng.normal(size=count).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype, endpoint=True)


def random_column(rng, rows, dtype, kind):
    """Return a random array. `kind` has its levels from the outside: "list", "large" or a size."""
    if not kind:
        return pa.array(random_numbers(rng, dtype, rows))
    if isinstance(kind[0], int):
        items = random_column(rng, rows * kind[0], dtype, kind[1:])
        return pa.FixedSizeListArray.from_arrays(items, kind[0])
    length_limit = rng.choice([1, 3, 6, 40])
    offsets = np.cumsum([0, *rng.integers(0, length_limit, rows)])
    items = random_column(rng, offsets[-1], dtype, kind[1:])
    list_class = pa.ListArray if kind[0] == "list" else pa.LargeListArray
    return list_class.from_arrays(offsets, items)


def random_table(rng, rows, columns=6):
    """Return a table with an `id` that counts the rows, and columns of random kinds."""
    kinds = [(), (), (), ("list",), ("list",), ("large",), (3,), (2, 2), ("list", 2)]
    table = {"id": np.arange(rows)}
    for index in range(columns):
        kind = kinds[rng.integers(len(kinds))]
        table[f"c{index}"] = random_column(rng, rows, str(rng.choice(NUMBERS)), kind)
    return pa.table(table)


def write_randomly(rng, table, folder):
    """Write a table as files and row groups of random sizes, empty ones too."""

    def cut(table, max_parts):
        cuts = sorted(rng.integers(0, len(table) + 1, rng.integers(max_parts)))
        return [table[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(table)])]

    for index, part in enumerate(cut(table, 4)):
        with pq.ParquetWriter(folder / f"part-{index}.parquet", table.schema) as writer:
            for group in [*cut(part, 6), part[:0]]:
                writer.write_table(group)
    return folder


def skip_unless_arrow_takes_null_fixed_lists(*arrays):
    """Skip the test on an old pyarrow. If arrays are given, only if one has such a null."""
    is_needed = not arrays or any(
        pa.types.is_fixed_size_list(array.type) and array.null_count for array in arrays
    )
    if is_needed and not ARROW_TAKES_NULL_FIXED_LISTS:
        import pytest

        pytest.skip("this pyarrow cannot store a null fixed-size list in Parquet")


def write(path, columns, **options):
    """Write a Parquet file, and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    if table.columns:
        skip_unless_arrow_takes_null_fixed_lists(*table.columns)
    pq.write_table(table, path, **options)
    return path


def rows_of(batches):
    """Return the rows of all the batches in the form that `to_pylist` gives."""
    rows = []
    for batch in batches:
        columns = [column.tolist() for column in batch.values()]
        assert {len(column) for column in columns} == {batch.num_rows}
        rows += [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    return rows


def column_of(batches, name="id"):
    return [value for batch in batches for value in batch[name].tolist()]


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gpuloader"]


def python_command(*arguments, **environment):
    """Return the keywords for `subprocess` that run Python on this checkout."""
    return {
        "args": [sys.executable, *map(str, arguments)],
        "env": {**os.environ, "PYTHONPATH": str(ROOT), **environment},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }


def run_python(*arguments, **environment):
    return subprocess.run(**python_command(*arguments, **environment), timeout=240)


def run_script(code, *arguments, **environment):
    return run_python("-c", textwrap.dedent(code), *arguments, **environment)


def run_together(code, arguments_by_process):
    """Run code in several processes at once, and return what each prints. All must succeed."""
    code = textwrap.dedent(code)
    commands = [python_command("-c", code, *arguments) for arguments in arguments_by_process]
    processes = [subprocess.Popen(**command) for command in commands]
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [printed for printed, _ in outputs]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


# A process aborts if one of gloo's threads lets go of a tensor while Python shuts down. Destroying
# the group does not always end those threads, so the process leaves without a shutdown.
_LEAVE_THE_GROUP = """
import os, sys, torch.distributed

if torch.distributed.is_initialized():
    torch.distributed.barrier()
sys.stdout.flush()
sys.stderr.flush()
os._exit(0)
"""


def torchrun(processes, folder, script, *arguments):
    """Run a script under torchrun, on loopback. `script` is code, or the path of a file."""
    if isinstance(script, str):
        (folder / "script.py").write_text(textwrap.dedent(script) + _LEAVE_THE_GROUP)
        script = folder / "script.py"
    flags = [
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    return run_python("-m", "torch.distributed.run", *flags, script, *arguments, **loopback)


def check_ranks_and_resume(dataset, expected, name="id", batch_size=7, **settings):
    """Check that three ranks get every row once in equal steps, and that a resume loses none.

    `expected` has the values of the column `name`, in the dataset's order.
    """

    def make_loader(rank, world_size, state=None, size=batch_size):
        loader = Loader(dataset, size, rank=rank, world_size=world_size, **settings)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    shards = [list(make_loader(rank, 3)) for rank in range(3)]
    assert {len(shard) for shard in shards} == {len(make_loader(0, 3))}
    found = column_of(itertools.chain(*shards), name)
    assert sorted(found) == sorted(expected)
    if not settings.get("shuffle"):
        assert found == expected

    # With the same sizes, a resume from halfway gives exactly the remaining rows.
    steps = len(shards[0]) // 2
    loader = make_loader(1, 3)
    list(itertools.islice(loader, steps))
    state = loader.state_dict()
    resumed = make_loader(1, 3, state)
    assert repr(rows_of(resumed)) == repr(rows_of(shards[1][steps:]))  # by repr, for NaN

    # With other sizes, it still completes the epoch.
    before = [shard[:steps] for shard in shards]
    after = [list(make_loader(rank, 2, state, batch_size + 2)) for rank in range(2)]
    assert len(after[0]) == len(after[1])
    assert sorted(column_of(itertools.chain(*before, *after), name)) == sorted(expected)


class Counting(Source):
    """A source whose `id` counts the rows. `reads` has the arguments of each call to `read`."""

    schema = pa.schema({"id": pa.int64(), "twice": pa.int64()})

    def __init__(self, partitions=10, rows=100):
        self.partition_rows = [rows] * partitions
        self.reads = []

    def read(self, partition, columns):
        self.reads.append((partition, columns))
        ids = np.arange(self.partition_rows[0]) + partition * self.partition_rows[0]
        return pa.table({"id": ids, "twice": 2 * ids})


def local_cluster():
    """Return the client of a new Dask cluster on loopback."""
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=2, threads_per_worker=1, **options)
