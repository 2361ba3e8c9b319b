"""The part of a loader that reports and moves its position: epochs, skipping and states."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from gpuloader._base.arguments import whole_number
from gpuloader._loader.cursor import Cursor, Pass
from gpuloader._loader.planner import Planner
from gpuloader._loader.ranks import Ranks
from gpuloader._loader.route import Route
from gpuloader._plan.state import PassCount, PassStart, Position, parse_state, to_state


class ResumableLoader(ABC):
    """A base class with the methods that decide where the next pass starts. None reads data."""

    _planner: Planner
    _cursor: Cursor
    _steps: int | None  # in each pass, or None if a pass is an epoch

    def __len__(self) -> int:
        """Returns the batches in a whole pass, the same on every rank: `steps`, or an epoch's."""
        return self._steps or self._planner.epoch_steps(self._ranks().world_size)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass epoch `epoch`, counted from 0. With `steps`, it counts passes.

        If the next pass was going to resume that same epoch, it still does.

        >>> loader = Loader({"x": [1, 2, 3]}, batch_size=2, shuffle=True)
        >>> loader.set_epoch(5)
        >>> loader.state_dict()["epoch"]
        5
        """
        number = whole_number("epoch", epoch, 0)
        self._cursor.catch_up()
        start = self._cursor.upcoming
        if isinstance(start, Position) and start.pass_count and number > start.pass_number:
            # Count from here and not from the run's start, since the batch size may have changed.
            start = self._next_pass(start).next_start
            start = self._advance(start, (number - start.pass_number) * len(self))
        self._cursor.move_to(start if start.pass_number == number else PassStart(number))

    def skip(self, batches: int) -> None:
        """Moves the start of the next pass `batches` on, into a later pass if need be.

        The skipped batches are not read.

        >>> loader = Loader({"x": [1, 2, 3]}, batch_size=1)
        >>> loader.skip(2)
        >>> [batch["x"].tolist() for batch in loader]
        [[3]]
        """
        batches = whole_number("batches", batches, 0)
        self._cursor.move_to(self._advance(self._next_start(), batches))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Returns the place after the latest batch, as small JSON that is the same on all ranks.

        Args:
            consumed: How many of this pass's batches the model has trained on, if the consumer
                takes batches ahead. The state is then the place after those.

        >>> loader = Loader({"x": [1, 2, 3]}, batch_size=1)
        >>> [loader.state_dict()["legs"] for batch in loader]
        [[[1, 1, 1]], [[1, 1, 2]], [[1, 1, 3]]]
        >>> loader.state_dict(consumed=2)["legs"]
        [[1, 1, 2]]
        """
        this_pass = self._cursor.current if consumed is None else self._cursor.unconsumed
        taken = this_pass.taken if this_pass else 0
        consumed = taken if consumed is None else whole_number("consumed", consumed, 0)
        if consumed > taken:
            raise ValueError(
                f"consumed is {consumed}, but this pass has given only {taken} batches; "
                "count from the start of each `for` loop over the loader, also after a resume"
            )
        position = this_pass.after(consumed) if this_pass else self._next_start()
        return to_state(position, {**self._planner.identity, **self._random_identity()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass the rest of the one in `state`, at any world size and batch size.

        >>> loader, resumed = Loader({"x": [1, 2, 3]}, 1), Loader({"x": [1, 2, 3]}, 2)
        >>> _ = next(iter(loader))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch["x"].tolist() for batch in resumed]
        [[2, 3]]
        """
        position = self._planner.resume_position(parse_state(state), self._random_identity())
        pass_count = None
        if self._steps:
            # A loader without `steps` may have written the state. Its epoch is then our pass.
            pass_count = position.pass_count or PassCount(position.epoch, steps=0)
        self._cursor.move_to(position._replace(pass_count=pass_count))

    @abstractmethod
    def _ranks(self) -> Ranks:
        """Returns this process's rank and the world size, as they are now."""

    @abstractmethod
    def _route(self, start: Position | None = None) -> Route:
        """Plans the batches from `start` on, or by default from where the next pass starts."""

    @abstractmethod
    def _random_identity(self) -> dict[str, Any]:
        """Returns what a state must also record if the loader has a random transform."""

    def _next_start(self) -> Position:
        """Returns the exact place at which the next pass starts."""
        self._cursor.catch_up()
        start = self._cursor.next_start
        if isinstance(start, Position):
            return start
        if not self._steps:
            return Position(epoch=start.pass_number)
        run_start = Position(epoch=0, pass_count=PassCount(0, steps=0))
        return self._advance(run_start, start.pass_number * self._steps)

    def _next_pass(self, start: Position | None = None) -> Pass:
        """Plans the pass that would begin at `start`, or by default the next. It does not begin."""
        if start is None:
            start = self._next_start()
        return Pass(self._route(start), start.pass_count, self._steps)

    def _advance(self, start: Position, batches: int) -> Position:
        """Returns the place so many batches later. A pass's end counts as the next one's start."""
        first_pass = self._next_pass(start)
        if batches == 0 or batches < first_pass.steps:
            return first_pass.after(batches)
        whole_passes, steps = divmod(batches - first_pass.steps, max(len(self), 1))
        number = start.pass_number + 1 + whole_passes
        if start.pass_count:
            return first_pass.route.after(batches)._replace(pass_count=PassCount(number, steps))
        return self._next_pass(Position(epoch=number)).after(steps)

    def _skip_empty_pass(self) -> None:
        """Moves on if the next pass resumes at its very end, and so would give no batch.

        Trainers that count epochs themselves would count that empty pass as one.
        """
        next_pass = self._next_pass()
        if not next_pass.steps and len(self):
            self._cursor.move_to(next_pass.next_start)
