"""Train a sharded DLRM in TorchRec's pipeline. Stop it at any time, and start it again.

torchrun --nproc-per-node 2 examples/trainers/with_dlrm.py checkpoints/
"""

import itertools
import json
import os
import sys
from pathlib import Path

import clicks
import torch
import torch.distributed.checkpoint as checkpoints
import torchrec
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain

from gpuloader.torch import Loader

KEYS = ["user", "items"]
PASSES = 3
STEPS = 40  # in each pass
SAVE_EVERY = 25


def as_batch(features: dict, label: torch.Tensor) -> Batch:
    """Return TorchRec's form of a batch: dense features, sparse features and labels."""
    return Batch(features["weight"][:, None], features["keyed"], label)


folder = Path(sys.argv[1])
device = torch.device("cpu")
torch.distributed.init_process_group("gloo")
lists = dict.fromkeys(KEYS, "keyed")
loader = Loader(clicks.dataset(), 64, shuffle=True, steps=STEPS, lists=lists, device=device)

torch.manual_seed(0)
tables = [
    torchrec.EmbeddingBagConfig(clicks.IDS, 8, f"{key}_table", feature_names=[key]) for key in KEYS
]
bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
dlrm = DLRM(
    bags,
    dense_in_features=1,
    dense_arch_layer_sizes=[8],
    over_arch_layer_sizes=[16, 1],
    dense_device=device,
)
model = DistributedModelParallel(DLRMTrain(dlrm), device=device)
optimizer = torch.optim.SGD(model.parameters(), 1.0)


def state_after(consumed: int) -> dict:
    """Return the state to save after training on `consumed` batches of this pass.

    The pipeline takes batches ahead, so the loader has to be told that number.
    """
    return {"model": model.state_dict(), "loader": json.dumps(loader.state_dict(consumed))}


saved = sorted(folder.glob("*/.metadata"))  # a checkpoint writes this file last
if saved:
    state = state_after(0)
    checkpoints.load(state, checkpoint_id=saved[-1].parent)
    model.load_state_dict(state["model"])
    loader.load_state_dict(json.loads(state["loader"]))

pipeline = TrainPipelineSparseDist(model, optimizer, device)
for _ in range(loader.state_dict()["epoch"], PASSES):
    batches = iter(loader.map(as_batch, background=True))
    for consumed in itertools.count(1):
        try:
            loss, _, _ = pipeline.progress(batches)
        except StopIteration:
            break
        if consumed % SAVE_EVERY == 0:
            number = len(list(folder.glob("*/.metadata")))
            checkpoints.save(state_after(consumed), checkpoint_id=folder / f"{number:06}")
    if torch.distributed.get_rank() == 0:
        print(f"loss {loss.item():.6f}")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
# The model keeps gloo's threads alive, and they can abort a Python that is shutting down.
sys.stdout.flush()
os._exit(0)
