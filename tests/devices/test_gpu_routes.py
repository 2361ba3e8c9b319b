"""Each way for batches to reach a GPU, as the frameworks see it.

Without a GPU, torch's own route runs on a stand-in for `torch.cuda`, and the rest is skipped.
"""

import gc
import io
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


@pytest.fixture
def real_gpu(gpu, request):
    if not request.config.getoption("gpu"):
        pytest.skip("needs a real GPU")
    return gpu


@pytest.fixture(params=["CuPy", "torch alone"])
def route(real_gpu, request, monkeypatch):
    monkeypatch.setenv("GPULOADER_CUPY", str(int(request.param == "CuPy")))
    return request.param


@pytest.fixture
def torch_alone(request, monkeypatch):
    """Its `pinned` has the size of each pinned tensor that is made, and `device` the batches'."""
    monkeypatch.setenv("GPULOADER_CUPY", "0")
    is_real, empty = request.config.getoption("gpu"), torch.empty
    seen = SimpleNamespace(pinned=[], device="cuda:0" if is_real else "cpu", is_real=is_real)

    def counted_empty(*size, pin_memory=False, **options):
        seen.pinned += [size] * pin_memory
        return empty(*size, pin_memory=pin_memory and is_real, **options)

    monkeypatch.setattr(torch, "empty", counted_empty)
    if not is_real:
        stream = SimpleNamespace(device="cpu")
        event = SimpleNamespace(record=lambda stream: None, synchronize=lambda: None)
        answers = {"is_available": True, "device_count": 1, "current_device": 0, "Event": event}
        answers |= {"set_device": None, "set_stream": None}
        answers |= {"Stream": stream, "current_stream": stream}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    return seen


def as_lists(value):
    if isinstance(value, tuple):
        return list(map(as_lists, value))
    if isinstance(value, dict):
        return {name: as_lists(each) for name, each in value.items()}
    if isinstance(value, Ragged):
        return as_lists((value.values, value.offsets))
    if isinstance(value, torch.Tensor) and value.is_nested:
        return as_lists((value.values(), value.offsets()))
    return value if value is None else (str(value.dtype), tuple(value.shape), repr(value.tolist()))


def rows_in(batches):
    rows = []
    for features, _ in batches:
        columns = {name: tensor.tolist() for name, tensor in features.items()}
        values, offsets = columns["items__values"], columns["items__offsets"]
        lists = map(values.__getitem__, map(slice, offsets, offsets[1:]))
        rows += zip(columns["id"], columns["score"], lists, strict=True)
    return sorted(rows)


@pytest.mark.defaults
@pytest.mark.parametrize("way", ["CuPy", "cuDF", "torch alone", "resident", "pinned"])
def test_smoke(real_gpu, tmp_path, monkeypatch, way):
    monkeypatch.setenv("GPULOADER_CUPY", str(int(way != "torch alone")))
    monkeypatch.setenv("GPULOADER_CUDF", "always" if way == "cuDF" else "0")
    if way == "cuDF" and (reason := why_no_cudf()):
        pytest.skip(reason)
    source = write(tmp_path / "x.parquet", SMALL, row_group_size=90)
    if way == "resident":
        source = TensorTable.from_arrow(pa.table(SMALL)).to("cuda")
    place = {"pin_memory": True} if way == "pinned" else {"device": "cuda"}
    batches = list(Loader(source, 37, shuffle=True, **place))
    assert rows_in(batches) == list(zip(*SMALL.values(), strict=True))
    for tensor in batches[3][0].values():
        assert tensor.is_pinned() if way == "pinned" else tensor.is_cuda


@pytest.mark.defaults
@pytest.mark.parametrize("lists", ["flat", "ragged"])
def test_smoke_of_jax(real_gpu, lists):
    jax = pytest.importorskip("jax")
    from gpuloader.jax import Loader

    mesh = jax.sharding.Mesh(jax.devices(), ["x"])
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    step = jax.jit(lambda batch: jax.tree.map(lambda x: x + 1, batch), in_shardings=everywhere)
    on_cpu = Loader(SMALL, 167, lists=lists, device="cpu")
    for batch, expected in zip(Loader(SMALL, 167, lists=lists), on_cpu, strict=True):
        for array in jax.tree.leaves(batch):
            assert array.device.platform == "gpu" and not array.committed
            assert array.unsafe_buffer_pointer() % 64 == 0
        found = [array.tolist() for array in jax.tree.leaves(step(batch))]
        assert found == [(np.asarray(array) + 1).tolist() for array in jax.tree.leaves(expected)]


@pytest.mark.parametrize("place", [{"device": "cuda"}, {"pin_memory": True}])
@pytest.mark.parametrize("seed", range(12))
def test_torch_alone_gives_the_batches_of_the_cpu(torch_alone, seed, place):
    table = random_table(np.random.default_rng(seed), 300, columns=9)
    table = table.append_column("text", pa.array(map(str, range(300))))
    table = table.append_column("nested", pa.array([[[row], []] for row in range(300)]))
    settings = {
        "shuffle": seed % 2 == 0,
        "lists": ["flat", "padded", "ragged"][seed % 3],
        "buffer_bytes": 40_000 if seed % 4 else 1 << 30,
        "transforms": (lambda table: table) if seed > 7 else None,
    }
    dataset = Dataset(table, targets=["id", "nested"])
    loader = Loader(dataset, 17, **place, **settings)
    batches = list(loader)
    assert loader.device == ("cuda:0" if "device" in place else "cpu")
    assert str(batches[0][1]["id"].device) == (torch_alone.device if "device" in place else "cpu")
    assert torch_alone.pinned
    expected = Loader(dataset, 17, device="cpu", **settings)
    assert list(map(as_lists, batches)) == list(map(as_lists, expected))


