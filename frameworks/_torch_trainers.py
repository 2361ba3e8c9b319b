"""The samplers that trainers look for on a `DataLoader`, made to work on our loader."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from gpuloader._plan.state import PassStart

from ._torch_workers import WorkerAwareLoader


class EpochSampler:
    """A `sampler` for Lightning, which announces epochs only to that attribute of a loader."""

    def __init__(self, loader: WorkerAwareLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        loader = self._loader
        cursor = loader._cursor
        # A short loader makes several passes in one epoch of Lightning's, and its state says which.
        if cursor.loaded_trainer_epoch is None:
            loader.set_epoch(epoch)
        elif cursor.loaded_trainer_epoch != epoch:
            cursor.move_to(PassStart(epoch))
        cursor.trainer_epoch = epoch
        cursor.loaded_trainer_epoch = None

        next_pass = loader._next_pass()
        if next_pass.steps_skipped + next_pass.steps > len(loader):
            warnings.warn(
                "Lightning counts steps itself, so at this world and batch size it will end the "
                "epoch before all its rows have come; resume from an epoch's end to lose none",
                stacklevel=2,
            )


class Ticket(list[int]):
    """A stand-in for a batch, which `redeem` reads.

    It is an empty list of row indices, so it passes through a dataset unchanged.
    """

    def __init__(self, redeem: Callable[[], Any]) -> None:
        self.redeem = redeem


class TicketSampler:
    """A `batch_sampler` for Accelerate's `skip_first_batches`.

    That builds a `DataLoader` from a loader's `dataset`, `batch_sampler` and `collate_fn`, and
    throws away the first things that the sampler gives. Ours gives a ticket for each batch of the
    pass, and `collate_fn` redeems it. So the batches that are skipped are never read.
    """

    def __init__(self, loader: WorkerAwareLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Ticket]:
        next_pass = self._loader._next_pass()
        batches: Iterator[Any] | None = None

        def batch_at(step: int) -> Any:
            nonlocal batches
            if batches is None:
                # A loaded state may have passed over these batches already.
                self._loader.skip(max(step - next_pass.steps_skipped, 0))
                batches = self._loader._pass_in_this_process()
            return next(batches)

        for step in range(next_pass.steps_skipped + next_pass.steps):
            yield Ticket(partial(batch_at, step))
        if batches is None:  # every batch was skipped
            self._loader._cursor.move_to(next_pass.next_start)
        else:
            next(batches, None)  # so that the pass ends
