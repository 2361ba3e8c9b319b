"""Train through a `DataLoader`, for code that insists on one.

The loader alone is faster, and knows its state.
"""

import clicks
import torch
from torch_model import Model

from gpuloader.torch import Loader

if __name__ == "__main__":
    loader = Loader(clicks.dataset(), 128, shuffle=True, device="cpu")
    batches = torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(3):
        for batch in batches:
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
        print(f"loss {loss.item():.3f}")
