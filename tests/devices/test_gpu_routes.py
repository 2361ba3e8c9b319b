"""These tests check each route by which batches reach a GPU, as the frameworks see it.

Without a GPU, torch's own route runs on a stand-in for `torch.cuda`, and the rest is skipped.
"""

import functools
import gc
import io
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpuloader
from gpuloader import Dataset, Ragged, TensorTable
from gpuloader._cli.doctor import _route
from gpuloader._loader.placement import why_no_cudf
from gpuloader.torch import Loader
from gpuloader.transforms import Pad
from tests.helpers import random_table, run_script, write

IDS = np.arange(1_000_000)
SMALL = {
    "id": list(range(500)),
    "score": [row / 4 for row in range(500)],
    "items": [list(range(row, row + row % 5)) for row in range(500)],
}
# `torch.cuda._sleep` keeps the GPU busy for a number of cycles.
SLOW_STEP_CYCLES = 2_000_000


@pytest.fixture
def real_gpu(gpu, request):
    """Return CuPy, or skip the test if the GPU is simulated."""
    if not request.config.getoption("gpu"):
        pytest.skip("needs a real GPU")
    return gpu


@pytest.fixture(params=["CuPy", "torch alone"])
def route(real_gpu, request, monkeypatch):
    """Run a test on a real GPU, with CuPy and without it."""
    monkeypatch.setenv("GPULOADER_CUPY", "1" if request.param == "CuPy" else "0")
    return request.param


def fake_torch_cuda(monkeypatch):
    """Make `torch.cuda` report one GPU, whose streams and events do nothing."""
    stream = SimpleNamespace(device="cpu")
    event = SimpleNamespace(record=lambda stream: None, synchronize=lambda: None)
    results = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "set_stream": None,
        "current_stream": stream,
        "Stream": stream,
        "Event": event,
    }
    for name, result in results.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result, **__: result)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)


@pytest.fixture
def torch_alone(request, monkeypatch):
    """Turn CuPy off, so that torch itself copies batches to a real GPU or to a fake one.

    The result's `pinned` has the size of each pinned tensor that is made. Its `device` is where
    the tensors of a loader for "cuda" really are.
    """
    monkeypatch.setenv("GPULOADER_CUPY", "0")
    has_real_gpu = request.config.getoption("gpu")
    pinned_sizes = []
    real_empty = torch.empty

    def recording_empty(*size, pin_memory=False, **options):
        if pin_memory:
            pinned_sizes.append(size)
        return real_empty(*size, pin_memory=pin_memory and has_real_gpu, **options)

    monkeypatch.setattr(torch, "empty", recording_empty)
    if not has_real_gpu:
        fake_torch_cuda(monkeypatch)
    return SimpleNamespace(pinned=pinned_sizes, device="cuda:0" if has_real_gpu else "cpu")


def comparable(value):
    """Replace each array in a batch by its dtype, its shape and the text of its values."""
    if value is None:
        return None
    if isinstance(value, tuple):
        return [comparable(item) for item in value]
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, Ragged):
        return comparable((value.values, value.offsets))
    if isinstance(value, torch.Tensor) and value.is_nested:
        return comparable((value.values(), value.offsets()))
    return str(value.dtype), tuple(value.shape), repr(value.tolist())


def sorted_rows(batches):
    """Return the (id, score, items) of each row in batches of `SMALL`."""
    rows = []
    for features, _ in batches:
        columns = {name: tensor.tolist() for name, tensor in features.items()}
        values = columns["items__values"]
        lists = [values[begin:end] for begin, end in pairwise(columns["items__offsets"])]
        rows += zip(columns["id"], columns["score"], lists, strict=True)
    return sorted(rows)


@pytest.mark.defaults
@pytest.mark.parametrize("way", ["CuPy", "cuDF", "torch alone", "resident", "pinned"])
def test_smoke_every_route_gives_the_right_rows(real_gpu, tmp_path, monkeypatch, way):
    monkeypatch.setenv("GPULOADER_CUPY", "0" if way == "torch alone" else "1")
    monkeypatch.setenv("GPULOADER_CUDF", "always" if way == "cuDF" else "0")
    if way == "cuDF":
        reason = why_no_cudf()
        if reason:
            pytest.skip(reason)
    source = write(tmp_path / "x.parquet", SMALL, row_group_size=90)
    if way == "resident":
        source = TensorTable.from_arrow(pa.table(SMALL)).to("cuda")
    placement = {"pin_memory": True} if way == "pinned" else {"device": "cuda"}
    batches = list(Loader(source, 37, shuffle=True, **placement))
    assert sorted_rows(batches) == list(zip(*SMALL.values(), strict=True))
    features, _ = batches[3]
    for tensor in features.values():
        if way == "pinned":
            assert tensor.is_pinned()
        else:
            assert tensor.is_cuda


