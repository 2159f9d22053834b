"""Launches and coordinates training processes, on Lightning Fabric."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from torch import Tensor

from derainmodels.errors import DerainError, summarize_error

_MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Hardware:
    accelerator: str = "auto"
    #: On each node.
    devices: int = 1
    nodes: int = 1
    #: Loader processes for each device; None selects a count from the CPU cores.
    workers: int | None = None


class ProcessGroup:
    """This process among those of a run. Only rank 0 exists before `launch`, if it spawns them."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self.world_size = hardware, hardware.devices * hardware.nodes
        # Fabric assumes that SLURM starts one task for each device, even in a one-task job.
        is_single_task = (
            os.environ.get("SLURM_NTASKS") == "1" and not dist.is_torchelastic_launched()
        )
        try:
            self._fabric = Fabric(
                accelerator=hardware.accelerator,
                strategy="ddp" if self.world_size > 1 else "auto",
                devices=hardware.devices,
                num_nodes=hardware.nodes,
                plugins=[LightningEnvironment()] if is_single_task else None,
            )
        except (RuntimeError, ValueError) as error:
            raise DerainError(" ".join(str(error).split())) from error
        self.rank, self.device = self._fabric.global_rank, self._fabric.device
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        task_count = 1 if is_single_task and hardware.nodes > 1 else self._fabric.world_size
        if task_count != self.world_size:
            raise DerainError(
                f"the launcher started {task_count} processes, expected devices × nodes = "
                f"{self.world_size}"
            )

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def launch(self) -> None:
        """Start the other processes, if no launcher has, and wait for all of them."""
        self._fabric.launch()
        if self.world_size > 1:
            self._host_group = dist.new_group(backend="gloo")
            self.reduce_max(0)

    def reduce_max(self, *values: float) -> list[float]:
        """The maximum of each value over all processes. This does not involve the device."""
        if self.world_size == 1:
            return list(values)
        maxima = torch.tensor(values, dtype=torch.float64)
        _all_reduce(maxima, op=dist.ReduceOp.MAX, group=self._host_group)
        return maxima.tolist()

    def get_worker_count(self) -> int:
        if self._hardware.workers is not None:
            return self._hardware.workers
        core_count = (os.cpu_count() or 1) // self._hardware.devices
        spare_count = core_count // 4 if self.device.type == "cpu" else core_count - 1
        return max(0, min(spare_count, _MAX_DEFAULT_WORKERS))


def all_reduce_tensors(tensors: list[Tensor]) -> None:
    """Sum each tensor over all processes, in place, in one collective call."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    _all_reduce(flat)
    for tensor, summed in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
        tensor.copy_(summed.view(tensor.shape))


def _all_reduce(tensor: Tensor, **options: Any) -> None:
    try:
        dist.all_reduce(tensor, **options)
    except RuntimeError as error:
        raise DerainError(f"another training process failed: {summarize_error(error)}") from error
