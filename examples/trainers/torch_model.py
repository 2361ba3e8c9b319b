"""The model of the torch examples."""

import torch
from clicks import IDS


class Model(torch.nn.Module):
    """A logistic regression with a weight for each user and each item."""

    def __init__(self) -> None:
        super().__init__()
        self.users = torch.nn.Embedding(IDS, 1)
        self.items = torch.nn.EmbeddingBag(IDS, 1, include_last_offset=True)

    def forward(self, features: dict[str, torch.Tensor], label: torch.Tensor) -> torch.Tensor:
        """Return the loss on a batch."""
        items = self.items(features["items__values"], features["items__offsets"])
        logits = (self.users(features["user"]) + items)[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, label)
