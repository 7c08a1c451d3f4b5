"""Whatever is off, the engine lives."""

import pytest

from tensorrt_llm_ext.processors import Ban
from tests.harness import Request, models, oracle

from .embedding_prompts import spoken
from .processor_samples import HistoryMask
from .test_parallel_startup import QUICK


def assert_ours_are_refused(engine, state):
    plain = Request(models.prompt(1), max_tokens=6)
    with_processors = [
        Request([1, 2], logits_processor=given) for given in (Ban([7]), [print, HistoryMask()])
    ]
    ban, own, mixed, served = engine.generate([*with_processors, Request(spoken(0)), plain])
    assert f"Ban needs the patch logits_processors, which is {state}: " in ban.error
    assert "HistoryMask needs the patch logits_processors" in own.error
    assert f"mixed_prompt() needs the patch prompt_embeds, which is {state}: " in mixed.error
    oracle.assert_matches("llama", [plain], [served])


@pytest.mark.covers("features_off")
def test_what_a_disabled_patch_would_serve_is_refused_at_submit(trtllm_host, engines, ranks):
    off = ["beam_sampler", "prompt_embeds"]
    assert_ours_are_refused(
        engines.get(trtllm_host, disable=off, max_beam_width=1, **ranks, **QUICK), "disabled"
    )
