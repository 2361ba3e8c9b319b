"""Train with TorchRec, on a scalar and a list of ids in one `KeyedJaggedTensor`."""

import clicks
import torch
import torchrec

from gpuloader.torch import Loader

keys = ["user", "items"]
loader = Loader(clicks.dataset(), 128, shuffle=True, lists=dict.fromkeys(keys, "keyed"))
tables = [
    torchrec.EmbeddingBagConfig(clicks.IDS, 4, f"{key}_table", feature_names=[key]) for key in keys
]
bags = torchrec.EmbeddingBagCollection(tables, device=torch.device(loader.device))
optimizer = torch.optim.Adam(bags.parameters(), 0.03)
for _ in range(3):
    for features, label in loader:
        logits = bags(features["keyed"]).values().sum(1)
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, label)
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")
