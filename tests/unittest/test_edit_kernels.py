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


@needs_gpu
def test_on_a_gpu_they_give_the_very_same_bits():
    device = torch.device("cuda", torch.cuda.current_device())
    compare(edits._kernels(device), device, 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs it")
def test_interpreted():
    run_interpreted(__file__)


if __name__ == "__main__":
    from tensorrt_llm_ext.kernels.edits import EditKernels

    prepare_interpreter()
    compare(EditKernels(cpu := torch.device("cpu")), cpu, 2e-7)  # a CPU really divides
