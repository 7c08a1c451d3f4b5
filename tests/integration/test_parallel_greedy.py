"""The `single_step_greedy` patch, over the real ring.

1.3.0rc3 has no greedy fast path. These tests run a copy of its tree in which a test-only subclass of its
TorchSampler adds one (`parallel/fast_path.py`), so the patch's own probe finds the fault there.
"""

import contextlib
import sys
from pathlib import Path

import pytest

from tensorrt_llm_ext.seams.source import SAMPLER
from tests.harness import Request, models, oracle, sources, tree
from tests.harness.engines import EnginePool
from tests.harness.ranks import on_every_rank

GREEDY = [Request(models.prompt(seed), max_tokens=6 + seed) for seed in range(3)]
BEAMS = [Request(models.prompt(seed), 4, max_tokens=8 + seed, ignore_eos=True) for seed in range(3)]


@pytest.fixture
def newer_engines(trtllm_host, monkeypatch):
    if trtllm_host != "source":
        pytest.skip("only the source can be given a fast path")
    tree.require(trtllm_host, f"{SAMPLER}:SampleStateTorch")  # which the fast path extends
    file, fast_path = sources.EXECUTOR + "sampler.py", Path(__file__).parent / "parallel/fast_path.py"
    with sources.folder_to_run() as folder, contextlib.closing(EnginePool()) as pool:
        copy = sources.Copy(folder)
        copy.write(file, copy.read(file) + fast_path.read_text())
        monkeypatch.setenv("TLLM_EXT_UNTESTED", "1")
        monkeypatch.setenv("TRTLLM_SOURCE", str(folder))
        yield pool


def state_and_fast_steps():
    state = sys.modules["tensorrt_llm_ext"].status()["single_step_greedy"].state.value
    return state, sys.modules["tensorrt_llm._torch.pyexecutor.sampler"].TorchSampler.fast_steps


@pytest.mark.covers("single_step_greedy")
def test_the_fast_path_on_two_ranks(newer_engines, ranks):
    def engine(**arguments):
        small = {"max_num_tokens": 32, "max_seq_len": 32, "cuda_graph_config": None}
        return newer_engines.get("source", **small, **ranks, **arguments)

    # Inside the overlay's sampler, beside beams.
    mixed = engine(max_beam_width=4)
    oracle.assert_matches("llama", GREEDY + BEAMS, mixed.generate(GREEDY + BEAMS))
    for state, fast_steps in mixed.call(lambda _: on_every_rank(state_and_fast_steps)):
        assert state == "applied"
        assert fast_steps >= 7
    if "pipeline_parallel_size" not in ranks:
        return

    # On its own, as on the releases that have the fault.
    alone = {"disable": ["beam_sampler"], "sampler_type": "TorchSampler"}
    oracle.assert_matches("llama", GREEDY, engine(max_beam_width=1, **alone).generate(GREEDY))
    for request, answer in zip(BEAMS, engine(max_beam_width=4, **alone).generate(BEAMS), strict=True):
        assert sorted(answer.tokens) == sorted(oracle.expected_tokens("llama", request))

    # The twin comes last, since it leaves the ranks apart.
    (answer,) = engine(max_beam_width=1, disable=["beam_sampler", "single_step_greedy"]).generate(GREEDY[:1])
    assert "'int' object is not subscriptable" in answer.error
