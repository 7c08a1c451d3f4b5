"""A sample of scripts/sweep_lengths.py, round the lengths at which width 8 was reported to crash."""

import pytest

from tests.harness.processes import DEADLINE

from . import length_sweep


@pytest.mark.parametrize("setting", length_sweep.SETTINGS)
def test_width_8_is_right_across_block_edges(trtllm_host, engines, setting):
    engine = engines.get(trtllm_host, **length_sweep.SETTINGS[setting])
    shapes = length_sweep.shapes([1, 2, 20, 30, 31, 32, 33, 64, 65])
    assert length_sweep.wrong_shapes(engine, shapes, DEADLINE) == []
