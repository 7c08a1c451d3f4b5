"""Tensors that the custom all-reduce kernels can't take go to NCCL, and no others."""

import itertools
import sys

import pytest

import tensorrt_llm_ext
from tests.harness import models
from tests.harness.processes import run_python
from tests.harness.requests import Request

from .engine_state import assert_served, counting
from .odd_models import unaligned_model  # noqa: F401

CUSTOM = {"allreduce_strategy": "TWOSHOT"}
REQUESTS = [Request(models.prompt(width, 140), width, max_tokens=4) for width in (1, 3, 8)]
WORKSPACE_BYTES = 4096


@pytest.mark.covers("allreduce_guard")
def test_a_model_with_unaligned_rows_is_served(trtllm_host, engines, ranks, unaligned_model):  # noqa: F811
    engine = engines.get(trtllm_host, unaligned_model, **CUSTOM, **ranks)
    reduces = "tensor_parallel_size" in ranks
    with counting(trtllm_host, engine, "allreduce_fallbacks", lambda count: (count > 0) == reduces):
        assert_served(engine, REQUESTS, unaligned_model)


def test_on_two_ranks_with_and_without_the_patch(trtllm_host):
    env = {"TRTLLM_ALLREDUCE_FUSION_WORKSPACE_SIZE": str(WORKSPACE_BYTES)}
    code, output = run_python(trtllm_host, ["-m", __name__], ranks=2, env=env)
    assert code == 0, output
    assert output.count("all reduced") == 2, output


def reduce_on_this_rank():
    import torch
    from tensorrt_llm._torch.distributed import AllReduce
    from tensorrt_llm._torch.distributed.ops import CustomAllReduceHelper
    from tensorrt_llm._utils import mpi_rank
    from tensorrt_llm.functional import AllReduceStrategy
    from tensorrt_llm.mapping import Mapping

    torch.cuda.set_device(mpi_rank())
    module = AllReduce(Mapping(world_size=2, tp_size=2, rank=mpi_rank()), AllReduceStrategy.TWOSHOT)
    op, used = module.all_reduce_op, []
    module.all_reduce_op = lambda **arguments: (used.append(arguments["strategy"]), op(**arguments))[1]

    def strategy_for(*shape):
        total = module(torch.full(shape, mpi_rank() + 1.0, device="cuda"))
        assert total.shape == shape and (total == 3).all()
        return used[-1]

    refused, fitting = {(3, 66): "hidden_dim", (129, 4): "nranks"}, [(3, 64), (2, 8, 64), (17, 64)]
    too_large = [(2, 9, 64)]
    if CustomAllReduceHelper.max_workspace_size_auto(2) != WORKSPACE_BYTES:  # its size can't be set
        fitting.append(too_large.pop())
    elif "tests.standin" in sys.modules:  # the real kernel would overrun, not raise
        refused[2, 9, 64] = "workspace"
    tensorrt_llm_ext.uninstall()
    for shape, words in refused.items():
        with pytest.raises(RuntimeError, match=words):
            strategy_for(*shape)

    tensorrt_llm_ext.install()
    assert {strategy_for(*shape) for shape in [*refused, *too_large]} == {AllReduceStrategy.NCCL}
    assert {strategy_for(*shape) for shape in fitting} == {AllReduceStrategy.TWOSHOT}
    print("all reduced")


def disagreements_with_the_kernel(llm):
    from types import SimpleNamespace

    import torch
    from tensorrt_llm.functional import AllReduceStrategy

    from tensorrt_llm_ext.patches.allreduce_guard import needs_nccl
    from tests.standin.kernels import collectives

    def fails(tensor, ranks, name):
        asked = collectives.Strategy[name]
        chosen = collectives.select_strategy(tensor, ranks, asked)
        try:
            # The guard can't see that a tree will use another kernel than the one that it is asked for.
            for strategy in {chosen, asked} if collectives.chooses_by_rule_of_thumb() else {chosen}:
                if strategy.name in ("ONESHOT", "TWOSHOT"):
                    collectives.check_custom_kernel(tensor, ranks, strategy, workspace=True)
        except RuntimeError:
            return True
        return False

    found, fallbacks = [], 0
    for rows, hidden, dtype, ranks, name in itertools.product(
        [(16,), (16, 3), (64, 4096)],
        [4, 8, 24, 64, 66, 4096, 8192, 8200, 16400, 65536, 65600],
        [torch.float16, torch.bfloat16, torch.float32, torch.int32],
        [2, 3, 4, 8, 16],
        ["ONESHOT", "TWOSHOT", "NCCL", "NCCL_SYMMETRIC"],
    ):
        tensor = torch.empty(*rows, hidden, dtype=dtype, device="meta")
        module = SimpleNamespace(mapping=SimpleNamespace(tp_size=ranks), strategy=AllReduceStrategy[name])
        fallbacks += (falls_back := needs_nccl(module, tensor, None))
        if falls_back != fails(tensor, ranks, name):
            found.append((rows, hidden, dtype, ranks, name))
    return found, fallbacks


def test_exactly_what_the_kernels_cannot_take_falls_back(trtllm_host, engines):
    if trtllm_host != "source":
        pytest.skip("it asks the stand-in for the kernels' preconditions")
    disagreements, fallbacks = engines.get(trtllm_host).call(disagreements_with_the_kernel)
    assert disagreements == []
    assert fallbacks > 500


if __name__ == "__main__":
    reduce_on_this_rank()