@pytest.mark.defaults
@pytest.mark.parametrize("lists", ["flat", "ragged"])
def test_smoke_jax_takes_the_batches_in_a_jitted_step(real_gpu, lists):
    jax = pytest.importorskip("jax")
    from gpuloader.jax import Loader

    mesh = jax.sharding.Mesh(jax.devices(), ["x"])
    replicated = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    step = jax.jit(lambda batch: jax.tree.map(lambda x: x + 1, batch), in_shardings=replicated)
    on_cpu = Loader(SMALL, 167, lists=lists, device="cpu")
    for batch, expected in zip(Loader(SMALL, 167, lists=lists), on_cpu, strict=True):
        for array in jax.tree.leaves(batch):
            assert array.device.platform == "gpu"
            assert not array.committed
            assert array.unsafe_buffer_pointer() % 64 == 0
        found = [array.tolist() for array in jax.tree.leaves(step(batch))]
        assert found == [(np.asarray(array) + 1).tolist() for array in jax.tree.leaves(expected)]


def random_job(seed):
    """Return a dataset with columns of all kinds, and loader settings that vary with the seed."""
    table = random_table(np.random.default_rng(seed), 300, columns=9)
    table = table.append_column("text", pa.array(map(str, range(300))))
    table = table.append_column("nested", pa.array([[[row], []] for row in range(300)]))
    settings = {
        "shuffle": seed % 2 == 0,
        "lists": ["flat", "padded", "ragged"][seed % 3],
        "buffer_bytes": 40_000 if seed % 4 else 1 << 30,
        "transforms": (lambda table: table) if seed > 7 else None,
    }
    return Dataset(table, targets=["id", "nested"]), settings


@functools.cache
def batches_on_the_cpu(seed):
    """Return the `comparable` batches of a random job, which two cases share."""
    dataset, settings = random_job(seed)
    return [comparable(batch) for batch in Loader(dataset, 17, device="cpu", **settings)]


@pytest.mark.parametrize("placement", [{"device": "cuda"}, {"pin_memory": True}])
@pytest.mark.parametrize("seed", range(12))
def test_torch_alone_gives_the_batches_of_the_cpu(torch_alone, seed, placement):
    dataset, settings = random_job(seed)
    loader = Loader(dataset, 17, **placement, **settings)
    batches = list(loader)
    _, targets = batches[0]
    if "device" in placement:
        assert loader.device == "cuda:0"
        assert str(targets["id"].device) == torch_alone.device
    else:
        assert loader.device == "cpu"
        assert str(targets["id"].device) == "cpu"
    assert torch_alone.pinned
    assert [comparable(batch) for batch in batches] == batches_on_the_cpu(seed)


@pytest.fixture
def torchrec():
    """Import TorchRec, which must happen before `torch.cuda` is patched."""
    pytest.importorskip("torchrec")


def test_torch_alone_takes_keyed_batches(torchrec, torch_alone):
    features, _ = Loader(SMALL, 4, lists="keyed", device="cuda").peek()
    assert features["keyed"].values().tolist() == [1, 2, 3, 3, 4, 5]
    assert torch_alone.pinned


def test_torch_alone_is_never_the_default(torch_alone):
    assert Loader(SMALL, 9).device == "cpu"
    assert len(list(Loader(SMALL, 9))) == 56  # 500 / 9, rounded up
    assert not torch_alone.pinned


@pytest.mark.parametrize("transforms", [None, Pad("items")])
def test_a_block_takes_a_copy_for_each_dtype_and_the_targets(torch_alone, transforms):
    dtypes = ["int64", "float32"] * 20
    columns = {f"x{i}": IDS[:500].astype(dtype) for i, dtype in enumerate(dtypes)}
    dataset = Dataset({**columns, "items": SMALL["items"]}, targets="x0")
    features, target = Loader(dataset, 10, device="cuda", transforms=transforms).peek()
    assert len(torch_alone.pinned) == 3
    assert target.untyped_storage().nbytes() < 5000  # it holds only the 500 int64 of its column
    torch.save(features, io.BytesIO())  # this refuses tensors of two dtypes in one storage


def test_doctor_mentions_the_route_without_cupy(torch_alone):
    assert "Pass device='cuda'" in _route(Loader)
    assert "Pass device" not in _route(gpuloader.Loader)


def test_making_a_loader_does_not_ask_torch_to_start_cuda(torch_alone, monkeypatch):
    for name in ("is_available", "current_device"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("this starts CUDA"))
    for placement in ({}, {"device": "cuda"}, {"pin_memory": True}):
        assert len(Loader(SMALL, 100, transforms=lambda table: table, **placement)) == 5


