"""A sample of scripts/sweep_lengths.py, round the lengths at which width 8 was reported to crash."""

import pytest

from tests.harness.processes import DEADLINE

from . import length_sweep
from .engine_state import assert_served, loop_error
from .test_beam_search import ending_requests


@pytest.mark.parametrize("setting", length_sweep.SETTINGS)
def test_width_8_is_right_across_block_edges(trtllm_host, engines, setting):
    engine = engines.get(trtllm_host, **length_sweep.SETTINGS[setting])
    shapes = length_sweep.shapes([1, 2, 20, 30, 31, 32, 33, 64, 65])
    assert length_sweep.wrong_shapes(engine, shapes, DEADLINE) == []


def test_beams_that_end_at_different_steps_no_longer_overrun(trtllm_host, engines):
    """Upstream trims ended beams, so the request never reaches its length while its cache grows."""
    request = next(request for request in ending_requests() if request.fields["n"] == 4)
    arguments = {"max_beam_width": 4, "max_seq_len": 64, "sampler_type": "TorchSampler"}
    assert_served(engines.get(trtllm_host, **arguments), [request])

    upstream = engines.get(trtllm_host, overlay=False, cuda_graph_config=None, **arguments)
    try:
        (error,) = upstream.call(loop_error, [request])
    finally:
        upstream.discard()
    assert "window" in error
