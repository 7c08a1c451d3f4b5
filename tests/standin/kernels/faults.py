"""Reports a bad index inside a kernel: at once on the CPU, and at a later launch on a GPU."""

import torch

from .. import graphs
from ..errors import IllegalAccess, in_bounds

_flags = {}  # message: (flag on the device, its copy in pinned memory)


def bounded(index, size, message):
    """`index`, which must lie in [0, size). On a GPU it is clamped, so that the process lives to report."""
    safe = index.clamp(0, size - 1)
    if not index.is_cuda:
        in_bounds(torch.equal(safe, index), message)
        return index
    if message not in _flags:
        with torch.inference_mode(False):
            flag = torch.zeros((), dtype=torch.bool, device=index.device)
            _flags[message] = flag, torch.zeros((), dtype=torch.bool, pin_memory=True)
    flag, seen = _flags[message]
    flag |= (safe != index).any()
    seen.copy_(flag, non_blocking=True)
    return safe


def raise_pending():
    """Raises what earlier kernels have flagged, without waiting for those still running."""
    if graphs.capturing():
        return
    for message, (flag, seen) in list(_flags.items()):
        if seen.item():
            torch.cuda.synchronize()
            flag.zero_()
            seen.zero_()
            raise IllegalAccess(f"Illegal memory access: {message}")
