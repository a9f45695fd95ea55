"""Gets a communicator or symmetric buffers from PyTorch. The whole group calls each function."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Transport(NamedTuple):
    addresses: int | list[int]  # Of a communicator, or of each rank's buffer.
    buffer_size: int
    owner: object  # Keeps them alive.


def gather(group: Any, device: torch.device, value: object) -> list[Any]:
    """Every rank's value. It is also a barrier, and makes PyTorch connect the group on `device`."""
    values: list[Any] = [None] * group.size()
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(values, value, group)
    return values


def has_nccl(group: Any) -> bool:
    return "nccl" in dist.get_backend_config(group)


def communicator(group: Any, device: torch.device) -> Transport:
    if device.type != "cuda" or not has_nccl(group):
        raise ValueError(
            f"transport is 'nccl', but the device is {device} and the group's backend is "
            f"{dist.get_backend_config(group)}; it needs a GPU and backend 'nccl'"
        )
    with torch.cuda.device(device):
        return Transport(group._get_backend(device)._comm_ptr(), 0, group)


def given_buffers(buffers: Sequence[torch.Tensor], device: torch.device) -> Transport:
    for rank, buffer in enumerate(buffers):
        if buffer.device.type != device.type or not buffer.is_contiguous():
            raise ValueError(
                f"buffers[{rank}] is on {buffer.device} with strides {list(buffer.stride())}; it "
                f"must be contiguous {device.type} memory"
            )
    size = min((buffer.nbytes for buffer in buffers), default=0)
    return Transport([buffer.data_ptr() for buffer in buffers], size, tuple(buffers))


def _host_buffers(group: Any, device: torch.device, size: int) -> Transport:
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.NamedTemporaryFile(prefix="rafter-", dir=folder) as own:
        os.posix_fallocate(own.fileno(), 0, size)  # Or a full folder would be a bus error later.
        paths = gather(group, device, own.name)
        if not all(gather(group, device, all(map(os.path.exists, paths)))):
            raise RuntimeError("on the CPU, all ranks must be on one machine")
        buffers = [torch.from_file(path, True, size, dtype=torch.uint8) for path in paths]
        gather(group, device, None)
    return given_buffers(buffers, device)


def symmetric_buffers(group: Any, device: torch.device, size: int) -> Transport:
    if device.type == "cpu":
        return _host_buffers(group, device, size)
    from torch.distributed import _symmetric_memory

    with torch.cuda.device(device):
        own = _symmetric_memory.empty(size, dtype=torch.uint8, device=device)
        shared = _symmetric_memory.rendezvous(own, group)
    return Transport(list(shared.buffer_ptrs), size, (own, shared))
