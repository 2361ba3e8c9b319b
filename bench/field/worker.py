"""One contender, in its own environment. Each job runs in a fresh fork, and prints a JSON line.

The argument is the contender's name, and standard input is a JSON list of jobs. A job has `files`,
a `batch_size`, a small `sample` of files to warm up on, and one of these as its `task`:

- "time" times an epoch.
- "check" also takes an epoch's checksum and peak memory.
- "train" counts a small model's steps a second.
- "train on ready batches" does the same with batches that were made in advance.
"""

from __future__ import annotations

import importlib
import json
import multiprocessing
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from bench.field.checksum import checksum
from bench.field.contenders import CONTENDERS, Epoch

RESULT_PREFIX = "RESULT "  # tells a result from whatever a peer prints
MAX_EPOCHS = 3
ENOUGH_SECONDS = 1.5  # after which an epoch is not repeated
MEMORY_POLL_SECONDS = 0.03
ID_BUCKETS = 4096  # a power of two, so that a mask can hash the ids


class EpochTime(NamedTuple):
    """The seconds to the end of an epoch, and to its first batch."""

    seconds: float
    first_batch: float


def time_epochs(epoch: Epoch) -> dict[str, float]:
    """Run a few epochs, and return the times of the fastest, and the cold time of the first."""
    runs: list[EpochTime] = []
    while len(runs) < MAX_EPOCHS and sum(run.seconds for run in runs) < ENOUGH_SECONDS:
        first_batch = 0.0
        start = time.perf_counter()
        for _ in epoch():
            if not first_batch:
                first_batch = time.perf_counter() - start
        seconds = time.perf_counter() - start
        runs.append(EpochTime(seconds, first_batch))
    fastest = min(runs)
    return {
        "seconds": fastest.seconds,
        "first_batch": fastest.first_batch,
        "cold_seconds": runs[0].seconds,
    }


def memory_bytes() -> int:
    """Return the memory of this process and its children, with each shared page counted once."""
    this_process = psutil.Process()
    total = 0
    for process in [this_process, *this_process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def check_epoch(epoch: Epoch, memory_before: int) -> dict[str, Any]:
    """Return an epoch's checksum and peak memory. It is not timed, as watching memory is slow."""
    readings = [memory_bytes()]
    done = threading.Event()

    def watch_memory() -> None:
        while not done.wait(MEMORY_POLL_SECONDS):
            readings.append(memory_bytes())

    watcher = threading.Thread(target=watch_memory)
    watcher.start()
    try:
        epoch_checksum = checksum(epoch())
        return {"checksum": epoch_checksum, "peak_mib": (max(readings) - memory_before) >> 20}
    finally:
        done.set()
        watcher.join()


def steps_per_second(batches: Iterable[dict[str, torch.Tensor]]) -> float:
    """Train a small click model: a weight for each hashed id, and two layers over the counts."""
    torch.manual_seed(0)
    weights = torch.zeros(ID_BUCKETS, requires_grad=True)
    layers = torch.nn.Sequential(torch.nn.Linear(13, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD([weights, *layers.parameters()], lr=0.01)
    id_mask = ID_BUCKETS - 1
    steps = 0
    start = time.perf_counter()
    for batch in batches:
        counts = torch.stack([batch[f"count{i}"] for i in range(13)], 1)
        ids = torch.stack([batch[f"id{i}"] for i in range(26)]).long() & id_mask
        count_logits = layers(counts)[:, 0]
        id_logits = weights.gather(0, ids.view(-1)).view(ids.shape).sum(0)
        logits = count_logits + id_logits
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["label"]).backward()
        optimizer.step()
        steps += 1
    return steps / (time.perf_counter() - start)


def start_lazily(epoch: Epoch) -> Iterable[Any]:
    """Start an epoch only when its first batch is asked for, so that its set-up is timed."""
    yield from epoch()


def run_job(name: str, job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """Warm a contender up, and return the result of the job's task."""
    contender = CONTENDERS[name]

    def prepare(files_key: str) -> Epoch:
        files = [Path(path) for path in job[files_key]]
        return contender.prepare(files, job["batch_size"], scratch / files_key)

    # Loading the sample gets imports, kernels and clusters ready.
    sample_batches = list(prepare("sample")())
    if contender.role == "ours":  # the sample is too small for our own decoder
        importlib.import_module("gpuloader._kernels").load_all_kernels()
    memory_before = memory_bytes()
    epoch = prepare("files")

    if job["task"] == "check":
        result = check_epoch(epoch, memory_before) | time_epochs(epoch)
        result["cold_seconds"] = None  # the check has already run an epoch
        return result
    if job["task"] == "time":
        return time_epochs(epoch)

    torch.set_num_threads(1)  # as if the model were on a GPU, which leaves the loader a core
    steps_per_second(sample_batches)  # warms torch up
    if job["task"] == "train on ready batches":
        return {"steps": steps_per_second(list(epoch()))}
    return {"steps": steps_per_second(start_lazily(epoch))}


def print_result(name: str, job: dict[str, Any]) -> None:
    """Run a job, and print its result or the last line of its error."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = run_job(name, job, Path(scratch))
        except Exception as error:
            _, _, last_line = str(error).strip().rpartition("\n")
            result = {"error": f"{type(error).__name__}: {last_line[:110]}"}
        if "ray" in sys.modules:
            sys.modules["ray"].shutdown()
    print(RESULT_PREFIX + json.dumps(result), flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    name = sys.argv[1]
    peer = CONTENDERS[name].environment
    if peer:
        # Peers would import the base environment's TensorFlow, which needs a newer NumPy.
        sys.modules["tensorflow"] = None
        # The peer is imported once, before the forks.
        importlib.import_module("merlin.dataloader.torch" if peer == "merlin" else peer)
    context = multiprocessing.get_context("fork")
    for job in json.load(sys.stdin):
        process = context.Process(target=print_result, args=(name, job))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
