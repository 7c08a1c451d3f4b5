"""The 16-bit kernels on a GPU, in about as many launches as the native ones, so that timings mean something.

The kernels in plain torch, one folder up, are their reference and serve everything else.
"""


def takes(tensor):
    return tensor.is_cuda and tensor.element_size() == 2


def has_rotation(head_size, rotary_dim):
    return head_size.bit_count() == 1 and rotary_dim == head_size
