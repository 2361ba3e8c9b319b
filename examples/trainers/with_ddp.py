"""Train with DDP. Stop it at any time, and start it again on any number of processes.

torchrun --nproc-per-node 2 examples/trainers/with_ddp.py checkpoint.pt
"""

import os
import sys

import clicks
import torch
from torch_model import Model

from gpuloader.torch import Loader

checkpoint = sys.argv[1]
torch.distributed.init_process_group("gloo")
loader = Loader(clicks.dataset(), 64, shuffle=True, device="cpu")
model = torch.nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.Adam(model.parameters(), 0.1)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if os.path.exists(checkpoint):
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

for epoch in range(loader.state_dict()["epoch"], 3):
    loader.set_epoch(epoch)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        if step % 16 == 0 and torch.distributed.get_rank() == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            # Writing and then renaming means that a stop never leaves half a checkpoint.
            torch.save(states, checkpoint + "~")
            os.replace(checkpoint + "~", checkpoint)
            print(f"loss {loss.item():.3f}")
torch.distributed.destroy_process_group()
# The model keeps gloo's threads alive, and they can abort a Python that is shutting down.
sys.stdout.flush()
os._exit(0)
