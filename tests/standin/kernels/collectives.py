"""All-reduce, all-gather and pipeline transfers over MPI, after thop/allreduceOp.cpp.

Where ranks that disagree would hang or mix up their data, these raise.
"""

import ast
import enum
import functools
import math
import os
import re

import torch

from .. import graphs, launch, native
from ..errors import check, in_bounds
from .pointwise import rms_norm

Strategy = enum.IntEnum(
    "Strategy", "NCCL MIN_LATENCY UB AUTO ONESHOT TWOSHOT LOWPRECISION MNNVL NCCL_SYMMETRIC", start=0
)
_NO_FUSION, _RESIDUAL_RMS_NORM = 0, 1
_ONE_SHOT_MAX_TOKENS = 128


def chooses_by_rule_of_thumb():
    """As before 1.3, whatever custom kernel is asked for."""
    return bool(launch.source_root()) and _strategy_table() is None


def _workspace_bytes(ranks):
    if chooses_by_rule_of_thumb():
        return 16_000_000 if ranks <= 2 else 8_000_000
    return int(os.environ.get("TRTLLM_ALLREDUCE_FUSION_WORKSPACE_SIZE") or 64 << 20)


@functools.cache
def _strategy_table():
    """Upstream's own table for an H100: [ranks, fusion, hidden size, tokens], the sizes as logarithms."""
    if not (
        found := re.search(r"TableSM90\s*=(.*?);", native.read("common/customAllReduceUtils.h"), re.DOTALL)
    ):
        return None
    table = found[1]
    return ast.literal_eval(table.strip().replace("{", "[").replace("}", "]"))


def select_strategy(x, ranks, strategy, op=_NO_FUSION):
    """The native choice on GPUs that are joined by NVLink."""
    tokens, hidden = x.shape[0], x.shape[-1]
    if strategy in (Strategy.NCCL, Strategy.NCCL_SYMMETRIC, Strategy.UB):
        return Strategy(strategy)
    if chooses_by_rule_of_thumb():
        is_long = strategy == Strategy.AUTO and ranks > 2 and tokens > _ONE_SHOT_MAX_TOKENS
        if is_long or x.nbytes > _workspace_bytes(ranks):
            return Strategy.NCCL
        strategy = Strategy.MIN_LATENCY
    # Dimensions between the first and the last are not counted.
    if tokens * hidden * x.element_size() > _workspace_bytes(ranks):
        return Strategy.NCCL
    if strategy == Strategy.AUTO:
        choice = _strategy_table()
        for index in (int(math.log2(ranks) - 1), op, int(math.log2(hidden) - 7), int(math.log2(tokens))):
            if not 0 <= index < len(choice):
                return Strategy.NCCL
            choice = choice[index]
        return Strategy(choice)
    if strategy == Strategy.MIN_LATENCY:
        return Strategy.ONESHOT if tokens <= _ONE_SHOT_MAX_TOKENS or hidden < ranks else Strategy.TWOSHOT
    return Strategy.ONESHOT if strategy == Strategy.TWOSHOT and tokens < ranks else Strategy(strategy)


