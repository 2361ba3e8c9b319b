"""Finds this process's rank and world size from its launcher, and imports no framework."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuloader._base.arguments import whole_number

_RANK_AND_SIZE_VARIABLES = (("RANK", "WORLD_SIZE"), ("HOROVOD_RANK", "HOROVOD_SIZE"))


class Ranks(NamedTuple):
    """This process's rank, and the number of ranks."""

    rank: int
    world_size: int


def check_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    """Checks a rank and a world size, and returns them. It returns None if neither is given."""
    if rank is None and world_size is None:
        return None
    if rank is None and world_size == 1:
        return Ranks(0, 1)
    if rank is None or world_size is None:
        raise ValueError("pass rank and world_size together")
    rank = whole_number("rank", rank, 0)
    world_size = whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size ({world_size}), not {rank}")
    return Ranks(rank, world_size)


def detect_ranks() -> Ranks:
    """Returns the ranks of a running process group, or else of one that the environment names."""
    running = torch_ranks() or _horovod_ranks() or _jax_ranks() or _tensorflow_ranks()
    return running or _environment_ranks() or Ranks(0, 1)


def torch_ranks() -> Ranks | None:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return Ranks(group.get_rank(), group.get_world_size())
    return None


def _horovod_ranks() -> Ranks | None:
    for name in ("horovod.torch", "horovod.tensorflow"):  # those for Keras import the second
        horovod = sys.modules.get(name)
        if horovod and horovod.is_initialized():
            return Ranks(horovod.rank(), horovod.size())
    return None


def _jax_ranks() -> Ranks | None:
    # Asking for the process count any sooner would start JAX, and forbid `initialize`.
    jax = sys.modules.get("jax")
    if not jax or not hasattr(jax.distributed, "is_initialized"):
        return None
    if jax.distributed.is_initialized():
        return Ranks(jax.process_index(), jax.process_count())
    return None


def _tensorflow_ranks() -> Ranks | None:
    distribute = getattr(sys.modules.get("tensorflow"), "distribute", None)
    if distribute and (resolver := distribute.get_strategy().cluster_resolver):
        return _cluster_ranks(
            resolver.cluster_spec().as_dict(), resolver.task_type, resolver.task_id
        )
    return None


def _environment_ranks() -> Ranks | None:
    variables = "TF_CONFIG"
    try:
        for rank_variable, size_variable in _RANK_AND_SIZE_VARIABLES:
            rank = os.environ.get(rank_variable)
            world_size = os.environ.get(size_variable)
            if rank and world_size:
                variables = f"{rank_variable} and {size_variable}"
                return check_ranks(int(rank), int(world_size))
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        task = config.get("task", {})
        return _cluster_ranks(config.get("cluster", {}), task.get("type"), task.get("index", 0))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"cannot tell this process's rank from {variables} ({error}); "
            "mend the environment, or pass rank and world_size"
        ) from None


def _cluster_ranks(jobs: Mapping[str, Any], job: str | None, index: int) -> Ranks | None:
    """Returns the ranks of a task in a TensorFlow cluster.

    The chief trains too, and comes first. An evaluator works alone, so it gets None.
    """
    chiefs = len(jobs.get("chief", ()))
    world_size = chiefs + len(jobs.get("worker", ()))
    if job not in ("chief", "worker") or world_size == 0:
        return None
    first_rank = chiefs if job == "worker" else 0
    return check_ranks(first_rank + int(index), world_size)
