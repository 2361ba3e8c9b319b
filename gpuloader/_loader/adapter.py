"""The base class of the framework loaders, which makes `(features, targets)` from a block."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from gpuloader._base.arguments import dict_by_column, reject_merlin_arguments, whole_number
from gpuloader._base.errors import unknown_column
from gpuloader._loader.base import (
    DEFAULT_BUCKET_BATCHES,
    DEFAULT_BUFFER_BYTES,
    BaseLoader,
    TransformsArgument,
)
from gpuloader._loader.block import (
    Block,
    BlockColumn,
    Bundle,
    Dense,
    Keyed,
    Lists,
    Padded,
)
from gpuloader._loader.keyed import DEFAULT_KEYED_NAME, group_keyed_columns
from gpuloader._loader.layout import Layout, is_padded
from gpuloader._loader.planner import ShuffleArgument
from gpuloader._table import Ragged, Schema, flat_names

ListForm: TypeAlias = Literal["flat", "padded", "ragged", "keyed"] | int
Value = TypeVar("Value")


class _TensorOrder(NamedTuple):
    """The `names` of a block's arrays, and the `indices` among them of the features and targets."""

    names: list[str]
    indices: list[int]


class FrameworkLoader(BaseLoader[Any]):
    """A loader whose batches are a framework's tensors.

    A framework supplies `_split_bundle`, `_split_dense` and `_split_padded`, and `_split_ragged` if
    it has ragged tensors. The first takes many batches of many columns, and the others many batches
    of one column. Text comes to them as arrays of objects.
    """

    @reject_merlin_arguments
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: ShuffleArgument = False,
        seed: int = 0,
        drop_last: bool = False,
        steps: int | None = None,
        transforms: TransformsArgument = None,
        bucket_by: str | None = None,
        bucket_batches: int = DEFAULT_BUCKET_BATCHES,
        lists: ListForm | Mapping[str, ListForm] = "flat",
        keyed_name: str | Mapping[str, str] = DEFAULT_KEYED_NAME,
        keyed_weights: Mapping[str, str] | None = None,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        threads: int | None = None,
    ) -> None:
        self._lists = dict(lists) if isinstance(lists, Mapping) else lists
        if not isinstance(keyed_name, str):
            keyed_name = dict(dict_by_column("keyed_name", keyed_name))
        self._keyed_name = keyed_name
        self._keyed_weights = dict(dict_by_column("keyed_weights", keyed_weights))
        super().__init__(
            dataset,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            steps=steps,
            transforms=transforms,
            bucket_by=bucket_by,
            bucket_batches=bucket_batches,
            device=device,
            rank=rank,
            world_size=world_size,
            buffer_bytes=buffer_bytes,
            threads=threads,
        )
        self._latest_order = _TensorOrder([], [])  # blocks nearly always have the same

    @abstractmethod
    def _split_bundle(self, bundle: Bundle) -> Iterable[Sequence[Any]]:
        """Returns, for each batch, a tensor for each of the bundle's names."""

    @abstractmethod
    def _split_dense(self, dense: Dense) -> Iterable[Any]:
        """Returns a tensor for each batch."""

    @abstractmethod
    def _split_padded(self, padded: Padded) -> Iterable[Any]:
        """Returns a tensor for each batch, in the shape of its grid."""

    def _split_ragged(self, lists: Lists) -> Iterable[Any]:
        """Returns a ragged tensor for each batch."""
        return self._split_levels(lists, Ragged._unchecked)

    def _split_keyed(self, keyed: Keyed, keys: tuple[str, ...]) -> Iterable[Any]:
        """Returns a `KeyedJaggedTensor` for each batch."""
        raise NotImplementedError

    def _require_keyed_support(self) -> None:
        raise ValueError("lists: 'keyed' is TorchRec's layout, so only the torch loader has it")

    def _split_levels(
        self, column: Dense | Lists, join: Callable[[Any, Any], Any]
    ) -> Iterable[Any]:
        """Returns `join(values, offsets)` for each batch, at every level of the lists."""
        if isinstance(column, Dense):
            return self._split_lazily(column)
        values = self._split_levels(column.values, join)
        return map(join, values, self._split_lazily(column.offsets))

    def _split_lazily(self, dense: Dense) -> Iterable[Any]:
        """Returns a tensor for each batch. They are made a group at a time, when they are due."""
        return chain.from_iterable(map(self._split_dense, dense.batch_groups()))

    def _split_column(self, name: str, column: BlockColumn) -> dict[str, Iterable[Any]]:
        """Returns the tensors of all batches, under each name that the column has in a batch."""
        if isinstance(column, Dense):
            return {name: self._split_lazily(column)}
        if isinstance(column, Padded):
            return {name: self._split_padded(column)}
        if isinstance(column, Keyed):
            (group,) = (group for group in self._layout.keyed_groups if group.name == name)
            return {name: self._split_keyed(column, group.columns)}
        if self._layout.forms[name] == "ragged":
            return {name: self._split_ragged(column)}
        arrays = column.flatten()
        names = flat_names(name, len(arrays) - 1)
        return dict(zip(names, map(self._split_lazily, arrays), strict=True))

    def _batches_of(self, block: Block) -> Iterable[Any]:
        # These chains of iterators run no Python code for each batch or bundled column.
        names, tensors_by_batch = self._split_block(block)
        if len(names) > 1:  # with one index, `itemgetter` would not give a tuple
            tensors_by_batch = map(itemgetter(*self._batch_order(names)), tensors_by_batch)
        # One stream has the features' tensors and then the targets', batch after batch. `features`
        # and `targets` draw from it in turn.
        stream = chain.from_iterable(tensors_by_batch)
        feature_names, target_names = self._batch_names
        features = _take_dicts(feature_names, stream, len(block.sizes))
        targets: Iterable[Any]
        if len(target_names) > 1:
            targets = _take_dicts(target_names, stream, len(block.sizes))
        elif target_names:
            targets = stream
        else:
            targets = repeat(None)
        return zip(features, targets, strict=False)

    def _split_block(self, block: Block) -> tuple[list[str], Iterable[Sequence[Any]]]:
        """Returns the names of a block's arrays, and each batch's tensors in that order."""
        # Each source gives, batch after batch, the tensors for some of the names.
        names: list[str] = []
        sources: list[Iterable[Sequence[Any]]] = []
        for bundle in block.bundles:
            names += bundle.names
            sources.append(chain.from_iterable(map(self._split_bundle, bundle.batch_groups())))
        columns: dict[str, Iterable[Any]] = {}
        for name, column in block.columns.items():
            columns.update(self._split_column(name, column))
        if columns:
            names += columns
            sources.append(zip(*columns.values(), strict=True))
        if len(sources) == 1:
            return names, sources[0]
        return names, map(tuple, map(chain, *sources))

    def _batch_order(self, names: list[str]) -> list[int]:
        """Returns the index in `names` of each feature, and then of each target."""
        order = self._latest_order
        if names != order.names:
            feature_names, target_names = self._batch_names
            index_of = {name: index for index, name in enumerate(names)}
            order = _TensorOrder(names, [index_of[name] for name in feature_names + target_names])
            self._latest_order = order
        return order.indices

    @cached_property
    def _batch_names(self) -> tuple[list[str], list[str]]:
        """The names of the features' tensors, and those of the targets', in order."""
        keyed_columns = self._layout.keyed_columns
        names_by_column: dict[str, dict[str, None]] = {}
        for name, field in self.schema.items():
            if name not in keyed_columns:
                is_flat = self._layout.forms.get(name, "flat") == "flat"
                names = flat_names(name, field.depth) if is_flat else [name]
                names_by_column[name] = dict.fromkeys(names)
        for group in self._layout.keyed_groups:
            names_by_column[group.name] = {group.name: None}
        features, targets = self._separate_targets(names_by_column)
        return list(features), list(targets)

    def _separate_targets(
        self, by_column: Mapping[str, Mapping[str, Value]]
    ) -> tuple[dict[str, Value], dict[str, Value]]:
        """Merges each column's entries of a batch into a dict of features and one of targets."""
        columns = dict(by_column)
        targets: dict[str, Value] = {}
        for name in self.dataset.targets:
            targets.update(columns.pop(name))
        features: dict[str, Value] = {}
        for entries in columns.values():
            features.update(entries)
        return features, targets

    @cached_property
    def _pads_lists(self) -> bool:  # type: ignore[override]
        forms = self._lists.values() if isinstance(self._lists, Mapping) else [self._lists]
        return any(is_padded(_check_form(form)) for form in forms)

    def _requested_layout(self) -> Layout:
        targets = self.dataset.targets
        for name in targets:
            if name not in self.schema:
                raise unknown_column(name, self.schema, "targets", "the batches")
        forms = _list_forms(self._lists, self.schema, targets)

        weights = self._keyed_weights
        keyed = [name for name, form in forms.items() if form == "keyed"]
        keyed = [name for name in keyed if name not in weights.values()]
        has_keyed_argument = weights or self._lists == "keyed" or isinstance(self._keyed_name, dict)
        if not (keyed or has_keyed_argument):
            return Layout(forms)
        self._require_keyed_support()
        groups = group_keyed_columns(keyed, self._keyed_name, weights, self.schema, targets)
        return Layout(forms, groups)


