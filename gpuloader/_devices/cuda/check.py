"""A self-test that a GPU must pass before its first use: it must match the reference."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpuloader._devices.base import Grids, ShufflingBackend, StagedT, WindowT, Workload
from gpuloader._devices.cuda.device import CudaDevice
from gpuloader._devices.reference import ReferenceBackend
from gpuloader._plan import Permutation
from gpuloader._plan.random import derive_keys
from gpuloader._table import Ragged, TensorTable

_ROWS = 300
_MAX_LIST_LENGTH = 12


@functools.cache
def check_kernels(ordinal: int) -> None:
    """Raise an error if the CUDA backend and the reference differ on a small table."""
    piece = _test_table()
    workload = Workload(buffer_bytes=1 << 24, data_bytes=piece.nbytes)
    device = CudaDevice(ordinal, piece.schema, workload)
    with device.reading():
        uploaded = device.upload(piece)
    with device.filling():
        found = _run_every_method(device.backend, uploaded)
    device.close()
    if found != _run_every_method(ReferenceBackend(np), piece):
        raise RuntimeError(
            f"gpuloader's kernels give wrong results on cuda:{ordinal}; pass device='cpu', "
            "and report this with the output of `gpuloader doctor`"
        )


def _test_table() -> TensorTable:
    """Return dense columns and uneven lists, in a dtype of each width."""
    lengths = [(row % 7) * (row % 3) for row in range(_ROWS)]  # up to `_MAX_LIST_LENGTH`
    offsets = np.cumsum([0, *lengths])
    pairs = np.arange(2 * offsets[-1]).reshape(-1, 2)
    columns: dict[str, Any] = {}
    for dtype in ("u1", "i2", "f4", "i8"):
        columns[dtype] = pairs[:_ROWS].astype(dtype)
        columns[f"{dtype} lists"] = Ragged(pairs.astype(dtype), offsets)
    return TensorTable(columns)


def _run_every_method(backend: ShufflingBackend[StagedT, WindowT], piece: TensorTable) -> list[Any]:
    """Return the results of all the backend's methods, as Python lists."""
    skip = 9
    window_rows = 2 * _ROWS - skip
    staged = backend.stage(piece)
    window = backend.join([staged, staged], skip)
    permutation = Permutation(window_rows, derive_keys("check"))
    shuffled = backend.gather(window, permutation, start=5, rows=500)
    listed = backend.gather(window, np.array([7, window_rows - 1, 0], np.uint32), start=1, rows=2)
    in_order = backend.concatenate([piece, piece], start=_ROWS - 10, rows=20)

    # The shuffled rows are cut into three batches, whose grids have gaps between them.
    borders = np.array([0, 1, 200, 500])
    widths = np.full(3, _MAX_LIST_LENGTH)
    starts = np.array([0, 64, 2560, 6400])
    lists = [column for column in shuffled.values() if isinstance(column, Ragged)]
    restarted = backend.restart_offsets([column.offsets for column in lists], borders)
    grids = [
        Grids(column, widths, starts, is_left=index % 2 == 1, value=index)
        for index, column in enumerate(lists)
    ]
    arrays = [
        *shuffled.to_dict().values(),
        *listed.to_dict().values(),
        *in_order.to_dict().values(),
        *(column.offsets for column in restarted),
        *backend.pad(grids, borders),
        backend.concatenate_arrays([lists[0].offsets[3:], lists[1].offsets[:5]]),
    ]
    summaries = [(column.items, column.shortest, column.longest) for column in restarted]
    return [[array.tolist() for array in arrays], summaries]
