"""CUDA graphs. A replay repeats the captured kernels on the captured buffers and runs no model code."""

import contextlib
import functools
import threading
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Capture(threading.local):
    graph = None


_capture = _Capture()


def capturing():
    return _capture.graph is not None


def launch(kernel):
    """Runs `kernel()`, which is written in torch, as one kernel."""
    if isinstance(_capture.graph, RecordedGraph):
        _capture.graph.steps.append(kernel)
    else:
        kernel()


def launch_on_host(kernel):
    """Runs `kernel()`, which waits for the device or for other ranks, as one kernel."""
    if isinstance(_capture.graph, SegmentedGraph):
        _capture.graph.interrupt(kernel)
    else:
        launch(kernel)


def before_replay(key, check):
    """Calls `check()` before each replay of the graph that is being captured, if any: once for each key."""
    if _capture.graph is not None:
        _capture.graph.checks.setdefault(key, check)


class _Graph:
    def __init__(self):
        self.steps, self.checks = [], {}

    def replay(self):
        with torch.inference_mode():
            for step in (*self.checks.values(), *self.steps):
                step()

    def reset(self):
        self.steps, self.checks = [], {}


class RecordedGraph(_Graph):
    """A graph on the CPU: the list of torch operations seen during capture."""

    def pool(self):
        return (0, 0)


@contextlib.contextmanager
def record(graph, pool=None, stream=None, capture_error_mode="global"):
    _capture.graph = graph
    try:
        with _Recorder(graph.steps):
            yield
    finally:
        _capture.graph = None


class _Recorder(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self._steps = steps

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        call = functools.partial(op, *_frozen(args), **_frozen(kwargs))
        if op._schema.is_mutable:
            # A capture runs nothing, so it must leave every buffer as it was.
            self._steps.append(call)
            return kwargs.get("out", args[0]) if op._schema.returns else None
        before = len(self._steps)
        result = op(*args, **kwargs)
        del self._steps[before:]  # what the operation launched itself, it will launch again
        inputs = {_address(tensor) for tensor in _tensors((args, kwargs))}
        outputs = _frozen(_tensors(result))
        if "empty" not in op.__name__ and any(_address(tensor) not in inputs for tensor in outputs):
            self._steps.append(functools.partial(_compute_into, outputs, call))
        return result


def _frozen(tree):
    """The same memory, under shapes that later changes to the tensors do not reach."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _compute_into(outputs, call):
    result = call()
    for output, value in zip(outputs, [result] if torch.is_tensor(result) else _tensors(result), strict=True):
        output.copy_(value)


class SegmentedGraph(_Graph):
    """A graph on a GPU: real graphs, cut wherever ranks talk, as MPI cannot be captured."""

    _native = torch.cuda.CUDAGraph

    def capture_begin(self, pool=None, **options):
        self._pool = pool or torch.cuda.graph_pool_handle()
        # Other engines of this process may be at work in their own threads.
        self._options = {**options, "capture_error_mode": "thread_local"}
        self._segment = self._native()
        self._segment.capture_begin(self._pool, **self._options)
        _capture.graph = self

    def capture_end(self):
        _capture.graph = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # two cuts in a row
            self._segment.capture_end()
        self.steps.append(self._segment.replay)
        del self._segment

    def interrupt(self, kernel):
        self.capture_end()
        self.steps.append(kernel)
        self.capture_begin(self._pool, **self._options)

    def pool(self):
        return self._pool
