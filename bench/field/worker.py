"""One contender, in its own environment. Each job runs in a fresh fork, and prints a JSON line."""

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
from typing import Any

import psutil
import torch

from bench.field.checksum import checksum
from bench.field.contenders import CONTENDERS, Epoch

ENOUGH_SECONDS = 1.5  # after which an epoch is not repeated


def timed(epoch: Epoch) -> dict[str, float]:
    runs: list[tuple[float, float]] = []
    while len(runs) < 3 and sum(seconds for seconds, _ in runs) < ENOUGH_SECONDS:
        began, first = time.perf_counter(), 0.0
        for _ in epoch():
            first = first or time.perf_counter() - began
        runs.append((time.perf_counter() - began, first))
    return {"seconds": min(runs)[0], "first_batch": min(runs)[1], "cold_seconds": runs[0][0]}


def memory() -> int:
    """Of this process and its children, with each shared page counted once."""
    total = 0
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def checked(epoch: Epoch, before: int) -> dict[str, Any]:
    """Off the clock, since looking at memory takes time."""
    peak, done = [memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.03):
            peak.append(memory())

    (watcher := threading.Thread(target=watch)).start()
    try:
        return {"checksum": checksum(epoch()), "peak_mib": (max(peak) - before) >> 20}
    finally:
        done.set()
        watcher.join()


def steps_per_second(batches: Iterable[dict[str, torch.Tensor]]) -> float:
    """Of a small click model: a weight for each hashed id, and two layers over the counts."""
    torch.manual_seed(0)
    weights, linear = torch.zeros(4096, requires_grad=True), torch.nn.Linear
    layers = torch.nn.Sequential(linear(13, 32), torch.nn.ReLU(), linear(32, 1))
    optimizer = torch.optim.SGD([weights, *layers.parameters()], 0.01)
    began, steps = time.perf_counter(), 0
    for batch in batches:
        counts = torch.stack([batch[f"count{i}"] for i in range(13)], 1)
        ids = torch.stack([batch[f"id{i}"] for i in range(26)]).long() & 4095
        logits = layers(counts)[:, 0] + weights.gather(0, ids.view(-1)).view(ids.shape).sum(0)
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["label"]).backward()
        optimizer.step()
        steps += 1
    return steps / (time.perf_counter() - began)


def outcome(name: str, job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    def prepared(key: str) -> Epoch:
        files = list(map(Path, job[key]))
        return CONTENDERS[name].prepare(files, job["batch_size"], scratch / key)

    def lazily() -> Iterable[Any]:
        yield from epoch()

    sample = list(prepared("sample")())  # imports, kernels and clusters
    if CONTENDERS[name].role == "ours":  # the sample is too small for our own decoder
        importlib.import_module("gpuloader._kernels").load_all_kernels()
    before, epoch = memory(), prepared("files")
    if job["task"] == "check":
        return checked(epoch, before) | timed(epoch) | {"cold_seconds": None}
    if job["task"] == "time":
        return timed(epoch)
    torch.set_num_threads(1)  # as if the model were on a GPU, which leaves the loader a core
    steps_per_second(sample)
    return {"steps": steps_per_second(list(epoch()) if job["task"] == "ahead" else lazily())}


def run(name: str, job: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = outcome(name, job, Path(scratch))
        except Exception as error:
            result = {
                "error": f"{type(error).__name__}: {str(error).strip().splitlines()[-1]:.110}"
            }
        if ray := sys.modules.get("ray"):
            ray.shutdown()
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if imported := CONTENDERS[sys.argv[1]].environment:
        sys.modules["tensorflow"] = None  # peers would load ours, which needs a newer NumPy
        importlib.import_module({"merlin": "merlin.dataloader.torch"}.get(imported, imported))
    for each in json.load(sys.stdin):
        process = multiprocessing.get_context("fork").Process(target=run, args=[sys.argv[1], each])
        process.start()
        process.join()
