"""Finds out from the call stack which libraries are asking for batches through a `DataLoader`."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import NamedTuple

_TRAINERS_BY_MODULE = {
    "lightning.pytorch.loops.fit_loop": "Lightning",
    "transformers.trainer": "Trainer",
}
_REMEDIES = {
    "Lightning": "pass the loader itself to fit",
    "Trainer": "pass the loader itself to gpuloader.transformers.Trainer",
}


class Callers(NamedTuple):
    """Who is asking for batches through a `DataLoader`. Only the call stack shows it.

    Attributes:
        is_accelerate: Whether Accelerate has prepared that `DataLoader`.
        blind_trainer: The trainer that is training from it, and so cannot see the loader's state.
    """

    is_accelerate: bool = False
    blind_trainer: str | None = None

    @classmethod
    def from_stack(cls) -> Callers:
        modules = set()
        functions = set()
        frame: FrameType | None = sys._getframe()
        while frame:
            module = str(frame.f_globals.get("__name__"))
            modules.add(module.replace("pytorch_lightning", "lightning.pytorch"))
            functions.add(frame.f_code.co_name)
            frame = frame.f_back
        return cls("accelerate.data_loader" in modules, _blind_trainer(modules, functions))

    def warn_of_hidden_state(self) -> None:
        if self.blind_trainer:
            warnings.warn(
                f"a DataLoader hides the loader's state and epoch from {self.blind_trainer}, so a "
                f"resumed run would repeat rows; {_REMEDIES[self.blind_trainer]}",
                stacklevel=3,
            )


def _blind_trainer(modules: set[str], functions: set[str]) -> str | None:
    """Returns the trainer on the stack, if it trains through a `DataLoader` that saves no state."""
    is_wrapped = "torch.utils.data.dataloader" in modules
    saves_state = "torchdata.stateful_dataloader.stateful_dataloader" in modules
    is_evaluating = (
        "lightning.pytorch.loops.evaluation_loop" in modules or "evaluation_loop" in functions
    )
    if not is_wrapped or saves_state or is_evaluating:
        return None
    for module, trainer in _TRAINERS_BY_MODULE.items():
        if module in modules:
            return trainer
    return None