def test_pin_memory_without_a_gpu_warns():
    with pytest.warns(UserWarning, match="pin_memory has no effect, since torch finds no GPU"):
        rows = sorted_rows(Loader(SMALL, 99, pin_memory=True))
    assert rows[7] == (7, 1.75, [7, 8])
    with pytest.raises(ValueError, match="'cuda': torch finds no GPU"):
        Loader(SMALL, 99, device="cuda")


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_slow_loop_reads_the_right_data(route, on_side_stream):
    """This runs the real race, which the simulated GPU can only model."""
    for index in range(min(torch.cuda.device_count(), 2)):
        stream = torch.cuda.Stream(index) if on_side_stream else torch.cuda.default_stream(index)
        loader = Loader({"id": IDS}, 4096, buffer_bytes=1 << 22, device=f"cuda:{index}")
        with torch.cuda.stream(stream):
            copies = []
            for features, _ in loader:
                torch.cuda._sleep(SLOW_STEP_CYCLES)
                copies.append(features["id"].clone())
            assert np.array_equal(torch.cat(copies).cpu().numpy(), IDS)


def test_a_slow_loop_copies_the_right_data_from_pinned_batches(real_gpu):
    copies = []
    for features, _ in Loader({"id": IDS}, 4096, buffer_bytes=1 << 22, pin_memory=True):
        torch.cuda._sleep(SLOW_STEP_CYCLES)
        copies.append(features["id"].cuda(non_blocking=True))
    assert np.array_equal(torch.cat(copies).cpu().numpy(), IDS)


def test_a_slow_jax_loop_reads_the_right_data(real_gpu):
    jax = pytest.importorskip("jax")
    from gpuloader.jax import Loader

    slow_step = jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda _, x: x @ x, x))
    # The weights are zeros. Adding one of them makes the copy wait for the slow step.
    copy = jax.jit(lambda ids, weights: ids + weights[0, 0].astype(ids.dtype))
    weights = jax.numpy.zeros((2048, 2048))
    copies = []
    for features, _ in Loader({"id": IDS}, 3125, buffer_bytes=1 << 21):
        weights = slow_step(weights)
        copies.append(copy(features["id"], weights))
    assert np.array_equal(np.concatenate(copies), IDS)


def test_a_pass_does_not_wait_for_the_loops_queue(route):
    loader = Loader(pa.table(SMALL), 10, shuffle=True, device="cuda", lists="padded")
    list(loader)

    def passes_end_before_the_queue(cycles):
        torch.cuda._sleep(cycles)
        for _ in range(2):
            assert sum(1 for _ in loader) == 50
        is_queue_busy = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        return is_queue_busy

    # A slow host gets a longer queue. A pass that waits would outlast a queue of any length.
    assert any(map(passes_end_before_the_queue, [6_000_000_000, 120_000_000_000]))


@pytest.mark.parametrize("meanwhile", ["list(batches)", "loader.close()"])
def test_a_graph_can_be_captured_while_the_loader_works(route, meanwhile):
    """It runs in a process of its own, since a capture that fails spoils all that follows."""
    script = f"""
        import numpy as np, torch
        from gpuloader.torch import Loader

        loader = Loader({{"id": np.arange(10**6)}}, 1000, device="cuda", buffer_bytes=1 << 22)
        assert sum(1 for _ in loader) == 1000
        batches = iter(loader)
        graph = torch.cuda.CUDAGraph()
        total = torch.zeros((), device="cuda")
        with torch.cuda.graph(graph):
            total += 1
            with torch.cuda.stream(torch.cuda.default_stream()):
                {meanwhile}
        graph.replay()
        print(total.item())
    """
    result = run_script(script)
    assert result.stdout.strip() == "1.0", result.stderr


def test_torch_alone_holds_no_more_memory_after_many_passes(real_gpu, monkeypatch):
    monkeypatch.setenv("GPULOADER_CUPY", "0")
    loader = Loader({"id": IDS[:100_000]}, 10_000, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(50):
        assert sum(1 for _ in loader) == 10
        next(iter(loader))
    assert torch.cuda.memory_allocated() == before


def test_a_process_can_fork_after_making_loaders(real_gpu):
    script = """
        import os
        import gpuloader, gpuloader.torch

        loaders = [
            loader_class({"x": [1, 2]}, 2, device=device, transforms=lambda table: table)
            for loader_class in (gpuloader.Loader, gpuloader.torch.Loader)
            for device in (None, "cuda")
        ]
        assert all(len(loader) == 1 for loader in loaders)
        if os.fork():
            os.wait()
        else:
            torch_loaders = loaders[2:]
            values = [loader.peek()[0]["x"].tolist() for loader in torch_loaders]
            print(values, loaders[0].device)
    """
    result = run_script(script)
    assert (result.stdout.strip(), result.stderr) == ("[[1, 2], [1, 2]] cuda:0", "")
