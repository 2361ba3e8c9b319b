"""Train with Accelerate, whose `save_state` will include the loader.

Run it with `python` or `accelerate launch`.
"""

import accelerate
import clicks
import torch
from torch_model import Model

from gpuloader.torch import Loader

accelerator = accelerate.Accelerator()
model = Model()
loader = Loader(clicks.dataset(), 128, shuffle=True)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
accelerator.register_for_checkpointing(loader)
for _ in range(3):
    for batch in loader:
        optimizer.zero_grad()
        loss = model(*batch)
        accelerator.backward(loss)
        optimizer.step()
    accelerator.print(f"loss {loss.item():.3f}")
