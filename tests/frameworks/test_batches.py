import contextlib
import itertools
import random

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpuloader
import gpuloader.torch
from gpuloader import Dataset
from gpuloader.transforms import Pad
from tests.helpers import (
    NUMBERS,
    column_of,
    random_column,
    random_table,
    run_script,
    write_randomly,
)
from tests.oracle import FILL, expected_columns, padded
from tests.random_types import table_of_any_types

SMALL = {"id": np.arange(6), "items": [[1], [2, 3], [], [], [4], []], "y": np.arange(6.0)}


with contextlib.suppress(ModuleNotFoundError):  # a GPU host may lack it
    import gpuloader.tensorflow
with contextlib.suppress(ModuleNotFoundError):
    import gpuloader.jax


@pytest.fixture(params=["torch", "tensorflow", "jax"])
def make(request):
    framework = pytest.importorskip(request.param)
    if request.param == "jax":
        framework.config.update("jax_enable_x64", True)
        request.addfinalizer(lambda: framework.config.update("jax_enable_x64", False))
    return getattr(gpuloader, request.param).Loader


def as_numpy(tensor):
    return np.asarray(tensor.cpu() if isinstance(tensor, torch.Tensor) else tensor)


def as_list(tensor):
    if type(tensor).__name__ == "RaggedTensor":
        return tensor.to_list()
    if isinstance(tensor, gpuloader.Ragged):
        return split(tensor.values, tensor.offsets)
    if isinstance(tensor, np.ndarray | list):
        return list(tensor) if isinstance(tensor, list) else tensor.tolist()
    if getattr(tensor, "is_nested", False):
        return split(tensor.values(), tensor.offsets())
    return as_numpy(tensor).tolist()


def split(values, offsets):
    values, offsets = as_list(values), as_list(offsets)
    assert (offsets[0], offsets[-1]) == (0, len(values))
    return [values[start:stop] for start, stop in itertools.pairwise(offsets)]


@pytest.mark.parametrize("lists", ["flat", "padded", "ragged"])
@pytest.mark.parametrize("seed", range(4))
def test_batches_are_those_of_the_plain_loader_and_of_the_files(
    device, make, tmp_path, lists, seed
):
    rng, pick = np.random.default_rng(seed), random.Random(seed).choice
    table = random_table(rng, [40, 61, 150, 301][seed], columns=8)
    dataset = Dataset(write_randomly(rng, table, tmp_path))
    size = [1, 2, 7, 64][seed % 4]
    settings = {"shuffle": seed % 3 > 0, "seed": seed, "buffer_bytes": pick([10**5, 10**9])}
    plain = gpuloader.Loader(dataset, size, threads=1, device="cpu", **settings)
    rows = table.to_pylist()

    for batch, (features, targets) in zip(
        plain, make(dataset, size, lists=lists, **settings), strict=True
    ):
        for name, field in dataset.schema.items():
            expected = [rows[index][name] for index in batch["id"]]
            if field.is_list and lists == "flat":
                actual = split(features.pop(f"{name}__values"), features.pop(f"{name}__offsets"))
            else:
                actual = as_list(features.pop(name))
            if field.is_list and lists == "padded":
                zero, width = np.zeros(field.shape).tolist(), max(map(len, expected))
                expected = [items + [zero] * (width - len(items)) for items in expected]
            assert actual == expected
        assert (features, targets) == ({}, None)


def as_tensorflow_text(value):
    if isinstance(value, list):
        return list(map(as_tensorflow_text, value))
    return value.encode() if isinstance(value, str) else value or b""