@pytest.fixture
def torchrec():
    """It must be imported before `torch.cuda` is patched."""
    pytest.importorskip("torchrec")


def test_torch_alone_takes_keyed_batches(torchrec, torch_alone):
    features, _ = Loader(SMALL, 4, lists="keyed", device="cuda").peek()
    assert features["keyed"].values().tolist() == [1, 2, 3, 3, 4, 5]
    assert torch_alone.pinned


def test_torch_alone_is_never_the_default(torch_alone):
    assert Loader(SMALL, 9).device == "cpu"
    assert len(list(Loader(SMALL, 9))) == 56
    assert not torch_alone.pinned


@pytest.mark.parametrize("transforms", [None, Pad("items")])
def test_a_block_takes_a_copy_for_each_dtype_and_the_targets(torch_alone, transforms):
    columns = {f"x{i}": IDS[:500].astype("lf"[i % 2]) for i in range(40)}
    dataset = Dataset({**columns, "items": SMALL["items"]}, targets="x0")
    features, target = Loader(dataset, 10, device="cuda", transforms=transforms).peek()
    assert len(torch_alone.pinned) == 3
    assert target.untyped_storage().nbytes() < 5000
    torch.save(features, io.BytesIO())


def test_doctor_tells_of_the_route_without_cupy(torch_alone):
    assert "Pass device='cuda'" in _route(Loader)
    assert "Pass device" not in _route(gpuloader.Loader)


def test_making_a_loader_does_not_ask_torch_to_start_cuda(torch_alone, monkeypatch):
    for name in ("is_available", "current_device"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("this starts CUDA"))
    for place in ({}, {"device": "cuda"}, {"pin_memory": True}):
        assert len(Loader(SMALL, 100, transforms=lambda table: table, **place)) == 5


def test_pin_memory_without_a_gpu_warns():
    with pytest.warns(UserWarning, match="pin_memory has no effect, since torch finds no GPU"):
        assert rows_in(Loader(SMALL, 99, pin_memory=True))[7] == (7, 1.75, [7, 8])
    with pytest.raises(ValueError, match="'cuda': torch finds no GPU"):
        Loader(SMALL, 99, device="cuda")


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_slow_loop_reads_the_right_data(route, on_side_stream):
    """The race itself, which the simulated GPU can only model."""
    for index in range(min(torch.cuda.device_count(), 2)):
        stream = torch.cuda.Stream(index) if on_side_stream else torch.cuda.default_stream(index)
        loader = Loader({"id": IDS}, 4096, buffer_bytes=1 << 22, device=f"cuda:{index}")
        with torch.cuda.stream(stream):
            copies = []
            for features, _ in loader:
                torch.cuda._sleep(2_000_000)
                copies.append(features["id"].clone())
            assert np.array_equal(torch.cat(copies).cpu().numpy(), IDS)


def test_a_slow_loop_copies_the_right_data_from_pinned_batches(real_gpu):
    copies = []
    for features, _ in Loader({"id": IDS}, 4096, buffer_bytes=1 << 22, pin_memory=True):
        torch.cuda._sleep(2_000_000)
        copies.append(features["id"].cuda(non_blocking=True))
    assert np.array_equal(torch.cat(copies).cpu().numpy(), IDS)


def test_a_slow_jax_loop_reads_the_right_data(real_gpu):
    jax = pytest.importorskip("jax")
    from gpuloader.jax import Loader

    spin = jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda _, x: x @ x, x))
    copy = jax.jit(lambda ids, weights: ids + weights[0, 0].astype(ids.dtype))
    weights, copies = jax.numpy.zeros((2048, 2048)), []
    for features, _ in Loader({"id": IDS}, 3125, buffer_bytes=1 << 21):
        weights = spin(weights)
        copies.append(copy(features["id"], weights))
    assert np.array_equal(np.concatenate(copies), IDS)


def test_a_pass_does_not_wait_for_the_loops_queue(route):
    loader = Loader(pa.table(SMALL), 10, shuffle=True, device="cuda", lists="padded")
    list(loader)
    torch.cuda._sleep(6_000_000_000)
    assert sum(1 for _ in loader) + sum(1 for _ in loader) == 100
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.parametrize("meanwhile", ["list(batches)", "loader.close()"])
def test_a_graph_can_be_captured_while_the_loader_works(route, meanwhile):
    """In a process of its own, since a capture that fails spoils all that follows."""
    script = f"""
        import numpy as np, torch
        from gpuloader.torch import Loader

        loader = Loader({{"id": np.arange(10**6)}}, 1000, device="cuda", buffer_bytes=1 << 22)
        assert sum(1 for _ in loader) == 1000
        batches = iter(loader)
        graph, total = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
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
            kind({"x": [1, 2]}, 2, device=device, transforms=lambda table: table)
            for kind in (gpuloader.Loader, gpuloader.torch.Loader)
            for device in (None, "cuda")
        ]
        assert all(len(loader) == 1 for loader in loaders)
        if os.fork():
            os.wait()
        else:
            print([loader.peek()[0]["x"].tolist() for loader in loaders[2:]], loaders[0].device)
    """
    result = run_script(script)
    assert (result.stdout.strip(), result.stderr) == ("[[1, 2], [1, 2]] cuda:0", "")
