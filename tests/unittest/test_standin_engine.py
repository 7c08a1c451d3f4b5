"""Upstream alone, over the stand-in, gives the tokens of `transformers` wherever it has no known fault."""

import re
import subprocess
import sys

import pytest
import torch
import transformers

from tests.harness import hosts, models, oracle
from tests.harness.processes import EngineError
from tests.harness.requests import Request

pytestmark = pytest.mark.skipif(hosts.why_absent("source") is not None, reason="needs upstream's source")

PADDED_GRAPHS = {"cuda_graph_config": {"batch_sizes": [4], "enable_padding": True}}
EAGER = {"cuda_graph_config": None, "disable_overlap_scheduler": True}
SMALL_BLOCKS = {"tokens_per_block": 8}


def plain_engine(engines, model="llama", width=1, **arguments):
    settings = {"max_beam_width": width, "max_batch_size": 4, "sampler_type": "TorchSampler"}
    return engines.get("source", model, overlay=False, **settings | arguments)


def assert_exact(engine, model="llama", width=1, max_tokens=12):
    """Twice, so that the second run reuses the blocks of the first."""
    prompts = [models.prompt(length, length) for length in (5, 16, 37)]
    requests = [Request(prompt, width, max_tokens=max_tokens, end_id=-1) for prompt in prompts]
    expected = [oracle.expected_tokens(model, request) for request in requests]
    for _ in range(2):
        answers = engine.generate(requests)
        assert [answer.tokens for answer in answers] == expected
    return answers


def test_importing_the_stand_in_changes_nothing():
    code = "import sys; n = len(sys.meta_path); import tests.standin.launch; "
    code += "assert len(sys.meta_path) == n and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=hosts.ROOT, check=True)


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("arguments", [EAGER, PADDED_GRAPHS], ids=["eager", "overlap_and_graphs"])
def test_greedy_and_beam_search(engines, width, arguments):
    answers = assert_exact(plain_engine(engines, width=width, **arguments), width=width)
    assert answers[-1].cached_tokens >= 32


def test_chunked_prefill(engines):
    assert_exact(
        plain_engine(engines, enable_chunked_prefill=True, max_num_tokens=16, kv_cache_config=SMALL_BLOCKS)
    )


def test_pausing_under_max_utilization(engines):
    policy = {"capacity_scheduler_policy": "MAX_UTILIZATION"}
    cache = SMALL_BLOCKS | {"max_tokens": 160}
    engine = plain_engine(engines, scheduler_config=policy, kv_cache_config=cache, **EAGER)
    assert (
        engine.call(lambda llm: llm._executor.engine.kv_cache_manager.impl.max_num_blocks) * 8 < 58 + 3 * 60
    )
    assert_exact(engine, max_tokens=60)


@pytest.mark.parametrize(
    ("config", "fields", "arguments"),
    [
        ("Qwen3Config", {}, {}),
        (
            "Gemma3TextConfig",
            {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
            {"attn_backend": "TRTLLM", "kv_cache_config": SMALL_BLOCKS | {"max_attention_window": [16, 160]}},
        ),
    ],
    ids=["qwen3", "gemma3_with_a_sliding_window"],
)
def test_other_architectures(engines, tmp_path, config, fields, arguments):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": models.VOCAB_SIZE}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, config)(
        **sizes,
        **counts,
        **fields,
        max_position_embeddings=256,
        initializer_range=0.25,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    models.tokenizer("llama").save_pretrained(tmp_path)
    assert_exact(plain_engine(engines, str(tmp_path), **arguments), str(tmp_path), max_tokens=24)


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_upstreams_guided_decoding(engines, backend):
    pytest.importorskip(backend)
    request = Request(models.prompt(0), max_tokens=12, guided_decoding={"regex": "[0-9]{4}"})
    (answer,) = plain_engine(engines, guided_decoding_backend=backend).generate([request])
    assert re.fullmatch("[0-9]{4}", answer.outputs[0].text), answer


def test_sampling_stays_in_the_top_k_and_children_differ(engines):
    prompt = models.prompt(0)
    request = Request(prompt, n=4, max_tokens=8, top_k=3, top_p=0.99, temperature=2.0, end_id=-1)
    (answer,) = plain_engine(engines, **EAGER).generate([request])
    assert len(set(map(tuple, answer.tokens))) > 1
    for tokens in answer.tokens:
        logits = models.model("llama")(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert all(token in best for token, best in zip(tokens, logits.topk(3).indices.tolist(), strict=True))


def test_the_native_sampler_says_that_it_cannot_run(engines):
    with pytest.raises(EngineError, match="TRTLLMSampler is written in C"):
        plain_engine(engines, sampler_type="TRTLLMSampler").generate([])


def test_several_ranks(engines, ranks):
    assert_exact(plain_engine(engines, **ranks, **PADDED_GRAPHS))