def _take_dicts(names: list[str], tensors: Iterator[Any], count: int) -> Iterator[dict[str, Any]]:
    """Returns `count` dicts. Each takes a tensor for each name, only when it is asked for."""
    return map(dict, map(zip, repeat(names, count), repeat(tensors)))


def _list_forms(
    lists: ListForm | Mapping[str, ListForm], schema: Schema, targets: tuple[str, ...]
) -> dict[str, str | int]:
    """Returns the form of each list column. Those that `lists` names come first, in its order."""
    forms: dict[str, str | int] = {}
    default: str | int = "flat"
    if isinstance(lists, Mapping):
        forms = {name: _check_form(form) for name, form in lists.items()}
    else:
        default = _check_form(lists)

    for name, form in forms.items():
        if name not in schema:
            raise unknown_column(name, schema, "lists", "the dataset")
        if not schema[name].is_list and form != "keyed":
            raise ValueError(f"lists: column {name!r} is {schema[name].type}, not a list")
        if schema[name].padding:
            raise ValueError(f"lists: column {name!r} has its form from Pad; leave it out here")

    for name, field in schema.items():
        if field.is_list and not field.padding:
            holds_ids = field.dtype.kind in "iu" and field.depth == 1 and not field.shape
            can_be_keyed = holds_ids and name not in targets
            forms.setdefault(name, "flat" if default == "keyed" and not can_be_keyed else default)
    return forms


def _check_form(form: Any) -> str | int:
    """Returns a valid form of lists, with any kind of integer as an `int`."""
    if hasattr(form, "__index__"):
        return whole_number("lists", form, 1)
    if form not in ("flat", "padded", "ragged", "keyed"):
        raise ValueError(
            f"lists must be 'flat', 'padded', 'ragged', 'keyed' or a width, not {form!r}"
        )
    return form
