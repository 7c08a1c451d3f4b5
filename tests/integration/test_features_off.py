"""Whatever is off, the engine lives."""

import pytest

from tensorrt_llm_ext.processors import Ban
from tests.harness import Request, models, oracle

from .embedding_prompts import rows, spoken
from .processor_samples import HistoryMask
from .test_parallel_startup import QUICK


def assert_ours_are_refused(engine, state):
    plain = Request(models.prompt(1), max_tokens=6)
    with_processors = [
        Request([1, 2], logits_processor=given) for given in (Ban([7]), [print, HistoryMask()])
    ]
    # Upstream alone would answer this one from its token ids.
    masked = {"prompt_token_ids": [1, 0], "prompt_embeds": rows(0, 1), "prompt_embeds_mask": [False, True]}
    embedded = map(Request, (spoken(0), masked, {"prompt_embeds": rows(0, 1)}))
    ban, own, mixed, *dicts, served = engine.generate([*with_processors, *embedded, plain])
    assert f"Ban needs the patch logits_processors, which is {state}: " in ban.error
    assert "HistoryMask needs the patch logits_processors" in own.error
    assert f"mixed_prompt() needs the patch prompt_embeds, which is {state}: " in mixed.error
    assert all("prompt_embeds needs the patch prompt_embeds" in str(each.error) for each in dicts)
    oracle.assert_matches("llama", [plain], [served])
    return ban.error


@pytest.mark.covers("features_off")
def test_what_a_disabled_patch_would_serve_is_refused_at_submit(trtllm_host, engines, ranks):
    off = ["skipped_steps", "prompt_embeds"]
    error = assert_ours_are_refused(
        engines.get(trtllm_host, disable=off, max_beam_width=1, **ranks, **QUICK), "disabled"
    )
    assert "take skipped_steps out of TLLM_EXT_DISABLE" in error