@pytest.mark.parametrize("lists", ["flat", "padded", "ragged"])
@pytest.mark.parametrize("seed", range(3))
def test_every_type_in_every_form(device, make, lists, seed):
    table = table_of_any_types(100 + seed, [9, 30, 70][seed], columns=12)
    dataset, columns = Dataset(table, fill_null=FILL), expected_columns(table)
    for features, _ in make(dataset, [1, 4, 32][seed % 3], lists=lists, shuffle=seed % 2):
        ids = as_list(features["id"])
        for name, field in dataset.schema.items():
            expected = [columns[name][index] for index in ids]
            if field.is_list and lists == "flat":
                actual = features.pop(f"{name}__values")
                for level in reversed(range(field.depth)):
                    actual = split(
                        actual, features.pop(f"{name}__offsets" + f"_{level}" * bool(level))
                    )
            else:
                actual = as_list(features.pop(name))
            if lists == "padded":
                blanks = {"string": "", "binary": b""}
                blank = blanks.get(field.kind, np.zeros(field.shape).tolist())
                expected = padded(expected, field.depth, blank)
            if field.is_text and "tensorflow" in make.__module__:
                expected = as_tensorflow_text(expected)
            assert actual == expected, name
        assert not features


@pytest.mark.parametrize("dtype", NUMBERS)
def test_dtypes_are_kept(device, make, dtype):
    rng = np.random.default_rng(0)
    table = {"x": random_column(rng, 7, dtype, ()), "l": random_column(rng, 7, dtype, ("list",))}
    for features, _ in make(table, 3):
        dtypes = [str(as_numpy(tensor).dtype) for tensor in features.values()]
        assert dtypes == [dtype, dtype, "int64"]


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_framework_dtypes_can_name_a_cast(framework):
    dtype = pytest.importorskip(framework).float32
    assert Dataset(SMALL, dtypes={"id": dtype}).schema["id"].dtype == np.float32


def test_targets(make):
    features, target = make(Dataset(SMALL, targets="y"), 2).peek()
    assert (list(features), as_list(target)) == (["id", "items__values", "items__offsets"], [0, 1])
    features, targets = make(Dataset(SMALL, targets=["y", "id"]), 2, lists="padded").peek()
    assert (list(features), list(targets)) == (["items"], ["y", "id"])
    _, targets = make(Dataset(SMALL, targets="items"), 2).peek()
    assert list(targets) == ["items__values", "items__offsets"]
    batches = list(make(Dataset(SMALL, columns=[], targets="items"), 3, lists="padded"))
    assert [(x, as_list(y)) for x, y in batches] == [
        ({}, [[1, 0], [2, 3], [0, 0]]),
        ({}, [[0], [4], [0]]),
    ]


def test_lists_by_column(make):
    data = {"a": [[1], []], "b": [[2], []], "c": [[3], []]}
    features, _ = make(data, 2, lists={"a": "padded", "c": "ragged"}).peek()
    assert {name: as_list(tensor) for name, tensor in features.items()} == {
        "a": [[1], [0]],
        "b__values": [2],
        "b__offsets": [0, 1, 1],
        "c": [[3], []],
    }


@pytest.mark.parametrize(
    ("lists", "complaint"),
    [
        ("sparse", "must be"),
        (0, "at least 1"),
        ({"item": "flat"}, "mean 'items'"),
        ({"id": "padded"}, "not a list"),
    ],
)
def test_bad_lists(make, lists, complaint):
    with pytest.raises(ValueError, match=complaint):
        make(SMALL, 2, lists=lists)


def test_a_width_pads_every_batch_alike(device, make):
    data = {"l": [[1], [2, 3], [], []], "deep": [[[1]], [], [[], [2]], []], "w": [["a"]] * 4}
    batches = [features for features, _ in make(data, 2, lists={"l": 3, "deep": 2, "w": 2})]
    assert [as_list(each["l"]) for each in batches] == [[[1, 0, 0], [2, 3, 0]], [[0] * 3] * 2]
    assert as_list(batches[1]["deep"]) == [[[0, 0], [2, 0]], [[0, 0], [0, 0]]]
    assert tuple(batches[0]["w"].shape) == (2, 2)
    with pytest.raises(
        gpuloader.DataError, match=r"'l' has a list of 2 items, too long to pad to 1"
    ):
        list(make(data, 2, lists={"l": 1}))


