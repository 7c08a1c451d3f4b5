"""Reports a bad index inside a kernel: at once on the CPU, and at a later launch on a GPU."""

import torch

from .. import graphs
from ..device import REAL
from ..errors import IllegalAccess, in_bounds

_flags = {}  # messages: one flag for each in pinned memory, which kernels write and the host reads
_on_host = {}  # the same memory, as NumPy reads it more quickly
_on_device = {}  # message: the flag that torch's operations gather into


def flags(messages):
    if messages not in _flags:
        with torch.inference_mode(False):
            _flags[messages] = torch.zeros(len(messages), dtype=torch.int32, pin_memory=REAL)
        _on_host[messages] = _flags[messages].numpy()
    return _flags[messages]


def bounded(index, size, message):
    """`index`, which must lie in [0, size). On a GPU it is clamped, so that the process lives to report."""
    safe = index.clamp(0, size - 1)
    if not index.is_cuda:
        in_bounds(torch.equal(safe, index), message)
        return index
    if message not in _on_device:
        with torch.inference_mode(False):
            _on_device[message] = torch.zeros(1, dtype=torch.int32, device=index.device)
    _on_device[message] |= (safe != index).any()
    flags((message,)).copy_(_on_device[message], non_blocking=True)
    return safe


def raise_pending():
    """Raises what earlier kernels have flagged, without waiting for those still running."""
    if graphs.capturing():
        return
    for messages, raised in list(_on_host.items()):
        if 1 in raised.tolist():
            torch.cuda.synchronize()
            message = messages[raised.argmax()]
            raised[:] = 0
            if message in _on_device:
                _on_device[message].zero_()
            raise IllegalAccess(f"Illegal memory access: {message}")
