"""The loaders for torch, TensorFlow and JAX give the right tensors, in every form of list."""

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
    write_randomly,
)
from tests.oracle import FILL, expected_columns, padded
from tests.random_types import table_of_any_types

with contextlib.suppress(ModuleNotFoundError):  # a GPU host may lack it
    import gpuloader.tensorflow
with contextlib.suppress(ModuleNotFoundError):
    import gpuloader.jax

SMALL = {"id": np.arange(6), "items": [[1], [2, 3], [], [], [4], []], "y": np.arange(6.0)}
TENSORFLOW_ALIGNMENT = 64


@pytest.fixture(params=["torch", "tensorflow", "jax"])
def make_loader(request):
    """The loader class of each framework. JAX is set to 64 bits, like the others."""
    framework = pytest.importorskip(request.param)
    if request.param == "jax":
        framework.config.update("jax_enable_x64", True)
        request.addfinalizer(lambda: framework.config.update("jax_enable_x64", False))
    return getattr(gpuloader, request.param).Loader


def as_numpy(tensor):
    return np.asarray(tensor.cpu() if isinstance(tensor, torch.Tensor) else tensor)


def as_list(tensor):
    """Return any framework's tensor, dense or ragged, as nested Python lists."""
    if type(tensor).__name__ == "RaggedTensor":  # its `to_list` is slow for lists of lists
        return split(tensor.values, tensor.row_splits)
    if isinstance(tensor, gpuloader.Ragged):
        return split(tensor.values, tensor.offsets)
    if isinstance(tensor, list):
        return tensor
    if getattr(tensor, "is_nested", False):
        return split(tensor.values(), tensor.offsets())
    return as_numpy(tensor).tolist()


def split(values, offsets):
    """Return the lists that the offsets mark out. They must cover all the values."""
    values = as_list(values)
    offsets = as_list(offsets)
    assert (offsets[0], offsets[-1]) == (0, len(values))
    return [values[start:stop] for start, stop in itertools.pairwise(offsets)]


def pop_column(features, field, lists):
    """Remove a column's tensors from a batch, and return its rows as Python lists."""
    if not (field.is_list and lists == "flat"):
        return as_list(features.pop(field.name))
    rows = features.pop(f"{field.name}__values")
    for level in reversed(range(field.depth)):
        suffix = f"_{level}" if level else ""
        rows = split(rows, features.pop(f"{field.name}__offsets{suffix}"))
    return rows


@pytest.mark.parametrize("lists", ["flat", "padded", "ragged"])
@pytest.mark.parametrize(
    ("seed", "num_rows", "batch_size", "shuffle"),
    [(0, 40, 1, False), (1, 61, 2, True), (2, 150, 7, True), (3, 301, 64, False)],
)
def test_batches_are_those_of_the_plain_loader_and_of_the_files(
    device, make_loader, tmp_path, lists, seed, num_rows, batch_size, shuffle
):
    rng = np.random.default_rng(seed)
    table = random_table(rng, num_rows, columns=8)
    dataset = Dataset(write_randomly(rng, table, tmp_path))
    buffer_bytes = random.Random(seed).choice([10**5, 10**9])
    settings = {"shuffle": shuffle, "seed": seed, "buffer_bytes": buffer_bytes}
    plain = gpuloader.Loader(dataset, batch_size, threads=1, device="cpu", **settings)
    loader = make_loader(dataset, batch_size, lists=lists, **settings)
    rows = table.to_pylist()

    for plain_batch, (features, targets) in zip(plain, loader, strict=True):
        for name, field in dataset.schema.items():
            expected = [rows[index][name] for index in plain_batch["id"]]
            if field.is_list and lists == "padded":
                zero = np.zeros(field.shape).tolist()
                width = max(map(len, expected))
                expected = [items + [zero] * (width - len(items)) for items in expected]
            assert pop_column(features, field, lists) == expected
        assert features == {}
        assert targets is None


def as_tensorflow_text(value):
    """Return text as TensorFlow holds it: as bytes, which are empty for a null."""
    if isinstance(value, list):
        return list(map(as_tensorflow_text, value))
    if isinstance(value, str):
        return value.encode()
    return b"" if value is None else value


