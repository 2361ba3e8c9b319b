"""A loader's place in its run, and how that is saved as JSON. See `docs/reference/formats.md`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from gpuloader._base.arguments import whole_number
from gpuloader._base.errors import require_version
from gpuloader._plan.lanes import MAX_LANES
from gpuloader._plan.legs import Leg, remaining_positions

VERSION = 2
# A loader's **identity** is the settings and digests that its order depends on.
_IDENTITY_KEYS = (
    "seed", "shuffle", "drop_last", "buffer_bytes", "bucketing", "rows", "data", "columns"
)  # fmt: skip
# What to say of a difference in a key whose values would mean nothing to the user.
_DIFFERENCE_MESSAGES = {
    "data": "the data or the filter differs",
    "columns": "the columns, types or fills differ",
    "padded": "lists= pads in only one of them, so a random transform would draw other numbers",
}
_TABLE_VERSION_ADVICE = {
    "delta": "version {0} of a Delta table, which formats.Delta(path, version={0}) opens",
    "iceberg": "snapshot {0} of an Iceberg table, which formats.Iceberg(table, snapshot_id={0}) "
    "opens",
}


class Cut(NamedTuple):
    """How an epoch's first leg cut the data into windows.

    It comes from estimates, so states store it. They list the fields in this order.
    """

    window_steps: int
    partition_rows: int  # for a source that can be cut anywhere
    lanes: int = 0  # 0 if partitions are read whole, as they always are in version 1


class PassCount(NamedTuple):
    """The pass that a loader with `steps` is in, and how many batches that pass has given."""

    number: int
    steps: int


class Position(NamedTuple):
    """An exact place in a run: an epoch, and how far its legs have got.

    At the start of an epoch there are no legs and no cut. Only a loader with `steps`, whose passes
    are not epochs, has a `pass_count`.
    """

    epoch: int
    legs: tuple[Leg, ...] = ()
    cut: Cut | None = None
    pass_count: PassCount | None = None

    @property
    def pass_number(self) -> int:
        """The number that `set_epoch` uses for the pass that this place is in."""
        return self.pass_count.number if self.pass_count else self.epoch

    @property
    def steps_done(self) -> int:
        """The number of batches of its epoch that came before this place."""
        return sum(leg.steps for leg in self.legs)

    def after(self, steps: int) -> Position:
        """Returns the place `steps` further on in the last leg, without a `pass_count`."""
        *legs, last_leg = self.legs
        last_leg = last_leg.after(steps)
        if last_leg.steps:  # a leg of no steps has fixed nothing, so it is left out
            legs.append(last_leg)
        return Position(self.epoch, tuple(legs), self.cut if legs else None)


class PassStart(NamedTuple):
    """The start of a pass that is known only by its number, as after `set_epoch`.

    Without `steps`, it is the start of that epoch. With `steps`, it is `pass_number * steps`
    batches into the run, and which epoch that is in cannot be told until the ranks are known.
    """

    pass_number: int


StartingPoint: TypeAlias = Position | PassStart


class SavedState(NamedTuple):
    """A state that has been parsed.

    Attributes:
        identity: That of the loader that wrote it.
        tables: The format and version of each table that it read. They only explain a refusal.
    """

    version: int
    position: Position
    identity: dict[str, Any]
    tables: tuple[tuple[str, int], ...] = ()

    @property
    def is_between_epochs(self) -> bool:
        return not self.position.legs or self.is_at_epoch_end

    @property
    def is_at_epoch_end(self) -> bool:
        """Whether it was taken after its epoch's last batch."""
        if not self.position.legs:
            return False
        *earlier_legs, last_leg = self.position.legs
        rows = self.identity["rows"]
        drop_last = self.identity["drop_last"]
        shuffle = self.identity["shuffle"]
        # The plan of a global shuffle goes in order, unless it needs windows for bucketing.
        shuffled = bool(self.identity["bucketing"] if shuffle == "global" else shuffle)
        try:
            remaining = remaining_positions(rows, earlier_legs, drop_last, shuffled)
            return last_leg.steps == last_leg.shard(len(remaining), 0, drop_last, shuffled).steps
        except ValueError:
            return False


