"""Divides an epoch's rows into one shard for each rank, and a shard into batches."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """One rank's rows: positions `start` to `start + rows` of the epoch, in `steps` batches.

    `tail` has the sizes of the last batches; all before them are full. With `drop_last` there
    may be more `rows` than the batches hold.
    """

    start: int
    rows: int
    steps: int
    batch_size: int
    tail: tuple[int, ...] = ()

    def batch_sizes(self, first_step: int, stop_step: int) -> list[int]:
        """Returns the number of rows in each batch from `first_step` up to `stop_step`."""
        full_steps = self.steps - len(self.tail)
        full_batches = [self.batch_size] * (min(stop_step, full_steps) - first_step)
        tail_start = max(first_step - full_steps, 0)
        tail_stop = max(stop_step - full_steps, 0)
        return full_batches + list(self.tail[tail_start:tail_stop])

    def rows_before(self, step: int) -> int:
        """Returns the number of rows in the batches before `step`."""
        full_steps = self.steps - len(self.tail)
        tail_steps = max(step - full_steps, 0)
        return min(step, full_steps) * self.batch_size + sum(self.tail[:tail_steps])

    def step_of(self, row: int) -> int:
        """Returns the step whose batch has `row`: -1 before the first, `steps` after the last."""
        full_steps = self.steps - len(self.tail)
        step = min(row // self.batch_size, full_steps)
        while step < self.steps and self.rows_before(step + 1) <= row:
            step += 1
        return step


def shard_of(
    rows: int, batch_size: int, rank: int, world_size: int, *, drop_last: bool, shuffled: bool
) -> Shard:
    """Returns a rank's shard of `rows`. All ranks get equally many batches, and none is empty."""
    full_steps = rows // (world_size * batch_size)
    rows_in_full_steps = full_steps * world_size * batch_size
    if drop_last and not shuffled:
        # In order, the last rows are dropped. A shuffle drops other rows in each epoch.
        rows = rows_in_full_steps

    min_shard_rows, ranks_with_extra_row = divmod(rows, world_size)
    start = rank * min_shard_rows + min(rank, ranks_with_extra_row)
    shard_rows = min_shard_rows + 1 if rank < ranks_with_extra_row else min_shard_rows
    if drop_last or rows == rows_in_full_steps:
        return Shard(start, shard_rows, full_steps, batch_size)

    leftover_rows = shard_rows - full_steps * batch_size
    all_have_leftovers = min_shard_rows > full_steps * batch_size
    if all_have_leftovers:
        return Shard(start, shard_rows, full_steps + 1, batch_size, tail=(leftover_rows,))

    # Only some ranks have a row for one more step, so all spread their last full batch over two.
    if full_steps == 0 or batch_size == 1:
        raise ValueError(
            f"{rows} rows cannot give {world_size} ranks equal steps at batch_size={batch_size} "
            "without an empty batch; pass drop_last=True or use fewer ranks"
        )
    tail_rows = batch_size + leftover_rows
    last_batch_rows = tail_rows // 2
    tail = (tail_rows - last_batch_rows, last_batch_rows)
    return Shard(start, shard_rows, full_steps + 1, batch_size, tail)