def test_map_chains_and_shares_length_and_epochs(make):
    loader = make(Dataset(SMALL, targets="y"), 2, shuffle=True)
    mapped = loader.map(lambda x, y: (x["id"], y)).map(lambda ids, _: ids).map(as_list)
    plain = gpuloader.Loader(SMALL, 2, shuffle=True)
    assert len(mapped) == 3
    assert [index for ids in mapped for index in ids] == column_of(plain)
    assert [index for x, _ in loader for index in as_list(x["id"])] == column_of(plain)
    assert mapped.peek() == plain.peek()["id"].tolist()


def test_a_stop_iteration_in_map_cannot_drop_rows(make):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(make(SMALL, 2).map(lambda x, y: next(iter([]))))


@pytest.mark.parametrize("lists", ["flat", "padded"])
def test_writing_to_one_torch_batch_leaves_the_gradient_of_another(device, lists):
    data = {"x": [[1.0, 2.0], [3.0]]}
    first, second = (
        next(iter(x.values())) for x, _ in gpuloader.torch.Loader(data, 1, lists=lists)
    )
    weight = torch.ones((), requires_grad=True, device=first.device)
    loss = (first * weight).sum()
    second.add_(10)
    loss.backward()
    assert (weight.grad.item(), second.sum().item()) == (3, 13)
    assert second.requires_grad_().is_leaf


def test_torch_kernels_take_each_list_form():
    def first(lists):
        return gpuloader.torch.Loader(SMALL, 3, lists=lists).peek()[0]

    table = torch.arange(5.0)[:, None]
    values, offsets = first("flat")["items__values"], first("flat")["items__offsets"]
    bags = torch.embedding_bag(table, values, offsets, include_last_offset=True)[0]
    assert bags.tolist() == [[1], [5], [0]]
    assert torch.embedding(table, first("padded")["items"]).sum(1).tolist() == [[1], [5], [0]]
    assert first("ragged")["items"].to_padded_tensor(0).tolist() == [[1, 0], [2, 3], [0, 0]]


def test_torch_generator_is_untouched():
    before = torch.get_rng_state()
    list(gpuloader.torch.Loader(SMALL, 2, shuffle=True))
    assert torch.equal(before, torch.get_rng_state())


def test_tensorflow_kernels_take_every_tensor():
    """In a process of its own, since an unaligned tensor aborts it."""
    result = run_script(
        """
        import numpy as np, tensorflow as tf
        from gpuloader.tensorflow import Loader
        from tests.helpers import random_table

        table = random_table(np.random.default_rng(1), 420, columns=10)
        checked = 0
        for lists, size in [("flat", 3), ("flat", 16), ("padded", 3), ("ragged", 50)]:
            for features, _ in Loader(table, size, lists=lists, shuffle=size > 3):
                for tensor in tf.nest.flatten(features, expand_composites=True):
                    shared = np.from_dlpack(tensor) if tensor.shape.num_elements() else None
                    assert shared is None or shared.ctypes.data % 64 == 0
                    assert np.array_equal(tf.reverse(tensor, [0]), tensor.numpy()[::-1])
                    checked += 1
        print(checked)
        """
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 3000


def test_batches_outlive_their_loader(device, make):
    data = pa.table({"id": np.arange(20_000)})
    kept = [x["id"] for x, _ in make(data, 64, buffer_bytes=1 << 16)]
    list(make(data, 64, shuffle=True, buffer_bytes=1 << 16))
    assert [index for ids in kept for index in as_list(ids)] == list(range(20_000))


def test_padded_batches_are_aligned_as_tensorflow_demands():
    lists = {"x": [[1] * (row % 4) for row in range(50)]}
    batches = list(gpuloader.Loader(lists, 3, transforms=Pad("x")))
    assert {batch["x"].ctypes.data % 64 for batch in batches} == {0}


def test_a_nested_tensor_knows_its_shortest_and_longest_list():
    from gpuloader.torch import Loader

    batches = Loader({"x": [[1], [1, 2, 3], [], [1, 2]]}, 2, lists="ragged")
    nested = [features["x"] for features, _ in batches]
    assert [(x._get_min_seqlen(), x._get_max_seqlen()) for x in nested] == [(1, 3), (0, 2)]
