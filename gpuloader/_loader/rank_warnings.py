"""Warns of ranks that would repeat or miss rows, though each works as it was told to."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gpuloader._loader.ranks import torch_ranks

# The variable that counts a launcher's tasks, and the one that numbers them.
_TASK_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "SLURM_NTASKS": "SLURM_PROCID",
}
_loaders_compared: Counter[str] = Counter()
_has_inherited_store = False


def warn_of_unsharded_tasks() -> None:
    """Warns if MPI or Slurm has started several tasks that each take every row.

    The tasks may be separate runs, such as those of a sweep, so we do not shard by them.
    """
    for size_variable, rank_variable in _TASK_VARIABLES.items():
        tasks = os.environ.get(size_variable, "")
        if tasks.isdecimal() and int(tasks) > 1 and rank_variable in os.environ:
            warnings.warn(
                f"{size_variable} shows {tasks} tasks, but they form no process group, so each "
                "takes every row; to share the rows out, pass rank and world_size from "
                f"{rank_variable} and {size_variable}, or else pass world_size=1",
                stacklevel=1,
            )
            return


def warn_if_ranks_differ(identity: Mapping[str, Any]) -> None:
    """Warns if a loader differs from that of the first rank to get here.

    The ranks compare notes through torch's key-value store. Loaders are matched by their columns,
    and then by the order in which they start.
    """
    if _has_inherited_store:
        return
    names = ["rows", "data", "shuffle", "drop_last"]
    if identity["shuffle"]:
        names += ["seed", "buffer_bytes", "bucketing"]
    settings = {name: identity[name] for name in names}
    columns = identity["columns"]
    _loaders_compared[columns] += 1
    # torchrun keeps its store when it restarts the ranks.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"gpuloader/{attempt}/{columns}/{_loaders_compared[columns]}"
    try:
        store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        # This stores our settings only if the key is still empty, and returns what it has.
        first_settings = json.loads(store.compare_set(key, "", json.dumps(settings)))
    except (RuntimeError, AttributeError):
        return  # the rank that kept the store has finished, or this kind of store cannot compare

    differences = []
    for name, here in settings.items():
        there = first_settings.get(name, here)
        if there == here:
            continue
        if name == "data":
            differences.append("the data differs")
        else:
            differences.append(f"{name} is {here!r} here and {there!r} there")
    if differences:
        warnings.warn(
            f"this rank's loader is unlike another rank's ({'; '.join(differences)}), so together "
            "they will repeat some rows and miss others. Give every rank the same seed and data: "
            "the loader shares the rows out. If each rank has data of its own, pass world_size=1",
            stacklevel=1,
        )


def _note_fork() -> None:
    """Keeps a forked child from using its parent's connection to the store."""
    global _has_inherited_store
    _has_inherited_store = torch_ranks() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
