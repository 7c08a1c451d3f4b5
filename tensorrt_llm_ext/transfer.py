"""Copies between host and device that don't wait for the device."""

from typing import Any

import numpy as np
import torch

#: Up to this size CUDA copies from ordinary memory without waiting for the stream.
_ASYNC_FROM_PAGEABLE_BYTES = 64 * 1024


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    on_host = torch.from_numpy(values)
    if device.type == "cpu":
        return on_host
    if device.type == "cuda" and values.nbytes > _ASYNC_FROM_PAGEABLE_BYTES:
        on_host = torch.empty_like(on_host, pin_memory=True)
        on_host.numpy()[...] = values  # torch's own copy would wake its threads, which can take milliseconds
    return on_host.to(device, non_blocking=True)


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    on_host = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is complete once the current stream has reached this point."""
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return on_host.copy_(tensor, non_blocking=True)
