"""Engines on altered copies of upstream's source: a change that we don't know of never gives wrong tokens."""

import contextlib

import pytest

from tests.harness import Request, hosts, models, oracle, sources
from tests.harness.engines import EnginePool

pytestmark = pytest.mark.skipif(not hosts.present(["source"]), reason="needs TensorRT-LLM's source")

UNTESTED = {"TLLM_EXT_UNTESTED": "1"}
MIXED = [
    Request(models.prompt(seed, 5 + 9 * seed), width, max_tokens=12 + seed, ignore_eos=True)
    for seed, width in enumerate([4, 1, 3, 3, 1, 2, 4, 1])
]


@pytest.fixture
def altered(monkeypatch):
    """`altered(make)` gives a pool of engines on the copy that `make(folder)` returns."""
    with sources.folder_to_run() as folder, contextlib.closing(EnginePool()) as pool:

        def use(make):
            monkeypatch.setenv("TRTLLM_SOURCE", str(make(folder).root))
            return pool

        yield use


def note_the_shape(request_id, logits, *_):
    raise ValueError(f"shape {list(logits.shape)}")


def test_the_interfaces_of_august_2026(altered):
    graphs = {"enable_padding": True, "batch_sizes": [1, 4, 8]}
    arguments = {"max_beam_width": 4, "max_num_tokens": 64, "enable_chunked_prefill": True}
    engine = altered(sources.august_2026).get("source", env=UNTESTED, cuda_graph_config=graphs, **arguments)

    def charges(llm):
        return getattr(llm._executor.engine, "charges", 0)

    *answers, failed = engine.generate([*MIXED, Request([1, 2], 3, logits_processor=note_the_shape)])
    oracle.assert_matches("llama", MIXED, answers)
    assert f"shape [3, 1, {models.VOCAB_SIZE}]" in failed.error
    assert engine.call(charges) == 0
    graphs = engine.call(
        lambda llm: sorted(key[0] for key in llm._executor.engine.model_engine.cuda_graph_runner.graphs)
    )
    assert graphs == [1, 4, 8, 16, 24, 32]

    tokens = models.prompt(1, 70)
    rows = models.model("llama").get_input_embeddings().weight.detach()[tokens]
    refused, embedded = engine.generate([Request([1], max_tokens=77), Request({"prompt_embeds": rows}, 2)])
    assert "the sampler refuses 77" in refused.error
    assert embedded.tokens == oracle.expected_tokens("llama", Request(tokens, 2))