@pytest.mark.parametrize("lists", ["flat", "padded", "ragged"])
@pytest.mark.parametrize(
    ("seed", "num_rows", "batch_size", "shuffle"),
    [(100, 9, 1, 0), (101, 30, 4, 1), (102, 70, 32, 0)],
)
def test_every_type_arrives_in_every_form(
    device, make_loader, lists, seed, num_rows, batch_size, shuffle
):
    table = table_of_any_types(seed, num_rows, columns=12)
    dataset = Dataset(table, fill_null=FILL)
    columns = expected_columns(table)
    for features, _ in make_loader(dataset, batch_size, lists=lists, shuffle=shuffle):
        ids = as_list(features["id"])
        for name, field in dataset.schema.items():
            expected = [columns[name][index] for index in ids]
            if lists == "padded":
                text_padding = {"string": "", "binary": b""}
                padding = text_padding.get(field.kind, np.zeros(field.shape).tolist())
                expected = padded(expected, field.depth, padding)
            if field.is_text and "tensorflow" in make_loader.__module__:
                expected = as_tensorflow_text(expected)
            assert pop_column(features, field, lists) == expected, name
        assert not features


@pytest.mark.parametrize("dtype", NUMBERS)
def test_dtypes_are_kept(device, make_loader, dtype):
    rng = np.random.default_rng(0)
    table = {
        "scalars": random_column(rng, 7, dtype, ()),
        "lists": random_column(rng, 7, dtype, ("list",)),
    }
    for features, _ in make_loader(table, 3):
        dtypes = [str(as_numpy(tensor).dtype) for tensor in features.values()]
        assert dtypes == [dtype, dtype, "int64"]  # the last is that of the offsets


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_framework_dtypes_can_name_a_cast(framework):
    dtype = pytest.importorskip(framework).float32
    assert Dataset(SMALL, dtypes={"id": dtype}).schema["id"].dtype == np.float32


def test_a_target_comes_alone_if_it_is_one_tensor_and_in_a_dict_otherwise(make_loader):
    features, target = make_loader(Dataset(SMALL, targets="y"), 2).peek()
    assert list(features) == ["id", "items__values", "items__offsets"]
    assert as_list(target) == [0, 1]

    features, targets = make_loader(Dataset(SMALL, targets=["y", "id"]), 2, lists="padded").peek()
    assert list(features) == ["items"]
    assert list(targets) == ["y", "id"]

    _, targets = make_loader(Dataset(SMALL, targets="items"), 2).peek()
    assert list(targets) == ["items__values", "items__offsets"]

    batches = list(make_loader(Dataset(SMALL, columns=[], targets="items"), 3, lists="padded"))
    assert [(features, as_list(target)) for features, target in batches] == [
        ({}, [[1, 0], [2, 3], [0, 0]]),
        ({}, [[0], [4], [0]]),
    ]


def test_each_column_can_have_its_own_form_of_list(make_loader):
    data = {"a": [[1], []], "b": [[2], []], "c": [[3], []]}
    features, _ = make_loader(data, 2, lists={"a": "padded", "c": "ragged"}).peek()
    assert {name: as_list(tensor) for name, tensor in features.items()} == {
        "a": [[1], [0]],
        "b__values": [2],
        "b__offsets": [0, 1, 1],
        "c": [[3], []],
    }


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ("sparse", "must be"),
        (0, "at least 1"),
        ({"item": "flat"}, "mean 'items'"),
        ({"id": "padded"}, "not a list"),
    ],
)
def test_a_bad_form_of_list_is_refused(make_loader, lists, message):
    with pytest.raises(ValueError, match=message):
        make_loader(SMALL, 2, lists=lists)


def test_a_width_pads_every_batch_alike(device, make_loader):
    data = {
        "items": [[1], [2, 3], [], []],
        "deep": [[[1]], [], [[], [2]], []],
        "words": [["a"]] * 4,
    }
    widths = {"items": 3, "deep": 2, "words": 2}
    first, second = (features for features, _ in make_loader(data, 2, lists=widths))
    assert as_list(first["items"]) == [[1, 0, 0], [2, 3, 0]]
    assert as_list(second["items"]) == [[0, 0, 0], [0, 0, 0]]
    assert as_list(second["deep"]) == [[[0, 0], [2, 0]], [[0, 0], [0, 0]]]
    assert tuple(first["words"].shape) == (2, 2)
    message = "'items' has a list of 2 items, too long to pad to 1"
    with pytest.raises(gpuloader.DataError, match=message):
        list(make_loader(data, 2, lists={"items": 1}))