def to_state(position: Position, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what `state_dict` gives for a loader at `position`."""
    state: dict[str, Any] = {"version": VERSION, "epoch": position.pass_number}
    if position.pass_count:
        state["steps"] = [position.epoch, position.pass_count.steps]
    state["legs"] = [list(leg) for leg in position.legs]
    state["cut"] = list(position.cut) if position.cut else None
    return {**state, **identity}


def parse_state(state: Any) -> SavedState:
    """Reads what `to_state` wrote, in this version of the format or an earlier one."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a loader's state; pass what state_dict() returned")
    require_version("the state", state["version"], VERSION)
    try:
        identity = _parse_identity(state)
        position = _parse_position(state)
        tables = tuple((kind, version) for kind, version in state.get("tables", ()))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the state is damaged ({error!r}); load another checkpoint") from None
    return SavedState(state["version"], position, identity, tables)


def _parse_identity(state: Mapping[str, Any]) -> dict[str, Any]:
    with_defaults = {"bucketing": None, **state}
    identity = {key: with_defaults[key] for key in _IDENTITY_KEYS}
    whole_number("rows", identity["rows"], 0)
    if "padded" in state:
        identity["padded"] = state["padded"]
    return identity


def _parse_position(state: Mapping[str, Any]) -> Position:
    legs = tuple(map(_parse_leg, state["legs"]))
    cut = _parse_cut(state["cut"], state["version"]) if legs else None
    pass_number = whole_number("epoch", state["epoch"], 0)
    if "steps" not in state:
        return Position(pass_number, legs, cut)
    epoch, steps = (whole_number("steps", number, 0) for number in state["steps"])
    return Position(epoch, legs, cut, PassCount(pass_number, steps))


def _parse_leg(numbers: Any) -> Leg:
    return Leg(*[whole_number("legs", number, 1) for number in numbers])


def _parse_cut(numbers: Any, version: int) -> Cut:
    if version == 1:
        numbers = [*numbers, 0]  # it has no lanes
    window_steps, partition_rows, lanes = numbers
    if whole_number("cut", lanes, 0) > MAX_LANES:
        raise ValueError(f"there cannot be {lanes} lanes")
    return Cut(whole_number("cut", window_steps, 1), whole_number("cut", partition_rows, 1), lanes)


def require_same_loader(
    saved: SavedState, identity: Mapping[str, Any], has_random_transform: bool
) -> None:
    """Raises an error unless a loader with this `identity` can resume the state.

    Between epochs no order is at stake, so data that has grown gives only a warning.
    """
    changed = [key for key in saved.identity if _has_changed(key, saved.identity, identity)]
    if "buffer_bytes" in changed and not (identity["shuffle"] or has_random_transform):
        changed.remove("buffer_bytes")  # it shapes only a shuffle, and a random transform's draws
    if not changed:
        return

    next_epoch = saved.position.epoch
    if saved.is_at_epoch_end:
        next_epoch += 1
    old_rows = saved.identity["rows"]
    new_rows = identity["rows"]
    has_only_grown = new_rows > old_rows and set(changed) <= {"rows", "data"}
    if saved.is_between_epochs and has_only_grown:
        warnings.warn(
            f"the data has grown from {old_rows:,} to {new_rows:,} rows since the state was taken; "
            f"epoch {next_epoch} will have them all",
            stacklevel=4,
        )
        return

    if saved.position.pass_count:
        next_epoch = saved.position.pass_count.number
    differences = [
        _DIFFERENCE_MESSAGES.get(key, f"{key} was {saved.identity[key]!r} and is {identity[key]!r}")
        for key in changed
    ]
    raise ValueError(
        f"the state is from another loader: {'; '.join(differences)}. Make the loader as it "
        f"was, or leave the state out and call set_epoch({next_epoch}) to run that epoch from its "
        f"start{_advice_on_pinning_data(saved, changed)}"
    )


def _has_changed(key: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return key in new and old[key] != new[key]


def _advice_on_pinning_data(saved: SavedState, changed: list[str]) -> str:
    """Returns the end of the error message, which says how to keep to the same data."""
    versions = [
        _TABLE_VERSION_ADVICE[kind].format(version)
        for kind, version in saved.tables
        if kind in _TABLE_VERSION_ADVICE
    ]
    if versions:
        return f". It was taken on {', and on '.join(versions)}"
    if "data" in changed:
        return "; Dataset(..., index=path) keeps a dataset to the files that it began with"
    return ""
