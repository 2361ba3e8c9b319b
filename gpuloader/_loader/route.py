"""Works out where a loader will be after any number of batches, without reading data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, count, repeat

from gpuloader._loader.planner import PlannedEpoch
from gpuloader._plan.state import Position


class Route:
    """The batches that lie ahead on one set of ranks: the rest of an epoch, and then whole epochs.

    Args:
        first: The plan for the rest of the current epoch.
        plan: Plans an epoch from a position in it.
        epoch_steps: The number of batches in a whole epoch.
    """

    def __init__(
        self, first: PlannedEpoch, plan: Callable[[Position], PlannedEpoch], epoch_steps: int
    ) -> None:
        self.first = first
        self.plan = plan
        self._epoch_steps = epoch_steps
        # Planning an epoch can be costly, and a loop may ask for its state at every step.
        self._epoch_starts: dict[int, Position] = {}

    def after(self, batches: int) -> Position:
        """Returns the place after so many batches. After an epoch's last, it is in that epoch."""
        start = self.first.start
        steps_left = self.first.plan.steps_left
        if batches <= steps_left:
            return start.after(batches)
        # Find the last of the batches among the later epochs, and then go one further.
        last_batch = batches - steps_left - 1
        whole_epochs, last_step = divmod(last_batch, self._epoch_steps)
        epoch = start.epoch + 1 + whole_epochs
        if epoch not in self._epoch_starts:
            self._epoch_starts[epoch] = self.plan(Position(epoch)).start
        return self._epoch_starts[epoch].after(last_step + 1)

    def epochs_and_steps(self) -> Iterator[tuple[int, int]]:
        """Returns, for each batch, its epoch and how many batches of that epoch came before it."""
        start = self.first.start
        first_steps = range(start.steps_done, start.steps_done + self.first.plan.steps_left)
        first_epoch = zip(repeat(start.epoch), first_steps)
        if not self._epoch_steps:
            return first_epoch
        all_steps = range(self._epoch_steps)
        later_epochs = (zip(repeat(epoch), all_steps) for epoch in count(start.epoch + 1))
        return chain(first_epoch, chain.from_iterable(later_epochs))
