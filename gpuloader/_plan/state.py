"""A loader's state as JSON. `docs/formats.md` describes the format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuloader._base.arguments import whole_number
from gpuloader._base.errors import require_version
from gpuloader._plan.legs import Leg

VERSION = 1
_DIGESTS = {
    "data": "the data or the filter differs",
    "columns": "the columns, types or fills differ",
}


class Cut(NamedTuple):
    """How an epoch's first leg cut the data. It is stored, since it comes from estimates."""

    window_steps: int
    partition_rows: int  # for a source that can be cut anywhere


class Position(NamedTuple):
    """A place in a run. At the start of an epoch there are no legs, and no cut."""

    epoch: int
    legs: tuple[Leg, ...] = ()
    cut: Cut | None = None

    def after(self, steps: int) -> Position:
        """With the last leg `steps` further on. A leg of no steps has fixed nothing."""
        *earlier, last = self.legs
        legs = (
            (*earlier, last._replace(steps=last.steps + steps))
            if last.steps + steps
            else tuple(earlier)
        )
        return Position(self.epoch, legs, self.cut if legs else None)


def to_state(position: Position, identity: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "legs": [list(leg) for leg in position.legs],
        "cut": position.cut and list(position.cut),
        **identity,
    }


def from_state(state: Any, identity: Mapping[str, Any]) -> Position:
    """Refuses a state that a loader with another `identity` wrote."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a loader's state; pass what state_dict() returned")
    require_version("the state", state["version"], VERSION)
    try:
        saved = {key: {"bucketing": None, **state}[key] for key in identity}
        legs = tuple(Leg(*(whole_number("legs", n, 1) for n in leg)) for leg in state["legs"])
        cut = Cut(*(whole_number("cut", n, 1) for n in state["cut"])) if legs else None
        position = Position(whole_number("epoch", state["epoch"], 0), legs, cut)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the state is damaged ({error!r}); load another checkpoint") from None

    if not identity["shuffle"]:
        del saved["buffer_bytes"]  # it shapes only a shuffle
    if differences := [
        _DIGESTS.get(key, f"{key} was {value!r} and is {identity[key]!r}")
        for key, value in saved.items()
        if value != identity[key]
    ]:
        raise ValueError(
            f"the state is from another loader: {'; '.join(differences)}. Make the loader as it "
            f"was, or leave the state out and call set_epoch({position.epoch + 1})"
        )
    return position
