"""The JAX loader suits `jit`, and never cuts a value to JAX's default of 32 bits."""

import numpy as np
import pytest

import gpuloader
from gpuloader import DataError, Dataset
from tests.helpers import column_of, run_script, write
from tests.stand_ins import memory

jax = pytest.importorskip("jax")
from gpuloader.jax import Loader  # noqa: E402

COLUMNS = {"id": np.arange(50), "x": np.arange(50) / 4, "items": [[i] * (i % 4) for i in range(50)]}


def test_fixed_shapes_compile_once(device):
    traces = []

    @jax.jit
    def step(features):
        traces.append(None)
        return features["items"].sum(axis=1)

    for features, _ in Loader(COLUMNS, 8, shuffle=True, lists=3, drop_last=True):
        assert step(features).tolist() == [i * (i % 4) for i in features["id"].tolist()]
    assert len(traces) == 1


def test_in_32_bits_the_rows_come_in_the_same_order(device):
    dataset = Dataset(COLUMNS, row_index="row")
    settings = {"shuffle": True, "buffer_bytes": 3000}
    batches = [features for features, _ in Loader(dataset, 8, **settings)]
    assert column_of(batches, "row") == column_of(gpuloader.Loader(dataset, 8, **settings))
    assert {str(array.dtype) for array in batches[0].values()} == {"int32", "float32"}


@pytest.mark.parametrize("values", [[1, 2**31], [[-(2**31) - 1]], np.uint64([2**32]), [1e39]])
def test_what_needs_64_bits_is_never_cut(device, tmp_path, values):
    loader = Loader(write(tmp_path / "x.parquet", {"big": values}), 9, lists="padded")
    with pytest.raises(DataError, match=r"x.parquet: column 'big' holds .*jax_enable_x64"):
        loader.peek()
    with jax.enable_x64():
        features, _ = loader.peek()
        assert features["big"].tolist() == np.array(values).tolist()


def test_ragged_goes_through_jit():
    features, _ = Loader(COLUMNS, 4, lists="ragged").peek()
    assert jax.jit(lambda lists: lists)(features["items"]).tolist() == COLUMNS["items"][:4]


def test_host_batches_follow_jit_to_its_device():
    features, _ = Loader(COLUMNS, 4, device="cpu").peek()
    assert not features["id"].committed


def test_keyed_lists_are_refused():
    with pytest.raises(ValueError, match="only the torch loader"):
        Loader(COLUMNS, 4, lists="keyed")


def test_making_a_loader_does_not_start_jax():
    script = """
        import jax
        from gpuloader.jax import Loader

        loader = Loader({"x": [1, 2]}, 1, transforms=lambda table: table)
        jax.config.update("jax_num_cpu_devices", 3)  # an error once JAX has started
        print(len(list(loader)), jax.device_count())
    """
    assert run_script(script).stdout.split() == ["2", "3"]


@pytest.mark.parametrize("lists", ["flat", "ragged", "padded"])
@pytest.mark.parametrize("transforms", [None, lambda table: table])
def test_gpu_batches_lie_aligned_in_their_blocks(simulated, lists, transforms):
    settings = {"shuffle": True, "lists": lists, "transforms": transforms}
    with jax.enable_x64():  # or JAX would make 32-bit offsets of its own
        expected = jax.tree.leaves(list(Loader(COLUMNS, 7, device="cpu", **settings)))
        loader = Loader(COLUMNS, 7, **settings)
        assert list(loader.schema) == list(COLUMNS)  # this tries the transform
        simulated.reset()
        arrays = jax.tree.leaves(list(loader))
    assert simulated.counts["launch", False] == 0
    assert simulated.counts["copy on device", False] == 0
    assert [array.tolist() for array in arrays] == [array.tolist() for array in expected]
    # On the host, where the simulated GPU is, JAX would have copied what is not aligned.
    assert all(
        memory.allocation_at(array.unsafe_buffer_pointer()) for array in arrays if array.size
    )


def test_a_gpu_batch_goes_into_a_jit_over_a_mesh(simulated):
    script = """
        import jax, gpuloader.jax
        from tests import stand_ins

        stand_ins.install()
        jax.config.update("jax_num_cpu_devices", 2)
        loader = gpuloader.jax.Loader({"x": [1, 2, 3, 4]}, 4)
        mesh = jax.sharding.Mesh(jax.devices(), ["rows"])
        by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
        doubled = jax.jit(lambda x: 2 * x, in_shardings=by_rows)(loader.peek()[0]["x"])
        print(loader.device, doubled.tolist(), len(doubled.devices()))
    """
    assert run_script(script).stdout.strip() == "cuda:0 [2, 4, 6, 8] 2"
