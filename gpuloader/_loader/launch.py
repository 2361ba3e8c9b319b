"""Sets up what runs one epoch: the reader, the device, the block builder and the scheduler."""

from __future__ import annotations

from dataclasses import dataclass

from gpuloader._base.cores import cores_for_rank
from gpuloader._dataset.dataset import Dataset
from gpuloader._dataset.readers import LaneDemand, PassSettings, Reader
from gpuloader._devices import Device, Workload, open_device
from gpuloader._kernels import expect_job
from gpuloader._loader.builder import BlockBuilder
from gpuloader._loader.cudf_rule import why_host_decodes
from gpuloader._loader.delivery import Delivery
from gpuloader._loader.layout import Layout
from gpuloader._loader.mixing import lane_demand
from gpuloader._loader.placement import Consumer
from gpuloader._loader.planner import PlannedEpoch, Planner
from gpuloader._loader.scheduler import Scheduler
from gpuloader._loader.transforming import Transforms
from gpuloader._plan.budget import PADDING_GROWTH, Budget


@dataclass(frozen=True)
class EpochLauncher:
    """The parts of a loader that it takes to start an epoch.

    Attributes:
        gpu: The GPU that builds the blocks, or None for the host.
        threads: The number that the user asked for, if any.
        gpus_used: The GPUs that the loader has used. `launch` adds to it.
    """

    dataset: Dataset
    planner: Planner
    transforms: Transforms
    layout: Layout
    consumer: Consumer
    delivery: Delivery
    gpu: int | None
    threads: int | None
    gpus_used: set[int]

    def launch(self, planned: PlannedEpoch) -> Scheduler:
        """Returns the scheduler of an epoch. It reads nothing until it is asked for a block."""
        self.dataset._reader.require_fills()
        expect_job(self.planner.work_bytes)
        plan = planned.plan
        threads = self.threads or cores_for_rank()
        uses_cudf = self.gpu is not None and not why_host_decodes(planned, threads)
        budget = planned.budget.with_large_tasks() if uses_cudf else planned.budget

        stages = _ReadStages(
            planned.reader,
            self.transforms,
            decodes_on_host=planned.reader.device is None and not uses_cudf,
            why_32_bits=self.consumer.why_32_bits(),
        )
        reader, transforms = stages.open(_pass_settings(planned, uses_cudf))
        frugal_settings = PassSettings(plan.seed, plan.epoch, demand=LaneDemand(1, 0, 0))

        def make_frugal_reader() -> Reader:
            frugal_reader, _ = stages.open(frugal_settings)
            return frugal_reader

        device = self._open_device(reader, transforms, budget)
        bucketing = self.planner.bucketing
        builder = BlockBuilder(plan, device, self.layout, transforms, bucketing, self.delivery)
        if not self._needs_threads(transforms):
            threads = 0
        return Scheduler(plan, reader, budget, builder, threads, make_frugal_reader)

    def _needs_threads(self, transforms: Transforms) -> bool:
        """Returns False for tiny data that can be batched on the training thread."""
        calls_cuda = self.gpu is not None or self.delivery.calls_cuda
        return not self.planner.is_tiny or calls_cuda or bool(transforms.steps)

    def _open_device(self, reader: Reader, transforms: Transforms, budget: Budget) -> Device:
        if self.gpu is not None:
            self.gpus_used.add(self.gpu)
        padding_growth = PADDING_GROWTH if self.layout.has_padding else 1
        workload = Workload(
            self.planner.buffer_bytes,
            data_bytes=int(reader.partition_bytes.sum()),
            growth=transforms.growth * padding_growth,
            is_uploaded=reader.device is None,
            has_large_blocks=budget.has_large_blocks,
        )
        advice = self.consumer.memory_advice
        return open_device(self.gpu, reader.schema, self.dataset.targets, workload, advice)


@dataclass(frozen=True)
class _ReadStages:
    """An epoch's reader and the loader's transforms, before the work is divided between them."""

    reader: Reader
    transforms: Transforms
    decodes_on_host: bool
    why_32_bits: str | None

    def open(self, settings: PassSettings) -> tuple[Reader, Transforms]:
        """Returns a reader for one pass, and the transforms that are left to run on its blocks."""
        reader = self.reader.for_pass(settings)
        transforms = Transforms(reader.schema, self.transforms.steps)
        if self.decodes_on_host:
            reader, transforms = transforms.push_down(reader)
        if self.why_32_bits:
            reader, transforms = transforms.add_cast_to_32_bits(reader, self.why_32_bits)
        return reader, transforms


def _pass_settings(planned: PlannedEpoch, uses_cudf: bool) -> PassSettings:
    plan = planned.plan
    budget = planned.budget
    cudf_piece_bytes = budget.piece_bytes if uses_cudf else None
    demand = None
    if plan.lanes:
        demand = lane_demand(planned.reader, budget, plan.legs[0].world_size, plan.lanes)
    return PassSettings(plan.seed, plan.epoch, cudf_piece_bytes, demand, budget.keep_bytes)
