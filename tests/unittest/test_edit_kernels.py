"""The kernels that edit logits, against `transformers` and torch: on CUDA, and in Triton's interpreter."""

import numpy as np
import pytest
import torch
import transformers

from tensorrt_llm_ext.processors import edits
from tests.unittest.interpreter import prepare_interpreter, run_interpreted
from tests.unittest.moving_beams import needs_gpu


def compare(kernels, device, tolerance):
    torch.manual_seed(0)
    for penalty, shared_count, own_count in (1.3, 2500, 1024), (0.7, 3, 70), (1.1, 0, 5), (1.05, 1025, 0):
        raw = torch.randn(5, 3000, device=device)
        raw[:, ::7] = -torch.inf
        shared = torch.randperm(3000, device=device)[:shared_count]
        own = torch.randint(3000, (3, own_count), device=device)
        history, right = torch.cat((shared.expand(3, -1), own), dim=1), raw.clone()
        right[1:4] = transformers.RepetitionPenaltyLogitsProcessor(penalty)(history, raw[1:4])
        kernels.penalize(raw, 1, shared, own, penalty)
        torch.testing.assert_close(raw, right, atol=0, rtol=tolerance)
    for vocab in 13, 1024, 3001:
        raw, allowed = torch.randn(7, vocab), torch.rand(3, vocab) < 0.5
        bits, right = np.packbits(allowed.numpy(), axis=1, bitorder="little"), raw.clone()
        right[[5, 0, 1, 2]] = raw[[5, 0, 1, 2]].masked_fill(~allowed[[0, 1, 2, 1]], -torch.inf)
        for found in kernels, None:
            batch = edits.Edits(raw.to(device, copy=True), 2)
            batch.kernels = lambda found=found: found
            batch.keep_bits(range(5, 6), bits[:1])
            batch.keep_bits(range(3), bits[1:], [0, 1, 0])
            batch._flush_bitmasks()
            assert torch.equal(batch.logits.cpu(), right)
    compare_merging(kernels, device)


def compare_merging(kernels, device):
    order = torch.randperm(3000)
    kinds = [
        [pool.sort().values for pool in order[: sum(sizes)].split(sizes)]
        for sizes in ([2, 1, 2049, 5], [1], [1024, 0, 3])
    ]
    packed = [edits.packed_pools(torch.cat(pools).numpy(), np.array([*map(len, pools)])) for pools in kinds]
    raw, choices = (4 * torch.randn(8, 3000)).round(), [0, 1, 2, 0, 0, 2]  # with ties
    raw[:, ::7] = raw[4] = -torch.inf
    raw[5, kinds[0][2][[9, 1500]]], raw[6, kinds[2][0][0]] = torch.inf, torch.nan
    right = raw.clone()
    for row, choice in enumerate(choices, 1):
        for pool in filter(len, kinds[choice]):
            right[row, pool] = -torch.inf
            right[row, pool[raw[row, pool].argmax()]] = raw[row, pool].logsumexp(0)
    for found in kernels, None:
        batch = edits.Edits(raw.to(device, copy=True), 1)
        batch.kernels = lambda found=found: found
        batch.merge(range(1, 7), packed, choices)
        torch.testing.assert_close(batch.logits.cpu(), right, atol=2e-6, rtol=1e-6, equal_nan=True)


@needs_gpu
def test_on_a_gpu_they_give_the_same_scores():
    device = torch.device("cuda", torch.cuda.current_device())
    compare(edits._kernels(device), device, 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs it")
def test_interpreted():
    run_interpreted(__file__)


if __name__ == "__main__":
    from tensorrt_llm_ext.kernels.edits import EditKernels

    prepare_interpreter()
    compare(EditKernels(cpu := torch.device("cpu")), cpu, 2e-7)  # a CPU really divides
