"""The start-up check on altered copies of upstream's source. `TEST_ALL_MUTANTS=1` runs all, not a sample."""

import contextlib
import os

import pytest

from tests.harness import Request, hosts, models, oracle, sources
from tests.harness.engines import EnginePool
from tests.harness.mutants import CHANGES_OF_MEANING, HARMLESS

pytestmark = pytest.mark.skipif(
    not hosts.present(["source"]) or hosts.before_1_3(), reason="needs the source of 1.3"
)

SAMPLE = ("slot_by_its_other_name", "tables_sent_again", "slot_made_an_int")
SMALL = {"max_beam_width": 4, "max_batch_size": 4, "max_num_tokens": 96, "max_seq_len": 64}
SMALL |= {"sampler_type": "TorchSampler", "cuda_graph_config": {"batch_sizes": [1, 2]}}
MIXED = [
    Request(models.prompt(seed, 5 + 8 * seed), width, max_tokens=12 + seed, ignore_eos=True)
    for seed, width in enumerate([4, 1, 3, 2, 1])
]


def chosen(mutants):
    return [name for name in mutants if name in SAMPLE or os.environ.get("TEST_ALL_MUTANTS")]


@pytest.fixture
def engine_on(monkeypatch):
    with sources.folder_to_run() as folder, contextlib.closing(EnginePool()) as pool:

        def get(mutant):
            monkeypatch.setenv("TRTLLM_SOURCE", str(mutant.copy_in(folder).root))
            return pool.get("source", **SMALL | mutant.arguments)

        yield get


def states(llm):
    import tensorrt_llm_ext

    return {name: (each.state.value, each.reason) for name, each in tensorrt_llm_ext.status().items()}


@pytest.mark.parametrize("name", chosen(CHANGES_OF_MEANING))
def test_a_change_of_meaning_is_caught(engine_on, name, capsys):
    mutant = CHANGES_OF_MEANING[name]
    engine = engine_on(mutant)
    state, reason = engine.call(states)["mixed_widths"]
    log = capsys.readouterr().out
    print(f"{name}: {reason}")
    assert state == "unsupported" and reason.startswith("the engine's start"), log
    assert log.count("again without its features") == 1
    full, narrow = engine.generate(MIXED[:3:2])
    assert "is not equal to max_beam_width" in narrow.error
    if (
        mutant.same_to_upstream and "pipeline_parallel_size" not in mutant.arguments
    ):  # its beams need one stage
        assert sorted(full.tokens) == sorted(oracle.expected_tokens("llama", MIXED[0]))


@pytest.mark.parametrize("name", chosen(HARMLESS))
def test_a_harmless_change_keeps_every_feature(engine_on, name):
    engine = engine_on(HARMLESS[name])
    found = engine.call(states)
    assert found["self_check"] == found["mixed_widths"] == ("applied", "")
    oracle.assert_matches("llama", MIXED, engine.generate(MIXED))
