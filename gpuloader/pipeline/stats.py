"""Where a pass's time went."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Stats:
    """Totals for a pass so far, counted a block at a time.

    `decode` (reading and converting), `gather` (shuffling and cutting into batches) and `transform`
    are seconds summed over the background threads. `wait` is the seconds for which the loop stood
    waiting on them; near zero, it means that the loader keeps up.
    """

    rows: int = 0
    bytes: int = 0
    decode: float = 0.0
    gather: float = 0.0
    transform: float = 0.0
    wait: float = 0.0