def check_custom_kernel(x, ranks, strategy, workspace):
    """What kernels/communicationKernels/allReduceFusionKernels.cu demands, or assumes."""
    check(workspace is not None, "the custom all-reduce needs its workspace")
    check(ranks in (2, 4, 8, 16), f"the custom all-reduce does not support {ranks} ranks")
    check(
        x.dtype in (torch.float16, torch.bfloat16, torch.float32), f"the custom all-reduce has no {x.dtype}"
    )
    threads, rest = divmod(x.shape[-1], 16 // x.element_size())
    check(not rest, "params.hidden_dim % kElemsPerAccess<DType> == 0")
    cluster = math.gcd(threads, 8) if torch.cuda.get_device_capability()[0] >= 9 else 1
    check(threads // cluster <= 1024, "block_size <= 1024")
    check(strategy == Strategy.ONESHOT or threads >= ranks, "threads_per_block >= params.nranks")
    in_bounds(x.nbytes <= _workspace_bytes(ranks), "the message overruns the all-reduce workspace")


def _world():
    from tensorrt_llm._utils import mpi_comm

    return mpi_comm()


@functools.cache
def _communicator(group):
    world = _world()
    return type(world)(world.Create_group(world.Get_group().Incl(group)))


def _pack(x):
    return x.detach().to("cpu").contiguous().view(-1).view(torch.uint8).numpy()


def _unpack(data, like):
    return torch.from_numpy(data).view(like.dtype).to(like.device) if len(data) else like.new_zeros(0)


def _exchange(x, group, call):
    """Every rank's `x`, flat. `call` must be the same on all of them."""
    calls, parts = zip(*_communicator(tuple(group)).allgather((call, _pack(x))), strict=True)
    in_bounds(len(set(calls)) == 1, f"ranks {group} disagree on a collective: {calls}")
    return [_unpack(part, x) for part in parts]


def allreduce(x, residual, norm_weight, scale, bias, workspace, group, strategy, op, eps, trigger_completion):
    strategy = select_strategy(x, len(group), strategy, op)
    if strategy in (Strategy.ONESHOT, Strategy.TWOSHOT):
        check_custom_kernel(x, len(group), strategy, workspace)
    elif strategy not in (Strategy.NCCL, Strategy.NCCL_SYMMETRIC):
        raise NotImplementedError(f"The stand-in has no {strategy.name} all-reduce.")
    if op not in (_NO_FUSION, _RESIDUAL_RMS_NORM):
        raise NotImplementedError("The stand-in has no quantising all-reduce.")
    total, call = torch.zeros_like(x), (strategy.name, tuple(x.shape), str(x.dtype))
    graphs.launch_on_host(lambda: total.copy_(sum(_exchange(x, group, call)).view_as(x)))
    if op == _NO_FUSION:
        return [total]
    summed = total + (0 if residual is None else residual) + (0 if bias is None else bias)
    return [rms_norm(summed, norm_weight, eps), summed]


def allgather(x, sizes, group):
    whole = x.new_zeros((sum(sizes) if sizes else len(x) * len(group), *x.shape[1:]))
    call = ("allgather", tuple(sizes or [len(x)]), tuple(x.shape[1:]), str(x.dtype))
    graphs.launch_on_host(lambda: whole.copy_(torch.cat(_exchange(x, group, call)).view_as(whole)))
    return whole


def allgather_list(tensors, sizes, group):
    return [allgather(x, sizes, group) for x in tensors]


class NcclCommunicatorOp:
    def __init__(self, world_size, rank):
        world = _world()
        self._world = type(world)(world.Dup()) if world_size > 1 else None
        self._sending = []

    def send(self, tensor, destination):
        def kernel():
            self._sending = [request for request in self._sending if not request.test()[0]]
            self._sending.append(self._world.isend(_pack(tensor).copy(), destination))

        graphs.launch_on_host(kernel)

    def recv(self, tensor, source):
        def kernel():
            data = self._world.recv(source=source)
            in_bounds(
                data.nbytes == tensor.nbytes, f"rank {source} sent {data.nbytes} bytes, not {tensor.nbytes}"
            )
            tensor.copy_(_unpack(data, tensor).view_as(tensor))

        graphs.launch_on_host(kernel)


OPS = {
    "allreduce(Tensor input, Tensor? residual, Tensor? norm_weight, Tensor? scale, Tensor? bias, "
    "Tensor? workspace, int[] group, int strategy, int op, float eps, bool trigger_completion_at_end) "
    "-> Tensor[]": allreduce,
    "allgather(Tensor input, SymInt[]? sizes, int[] group) -> Tensor": allgather,
    "allgather_list(Tensor[] input_list, SymInt[]? sizes, int[] group) -> Tensor[]": allgather_list,
}
