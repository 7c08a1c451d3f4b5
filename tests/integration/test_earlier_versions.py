"""A sample of each feature on the 1.2 release candidates, with no setting."""

import contextlib
import re

import pytest
import torch

import tensorrt_llm_ext
from tensorrt_llm_ext.processors import Ban
from tests.conftest import RANKS
from tests.harness import Request, hosts, models, oracle
from tests.harness.engines import EnginePool

from . import embedding_prompts
from .engine_state import assert_idle, assert_served
from .test_beam_search import logits_along
from .test_features_off import assert_ours_are_refused

CHUNKED = {"enable_chunked_prefill": True, "max_num_tokens": 64, "cuda_graph_config": {"batch_sizes": [1, 2]}}
#: Their beams cross a block's edge, and the longer prompts go in chunks.
MIXED = [
    Request(models.prompt(seed, 5 + 23 * seed), width, max_tokens=14 + seed, ignore_eos=True)
    for seed, width in enumerate([4, 8, 1, 3, 2, 1])
]


@contextlib.contextmanager
def pool_on(version):
    root = hosts.source_root().with_name(f"{hosts.source_root().name}-{version}")
    if not root.is_dir():
        pytest.skip(f"needs the source of {version} in {root}")
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(EnginePool()) as pool:
        patch.setenv("TRTLLM_SOURCE", str(root))
        yield pool


def assert_has_every_feature(engine):
    assert not engine.call(
        lambda _: [name for name, found in tensorrt_llm_ext.status().items() if not found.state.fault_is_gone]
    )
    assert_served(engine, MIXED * 2)  # the second time from the cache

    prompt = models.prompt(7)
    banned = oracle.expected_tokens("llama", Request(prompt, max_tokens=6))[0][:2]
    for width in (1, 3):
        fields = {"max_tokens": 6, "ignore_eos": True}
        banning = Request(prompt, width, logits_processor=Ban(banned), **fields)
        penalized = Request(prompt, width, repetition_penalty=1.4, **fields)
        first, second = engine.generate([banning, penalized])
        oracle.assert_matches("llama", [banning], [first], suppress_tokens=banned, renormalize_logits=True)
        oracle.assert_matches("llama", [penalized], [second], repetition_penalty=1.4)

    guided = [
        Request(prompt, width, max_tokens=12, guided_decoding={"regex": "[0-9]{2}-[xy]"}) for width in (1, 4)
    ]
    *answers, too_wide = engine.generate([*guided, Request(prompt, 9)])
    texts = [output.text for answer in answers for output in answer.outputs]
    assert len(texts) == 5 and all(re.fullmatch("[0-9]{2}-[xy]", text) for text in texts)
    assert "max_beam_width 8" in too_wide.error

    spoken = [Request(embedding_prompts.spoken(width), width, max_tokens=5) for width in (1, 3)]
    embedding_prompts.assert_served(engine, spoken)
    assert_idle(engine)


@pytest.mark.parametrize("version", ["1.2.0rc2", "1.2.0rc1"])
def test_on_one_rank(version):
    with pool_on(version) as pool:
        assert_has_every_feature(engine := pool.get("source", **CHUNKED))
        wanting = [
            Request(models.prompt(width), width, max_tokens=4, return_generation_logits=True)
            for width in (1, 3)
        ]
        for request, answer in zip(wanting, engine.generate(wanting), strict=True):
            for output, token_ids in zip(answer.outputs, answer.tokens, strict=True):
                right = logits_along(request.prompt, token_ids)
                torch.testing.assert_close(output.generation_logits, right, atol=1e-3, rtol=0)


@pytest.mark.mpi
@pytest.mark.parametrize(("version", "layout"), [("1.2.0rc2", "pp2"), ("1.2.0rc1", "tp2")])
def test_on_two_ranks(version, layout):
    with pool_on(version) as pool:
        assert_has_every_feature(pool.get("source", **CHUNKED, **RANKS[layout]))


def test_on_1_0_the_import_is_harmless_and_says_what_it_serves(capsys):
    with pool_on("1.0.0") as pool:
        engine = pool.get("source", max_beam_width=1, cuda_graph_config=None)
        assert_ours_are_refused(engine, "unsupported")
    assert "start at 1.2.0rc1" in capsys.readouterr().out
