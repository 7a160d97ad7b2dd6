"""The process group as a ring, and every use of torch.distributed."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

# gloo matches messages by tag. These stay clear of the small tags of a caller's own messages.
BLOCK_TAG = 0x52494E00
GRADIENT_TAG = BLOCK_TAG + 2


class Transfer:
    """Tensors on their way to the next rank, and others on their way from the previous one."""

    def __init__(self, operations: list[Any], arriving: Sequence[Tensor]) -> None:
        self._operations, self._arriving = operations, tuple(arriving)
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> tuple[Tensor, ...]:
        """Returns what arrived and lets go of what left."""
        for request in self._requests:
            request.wait()
        arrived = self._arriving
        self._operations, self._requests, self._arriving = [], [], ()
        return arrived


class Ring(NamedTuple):
    group: Any
    rank: int
    ranks: int

    @classmethod
    def of(cls, group: Any) -> "Ring":
        if group is None and not (dist.is_available() and dist.is_initialized()):
            # Each process would otherwise take its shard for the whole sequence.
            if (launched := os.environ.get("WORLD_SIZE", "1")) != "1":
                raise ValueError(
                    f"group is None and WORLD_SIZE is {launched}, but there is no default group; "
                    "expected a call of torch.distributed.init_process_group() first"
                )
            return cls(None, 0, 1)
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group is {group!r}; expected None or a ProcessGroup that this rank belongs to"
            )
        return cls(group, dist.get_rank(group), dist.get_world_size(group))

    def owner(self, step: int) -> int:
        """Whose block this rank holds after `step` transfers."""
        return (self.rank - step) % self.ranks

    def check_carries(self, tensor: Tensor, name: str) -> None:
        if self.ranks == 1:
            return
        backends = self._backends()
        backend = backends.get(tensor.device.type)
        if backend is None or (backend == "gloo" and not tensor.is_cpu):
            raise ValueError(
                f"{name} is on {tensor.device} and the group's back ends are {backends}; "
                "expected gloo for CPU tensors or NCCL for CUDA tensors"
            )

    def message_device(self, hint: object) -> torch.device:
        """A device that the group carries, even when the caller's tensor `hint` is of no use."""
        if "cpu" in self._backends():
            return torch.device("cpu")
        return hint.device if isinstance(hint, Tensor) and hint.is_cuda else torch.device("cuda")

    def pass_on(self, leaving: Sequence[Tensor], arriving_tokens: int, tag: int) -> Transfer:
        """Starts one step for contiguous 4-D tensors. What arrives differs only in its tokens."""
        arriving = [x.new_empty((*x.shape[:2], arriving_tokens, x.shape[3])) for x in leaving]
        # NCCL ignores tags and matches by order, which is the same on every rank.
        operations = [
            dist.P2POp(operation, x, group=self.group, tag=tag + index, group_peer=peer)
            for operation, tensors, peer in (
                (dist.irecv, arriving, self.owner(1)),
                (dist.isend, leaving, self.owner(-1)),
            )
            for index, x in enumerate(tensors)
            if x.numel()
        ]
        return Transfer(operations, arriving)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's contiguous tensor along a new first axis. Bytes travel, so any type can."""
        gathered = tensor.new_empty((self.ranks, *tensor.shape))
        if self.ranks == 1:
            gathered[0] = tensor
        elif tensor.numel():
            parts = [part.view(-1).view(torch.uint8) for part in gathered]
            dist.all_gather(parts, tensor.view(-1).view(torch.uint8), group=self.group)
        return gathered

    def sum_in_place(self, tensor: Tensor) -> None:
        if self.ranks > 1 and tensor.numel():
            dist.all_reduce(tensor, group=self.group)

    def _backends(self) -> dict[str, str]:
        entries = (entry.partition(":") for entry in dist.get_backend_config(self.group).split(","))
        return {device: backend for device, _, backend in entries}
