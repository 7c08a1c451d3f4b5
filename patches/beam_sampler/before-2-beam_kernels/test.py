import os

import pytest
import torch
from tensorrt_llm.decoding.beams import news
from tensorrt_llm.decoding.beams.options import SearchOptions
from tensorrt_llm.decoding.beams.state import BeamState, StepBatch
from tensorrt_llm.decoding.beams.torch_step import torch_step
from tensorrt_llm.decoding.kernels.beam_step import TritonStep

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.mark.skipif(not (INTERPRETED or torch.backends.cuda.is_built()), reason="needs CUDA")
def test_the_kernels_equal_the_torch_step():
    device, width = torch.device("cpu" if INTERPRETED else "cuda"), 4
    torch.manual_seed(0)
    fused, plain = (BeamState(1, width, 8, device) for _ in range(2))
    for state in (fused, plain):
        state.reset([(0, SearchOptions(width, width, end_id=0), 1, 4)])
    triton_step = TritonStep(width, torch.float32, device)
    layout = torch.tensor([[0], [0], [width]], dtype=torch.int32, device=device)
    for step in range(3):
        logits, batch = torch.randn(width, 300, device=device), StepBatch(width, layout, step, 2 * width)
        found = triton_step(fused, logits, batch)
        expected = torch_step(plain, logits, batch).cpu().numpy()
        assert found[:, [news.TOKEN, news.SOURCE]].tolist() == expected[:, [news.TOKEN, news.SOURCE]].tolist()
        torch.testing.assert_close(fused.scores, plain.scores, atol=1e-4, rtol=0)
        assert torch.equal(fused.table, plain.table)
