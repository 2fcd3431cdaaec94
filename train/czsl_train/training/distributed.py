"""Distributed training across the processes that torchrun or `accelerate launch` started."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# Long, because some processes wait while others download a backbone or fill the feature cache.
_TIMEOUT = datetime.timedelta(hours=6)


@dataclass(frozen=True)
class Distributed:
    """This process's place among all, and the collective operations between them.

    The local rank and size count only this machine. The defaults describe a single process, which never communicates.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def from_environment(cls) -> "Distributed":
        """Read the environment variables that a launcher sets. Without one, this is a single process."""
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            world_size=int(os.environ.get("WORLD_SIZE", 1)),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the run."""
        return self.rank == 0

    def init_process_group(self, device: torch.device) -> None:
        """Connect to the other processes, once for the life of this one.

        A second group on the launcher's store can hang, and so can destroying an NCCL group while others wait in it.
        So after an error the process just exits, and the launcher then stops the rest.
        """
        if self.world_size == 1 or dist.is_initialized():
            return
        backend = "gloo"
        if device.type == "cuda":
            torch.cuda.set_device(device)
            backend = "nccl"
        dist.init_process_group(backend, timeout=_TIMEOUT)

    @contextlib.contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block in one process of each machine before the others, which then find its downloads cached."""
        goes_first = self.local_rank == 0
        if not goes_first:
            self.barrier()
        yield
        if goes_first:
            self.barrier()

    def barrier(self) -> None:
        """Wait until every process has called this."""
        if self.world_size > 1:
            dist.barrier()

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sum tensors in place over all processes, in one exchange. Every process must give the same shapes."""
        if self.world_size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        sums = flat.split([tensor.numel() for tensor in tensors])
        for tensor, summed in zip(tensors, sums, strict=True):
            tensor.copy_(summed.view_as(tensor))

    def all_gather(self, value: T) -> list[T]:
        """Collect a picklable value from every process, in order of rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Return the main process's value, which must be picklable, in every process."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values)
        return values[0]


def leave() -> None:
    """Destroy the process group, if there is one. Call it only when all processes have finished without an error."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
