"""A version of Hugging Face's `Trainer` that takes our torch loader."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from gpuloader._base.errors import needs_extra

from .torch import Loader

with needs_extra("transformers", "transformers"):
    import torch
    import transformers
    from accelerate.utils import find_batch_size, recursively_apply

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that takes a `gpuloader.torch.Loader` wherever it takes a dataset.

    The model gets the features by name, and a single target as `labels`. The loader decides the
    batch size and the order, and no collator runs. To use a subclass of the original, inherit from
    both, with this one first.

    >>> import torch
    >>> from gpuloader.torch import Loader
    >>> from transformers import TrainingArguments
    >>> loader = Loader(Dataset({"x": [1.0, 2.0], "y": [0, 1]}, targets="y"), batch_size=2)
    >>> model, arguments = torch.nn.Linear(1, 1), TrainingArguments("out", use_cpu=True)
    >>> Trainer(model, arguments, train_dataset=loader).get_train_dataloader().peek()["labels"]
    tensor([0, 1])
    """

    args: Any
    gather_function: Any
    prediction_step: Any

    def get_train_dataloader(self) -> Any:
        return _loader_for_model(self.train_dataset) or super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]
        return _loader_for_model(chosen) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return _loader_for_model(test_dataset) or super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        """Evaluates on batches whose lengths may differ between ranks.

        The original counts on Accelerate to make them equally long, by repeating rows.
        """
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        if self.args.batch_eval_metrics:
            raise ValueError("batch_eval_metrics needs a DataLoader of Accelerate's; turn it off")
        is_sharded = dataloader._ranks().world_size > 1
        gatherer = _ResultGatherer(self.accelerator if is_sharded else None)
        original_args = self.args
        original_gather = self.gather_function

        # Trainer repeats a batch's loss this many times. `step` has repeated it for each row.
        self.args = copy.copy(self.args)
        self.args.per_device_eval_batch_size = 1
        self.args.average_tokens_across_devices = False  # each rank's loss is for its own rows
        self.gather_function = gatherer.gather
        self.prediction_step = partial(gatherer.step, self.prediction_step)
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.args = original_args
            self.gather_function = original_gather
            del self.prediction_step
        return output._replace(
            predictions=gatherer.in_rank_order(output.predictions),
            label_ids=gatherer.in_rank_order(output.label_ids),
        )


class _ResultGatherer:
    """Joins the results of ranks whose batches differ in length. A lone rank passes None."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._rows_by_step: list[list[int]] = []  # and by rank

    def step(self, original: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """Runs the `original` prediction step, and repeats its loss for each row of the batch."""
        tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        rows = find_batch_size(tensors)
        if self._accelerator:
            self._rows_by_step.append(self._gather_number(rows))
        loss, logits, labels = original(model, inputs, *arguments, **options)
        if loss is not None:
            loss = loss.mean().expand(rows)
        return loss, logits, labels

    def gather(self, tensors: Any) -> Any:
        """Replaces each tensor in a nested structure with those of all ranks, end to end."""
        return recursively_apply(self._gather_tensor, tensors) if self._accelerator else tensors

    def in_rank_order(self, arrays: Any) -> Any:
        """Reorders gathered results so that each rank's come together.

        Each rank's shard is consecutive rows, so this is the order of an unshuffled dataset.
        """
        if not self._rows_by_step:
            return arrays
        ranks = np.concatenate([np.repeat(range(len(rows)), rows) for rows in self._rows_by_step])
        order = np.argsort(ranks, kind="stable")

        def is_by_row(value: Any) -> bool:
            return isinstance(value, np.ndarray) and len(value) == len(order)

        return recursively_apply(lambda array: array[order], arrays, test_type=is_by_row)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        lengths = self._gather_number(len(tensor))
        padded = self._accelerator.pad_across_processes(tensor.contiguous())
        parts = self._accelerator.gather(padded).split(max(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def _gather_number(self, number: int) -> list[int]:
        tensor = torch.tensor([number], device=self._accelerator.device)
        return self._accelerator.gather(tensor).tolist()


def _loader_for_model(data: Any) -> Loader | None:
    """Returns a loader of the model's keyword arguments, or None if `data` is not our loader."""
    if not isinstance(data, Loader):
        return None
    if not len(data):
        raise ValueError(f"{data!r} has no batch for Trainer")
    return data.map(_as_model_arguments)


def _as_model_arguments(features: Any, targets: Any = None) -> Any:
    if targets is None:
        return features
    if isinstance(targets, Mapping):
        return {**features, **targets}
    return {**features, "labels": targets}
