"""The processes that torchrun or `accelerate launch` started. Without a launcher, a team of one."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")

# Some processes wait while others download a tower or fill the token cache.
_PATIENCE = datetime.timedelta(hours=6)


@dataclass(frozen=True)
class Distributed:
    """The `local` fields count within this machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "Distributed":
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        return cls(*(int(os.environ.get(name, default)) for name, default in names.items()))

    def join(self, device: torch.device) -> None:
        """Once for the life of the process.

        A second group on the launcher's store can hang, and so can leaving NCCL's while others wait in it. So after
        an error the process just exits, which the launcher answers by stopping the rest.
        """
        if self.size > 1 and not distributed.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)

    @contextlib.contextmanager
    def main_process_first(self) -> Iterator[None]:
        """One process of each machine runs the block before the others, which then find its downloads."""
        if self.local_rank:
            self.wait()
        yield
        if not self.local_rank:
            self.wait()

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the team, in one exchange."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]


def leave() -> None:
    """For a program whose processes have all finished their work."""
    if distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()