def test_map_chains_and_shares_length_and_epochs(make_loader):
    loader = make_loader(Dataset(SMALL, targets="y"), 2, shuffle=True)
    mapped = loader.map(lambda features, targets: (features["id"], targets))
    mapped = mapped.map(lambda ids, _: ids).map(as_list)
    plain = gpuloader.Loader(SMALL, 2, shuffle=True)
    assert len(mapped) == 3
    # Each of these takes the next epoch.
    assert [index for ids in mapped for index in ids] == column_of(plain)
    assert [index for features, _ in loader for index in as_list(features["id"])] == column_of(
        plain
    )
    assert mapped.peek() == plain.peek()["id"].tolist()


def test_a_stop_iteration_in_map_cannot_drop_rows(make_loader):
    def stop(features, targets):
        raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(make_loader(SMALL, 2).map(stop))


@pytest.mark.parametrize(("lists", "name"), [("flat", "x__values"), ("padded", "x")])
def test_writing_to_one_torch_batch_leaves_the_gradient_of_another(device, lists, name):
    loader = gpuloader.torch.Loader({"x": [[1.0, 2.0], [3.0]]}, 1, lists=lists)
    first, second = (features[name] for features, _ in loader)
    weight = torch.ones((), requires_grad=True, device=first.device)
    loss = (first * weight).sum()
    second.add_(10)
    loss.backward()
    assert weight.grad.item() == 3
    assert second.sum().item() == 13
    assert second.requires_grad_().is_leaf


def test_torch_kernels_take_each_list_form():
    def first_features(lists):
        features, _ = gpuloader.torch.Loader(SMALL, 3, lists=lists).peek()
        return features

    embeddings = torch.arange(5.0)[:, None]  # each id's vector is the id itself
    flat = first_features("flat")
    bags, *_ = torch.embedding_bag(
        embeddings, flat["items__values"], flat["items__offsets"], include_last_offset=True
    )
    assert bags.tolist() == [[1], [5], [0]]
    vectors = torch.embedding(embeddings, first_features("padded")["items"])
    assert vectors.sum(1).tolist() == [[1], [5], [0]]
    nested = first_features("ragged")["items"]
    assert nested.to_padded_tensor(0).tolist() == [[1, 0], [2, 3], [0, 0]]


def test_torch_generator_is_untouched():
    before = torch.get_rng_state()
    list(gpuloader.torch.Loader(SMALL, 2, shuffle=True))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.defaults
def test_tensorflow_kernels_take_every_tensor():
    import tensorflow as tf

    table = random_table(np.random.default_rng(1), 420, columns=10)
    checked = 0
    for lists, batch_size, shuffle in [
        ("flat", 3, False),
        ("flat", 16, True),
        ("padded", 3, False),
        ("ragged", 50, True),
    ]:
        loader = gpuloader.tensorflow.Loader(table, batch_size, lists=lists, shuffle=shuffle)
        for features, _ in loader:
            for tensor in tf.nest.flatten(features, expand_composites=True):
                # This comes first, since a kernel aborts the process on an unaligned tensor.
                if tensor.shape.num_elements():
                    assert np.from_dlpack(tensor).ctypes.data % TENSORFLOW_ALIGNMENT == 0
                assert np.array_equal(tf.reverse(tensor, [0]), tensor.numpy()[::-1])
                checked += 1
    assert checked > 3000


def test_batches_outlive_their_loader(device, make_loader):
    data = pa.table({"id": np.arange(20_000)})
    kept = [features["id"] for features, _ in make_loader(data, 64, buffer_bytes=1 << 16)]
    list(
        make_loader(data, 64, shuffle=True, buffer_bytes=1 << 16)
    )  # it would reuse any freed memory
    assert [index for ids in kept for index in as_list(ids)] == list(range(20_000))


def test_padded_batches_are_aligned_as_tensorflow_demands():
    lists = {"x": [[1] * (row % 4) for row in range(50)]}
    batches = list(gpuloader.Loader(lists, 3, transforms=Pad("x")))
    assert {batch["x"].ctypes.data % TENSORFLOW_ALIGNMENT for batch in batches} == {0}


def test_a_nested_tensor_knows_its_shortest_and_longest_list():
    loader = gpuloader.torch.Loader({"x": [[1], [1, 2, 3], [], [1, 2]]}, 2, lists="ragged")
    tensors = [features["x"] for features, _ in loader]
    lengths = [(tensor._get_min_seqlen(), tensor._get_max_seqlen()) for tensor in tensors]
    assert lengths == [(1, 3), (0, 2)]
