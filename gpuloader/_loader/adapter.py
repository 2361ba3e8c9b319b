"""What the framework loaders share: from a block to `(features, targets)` batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, Literal, TypeAlias

from gpuloader._base.arguments import dict_by_column, explaining_merlin_names, whole_number
from gpuloader._base.errors import unknown_column
from gpuloader._loader.base import (
    DEFAULT_BUCKET_BATCHES,
    DEFAULT_BUFFER_BYTES,
    BaseLoader,
    TransformsArgument,
)
from gpuloader._loader.block import (
    STEPS_PER_SPLIT,
    Block,
    BlockColumn,
    Bundle,
    Dense,
    Keyed,
    Lists,
    Padded,
)
from gpuloader._loader.keyed import DEFAULT_KEYED_NAME, grouped_keys
from gpuloader._loader.layout import Layout
from gpuloader._loader.planner import ShuffleArgument
from gpuloader._table import Ragged, Schema, flat_names

ListForm: TypeAlias = Literal["flat", "padded", "ragged", "keyed"] | int


class FrameworkLoader(BaseLoader[Any], ABC):
    """A framework supplies `_unbundle`, `_split`, `_grids`, and `_ragged` if it has such tensors.

    The first takes many batches of many columns, and the others many batches of one column. Text
    comes to them as arrays of objects.
    """

    @explaining_merlin_names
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
        forms = lists.values() if isinstance(lists, Mapping) else [lists]
        self._pads_lists = any(form not in ("flat", "ragged", "keyed") for form in forms)
        self._keyed_name = (
            keyed_name
            if isinstance(keyed_name, str)
            else dict(dict_by_column("keyed_name", keyed_name))
        )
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
        # The latest order in which a block had its arrays, and the places of a batch's among them.
        self._picking: tuple[list[str], list[int]] = [], []

    def _layout_asked_for(self) -> Layout:
        for name in self.dataset.targets:
            if name not in self.schema:
                raise unknown_column(name, self.schema, "targets", "the batches")
        forms = _list_forms(self._lists, self.schema, self.dataset.targets)
        weights, names = self._keyed_weights, self._keyed_name
        keyed = [
            name for name, form in forms.items() if form == "keyed" and name not in weights.values()
        ]
        if not (keyed or weights or self._lists == "keyed" or isinstance(names, dict)):
            return Layout(forms)
        self._require_keyed()
        return Layout(forms, grouped_keys(keyed, names, weights, self.schema, self.dataset.targets))

    @abstractmethod
    def _split(self, dense: Dense) -> Iterable[Any]: ...

    @abstractmethod
    def _grids(self, padded: Padded) -> Iterable[Any]: ...

    def _ragged(self, lists: Lists) -> Iterable[Any]:
        return self._joined(lists, Ragged._unchecked)

    def _joined(self, column: Dense | Lists, join: Callable[[Any, Any], Any]) -> Iterable[Any]:
        """Each batch as `join(values, offsets)`, at every level."""
        if isinstance(column, Dense):
            return self._each_batch(column)
        return map(join, self._joined(column.values, join), self._each_batch(column.offsets))

    def _require_keyed(self) -> None:
        raise ValueError("lists: 'keyed' is TorchRec's layout, so only the torch loader has it")

    def _keyed(self, keyed: Keyed, names: tuple[str, ...]) -> Iterable[Any]:
        raise NotImplementedError

    def _each_batch(self, dense: Dense) -> Iterable[Any]:
        return chain.from_iterable(map(self._split, dense.runs(STEPS_PER_SPLIT)))

    @abstractmethod
    def _unbundle(self, bundle: Bundle) -> Iterable[Sequence[Any]]:
        """For each batch, a tensor for each of the bundle's names."""

    def _batches(self, block: Block) -> Iterable[Any]:
        """No Python code runs for each column of a bundle, nor for each batch."""
        names: list[str] = []
        parts: list[Iterable[Sequence[Any]]] = []
        for bundle in block.bundles:
            names += bundle.names
            parts.append(chain.from_iterable(map(self._unbundle, bundle.runs())))
        columns: dict[str, Iterable[Any]] = {}
        for name, column in block.columns.items():
            columns.update(self._tensors(name, column))
        if columns:
            names += columns
            parts.append(zip(*columns.values(), strict=True))

        tensors = parts[0] if len(parts) == 1 else map(tuple, map(chain, *parts))
        feature_names, target_names = self._batch_names
        known_names, picks = self._picking
        if names != known_names:
            places = {name: place for place, name in enumerate(names)}
            picks = [places[name] for name in chain(feature_names, target_names)]
            self._picking = names, picks
        # The features' tensors and then the targets', batch after batch.
        ordered = chain.from_iterable(map(itemgetter(*picks), tensors) if names[1:] else tensors)
        features = _dicts(feature_names, ordered, len(block.sizes))
        if len(target_names) > 1:
            targets: Iterable[Any] = _dicts(target_names, ordered, len(block.sizes))
        else:
            targets = ordered if target_names else repeat(None)
        return zip(features, targets, strict=False)

    @cached_property
    def _batch_names(self) -> tuple[list[str], list[str]]:
        """Those of the features' tensors and of the targets', in order."""
        keyed, columns = self._layout.keyed_columns, {}
        for name, field in self.schema.items():
            if name not in keyed:
                is_flat = self._layout.forms.get(name, "flat") == "flat"
                columns[name] = dict.fromkeys(flat_names(name, field.depth) if is_flat else [name])
        for keys in self._layout.keys:
            columns[keys.name] = {keys.name: None}
        features, targets = self._features_and_targets(columns)
        return list(features), list(targets)

    def _features_and_targets(
        self, columns: dict[str, dict[str, Any]]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """From what each column gives, by its names in a batch. It empties `columns` of targets."""
        targets = dict(item for name in self.dataset.targets for item in columns.pop(name).items())
        return dict(item for parts in columns.values() for item in parts.items()), targets

    def _tensors(self, name: str, column: BlockColumn) -> dict[str, Iterable[Any]]:
        if isinstance(column, Dense):
            return {name: self._each_batch(column)}
        if isinstance(column, Padded):
            return {name: self._grids(column)}
        if isinstance(column, Keyed):
            (names,) = (keys.columns for keys in self._layout.keys if keys.name == name)
            return {name: self._keyed(column, names)}
        if self._layout.forms[name] == "ragged":
            return {name: self._ragged(column)}
        parts = column.flat()
        return dict(
            zip(flat_names(name, len(parts) - 1), map(self._each_batch, parts), strict=True)
        )


def _dicts(names: list[str], tensors: Iterator[Any], count: int) -> Iterator[dict[str, Any]]:
    """Each takes as many of the `tensors` as there are names, when it is asked for."""
    return map(dict, map(zip, repeat(names, count), repeat(tensors)))


def _list_forms(
    lists: ListForm | Mapping[str, ListForm], schema: Schema, targets: tuple[str, ...]
) -> dict[str, str | int]:
    """Those that are named come first, in the order given."""
    forms = (
        {name: _form(form) for name, form in lists.items()} if isinstance(lists, Mapping) else {}
    )
    default = "flat" if isinstance(lists, Mapping) else _form(lists)
    for name, form in forms.items():
        if name not in schema:
            raise unknown_column(name, schema, "lists", "the dataset")
        if not schema[name].is_list and form != "keyed":
            raise ValueError(f"lists: column {name!r} is {schema[name].type}, not a list")
        if schema[name].padding:
            raise ValueError(f"lists: column {name!r} has its form from Pad; leave it out here")
    for name, field in schema.items():
        if field.is_list and not field.padding:
            are_ids = field.dtype.kind in "iu" and field.depth == 1 and not field.shape
            is_unfit = default == "keyed" and (name in targets or not are_ids)
            forms.setdefault(name, "flat" if is_unfit else default)
    return forms


def _form(form: Any) -> str | int:
    if hasattr(form, "__index__"):
        return whole_number("lists", form, 1)
    if form not in ("flat", "padded", "ragged", "keyed"):
        raise ValueError(
            f"lists must be 'flat', 'padded', 'ragged', 'keyed' or a width, not {form!r}"
        )
    return form
