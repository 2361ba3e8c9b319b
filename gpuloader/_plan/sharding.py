"""One rank's share of the rows, and how it falls into batches."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    """Positions `start` to `start + rows` of the epoch's line, handed out in `steps` batches.

    `tail` has the sizes of the last batches; all before them are full. With `drop_last` there
    may be more `rows` than the batches hold.
    """

    start: int
    rows: int
    steps: int
    batch_size: int
    tail: tuple[int, ...] = ()

    def batch_sizes(self, first_step: int, stop_step: int) -> list[int]:
        full = self.steps - len(self.tail)
        tail = self.tail[max(first_step - full, 0) : max(stop_step - full, 0)]
        return [self.batch_size] * (min(stop_step, full) - first_step) + list(tail)

    def rows_before(self, step: int) -> int:
        full = self.steps - len(self.tail)
        return min(step, full) * self.batch_size + sum(self.tail[: max(step - full, 0)])

    def step_of(self, row: int) -> int:
        """The step that hands `row` out: -1 before the first, and `steps` after the last."""
        step = min(row // self.batch_size, self.steps - len(self.tail))
        while step < self.steps and self.rows_before(step + 1) <= row:
            step += 1
        return step


def share_of(
    rows: int, batch_size: int, rank: int, world_size: int, *, drop_last: bool, shuffled: bool
) -> Share:
    """Cut `rows` so that every rank takes the same number of steps, none of them empty."""
    full_steps = rows // (world_size * batch_size)
    if drop_last and not shuffled:
        # In order, the rows to drop are the last. A shuffle picks its own, anew each epoch.
        rows = full_steps * world_size * batch_size
    fewest, longer_ranks = divmod(rows, world_size)
    start, own = rank * fewest + min(rank, longer_ranks), fewest + (rank < longer_ranks)
    left = own - full_steps * batch_size

    if drop_last or rows == full_steps * world_size * batch_size:
        return Share(start, own, full_steps, batch_size)
    if fewest > full_steps * batch_size:
        return Share(start, own, full_steps + 1, batch_size, (left,))
    # Only some ranks have a row for one more step, so all spread their last full batch over two.
    if full_steps == 0 or batch_size == 1:
        raise ValueError(
            f"{rows} rows cannot give {world_size} ranks equal steps at batch_size={batch_size} "
            "without an empty batch; pass drop_last=True or use fewer ranks"
        )
    spread = batch_size + left
    return Share(start, own, full_steps + 1, batch_size, (spread - spread // 2, spread // 2))
