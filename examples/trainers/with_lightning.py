"""Lightning takes the loader as it is, and its checkpoints carry the loader's state."""

from typing import Any

import clicks
import lightning
import torch
from torch_model import Model

from gpuloader.torch import Loader


class Clicks(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = self.model(*batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.1)


trainer = lightning.Trainer(max_epochs=3, logger=False, enable_progress_bar=False)
trainer.fit(Clicks(), Loader(clicks.dataset(), 128, shuffle=True))
print(f"loss {trainer.callback_metrics['loss']:.3f}")
