import numpy as np
import pytest

import gpuloader
from gpuloader import DataError, Dataset
from tests.helpers import column_of, write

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
    dataset, settings = Dataset(COLUMNS, row_index="row"), {"shuffle": True, "buffer_bytes": 3000}
    batches = [features for features, _ in Loader(dataset, 8, **settings)]
    assert column_of(batches, "row") == column_of(gpuloader.Loader(dataset, 8, **settings))
    assert {str(array.dtype) for array in batches[0].values()} == {"int32", "float32"}


@pytest.mark.parametrize("values", [[1, 2**31], [[-(2**31) - 1]], np.uint64([2**32]), [1e39]])
def test_what_needs_64_bits_is_never_cut(device, tmp_path, values):
    loader = Loader(write(tmp_path / "x.parquet", {"big": values}), 9, lists="padded")
    with pytest.raises(DataError, match=r"x.parquet: column 'big' holds .*jax_enable_x64"):
        loader.peek()
    with jax.enable_x64():
        assert loader.peek()[0]["big"].tolist() == np.array(values).tolist()


def test_ragged_goes_through_jit():
    features, _ = Loader(COLUMNS, 4, lists="ragged").peek()
    assert jax.jit(lambda lists: lists)(features["items"]).tolist() == COLUMNS["items"][:4]


def test_host_batches_follow_jit_to_its_device():
    assert not Loader(COLUMNS, 4, device="cpu").peek()[0]["id"].committed


def test_keyed_is_for_torch_alone():
    with pytest.raises(ValueError, match="only the torch loader"):
        Loader(COLUMNS, 4, lists="keyed")
