"""With `TLLM_EXT_RIDE_WIDTHS`, narrower beam requests share wider passes, and get the same answers."""

import pytest

from tensorrt_llm_ext.telemetry import counts
from tests.harness import Request, models, oracle
from tests.harness.processes import EngineError
from tests.harness.requests import generate

from . import processor_samples as samples
from .engine_state import assert_idle
from .parallel.watch import assert_ranks_agree, watched
from .test_mixed_widths import MODES, every_width

RIDING = {"TLLM_EXT_RIDE_WIDTHS": "4,8"}


def with_pass_widths(llm, requests):
    before = counts.copy()
    answers = generate(llm, requests)
    return answers, {int(key.rpartition("_")[2]) for key in counts - before if key.startswith("steps.")}


def searches_that_end_early():
    stops = {"stop_token_ids": list(range(1, 25)), "max_tokens": 20}
    return [
        Request(models.prompt(1), 2, **stops),
        Request(models.prompt(2), 3, length_penalty=1.0, early_stopping=0, logprobs=2, **stops),
        Request(models.prompt(3), 5, n=2, length_penalty=2.0, early_stopping=2, **stops),
        Request(models.prompt(4), 4, **stops),
        Request(models.prompt(5), **stops),
    ]


@pytest.mark.parametrize("mode", ["padded_graphs", "no_overlap"])
def test_riders_get_the_answers_of_their_own_widths(trtllm_host, engines, mode):
    engine = engines.get(trtllm_host, env=RIDING, **MODES[mode])
    requests = every_width(40) + searches_that_end_early()
    answers, widths = engine.call(with_pass_widths, requests)
    oracle.assert_matches("llama", requests, answers)
    assert widths == {1, 4, 8}
    assert_idle(engine)


def three_rows(request_id, logits, token_ids, stream, client_id):
    assert (logits.shape[1], len(token_ids)) == (3, 3)


def test_processors_and_logits_leave_the_spare_rows_out(trtllm_host, engines):
    engine = engines.get(trtllm_host, env=RIDING, **MODES["no_overlap"])
    masked = [
        Request(models.prompt(width), width, max_tokens=8, logits_processor=processor)
        for width, processor in ((2, samples.history_mask), (3, samples.HistoryMask()))
    ]
    asked = {"max_tokens": 8, "ignore_eos": True, "return_generation_logits": True, "logprobs": 1}
    watching = Request(models.prompt(0), 3, logits_processor=three_rows, **asked)
    *answers, last = engine.generate([*masked, watching])
    oracle.assert_matches("llama", masked, answers, **samples.HISTORY_MASK)
    oracle.assert_matches("llama", [watching], [last])
    for output in last.outputs:
        chosen = output.generation_logits.log_softmax(dim=1)[range(8), output.token_ids]
        assert chosen.sum().item() == pytest.approx(output.cumulative_logprob, abs=1e-3)


def test_a_request_that_would_take_much_of_the_cache_keeps_its_own_width(trtllm_host, engines):
    engine = engines.get(
        trtllm_host, env=RIDING, cuda_graph_config=None, kv_cache_config={"max_tokens": 2560}
    )
    requests = [Request(models.prompt(0), 5, max_tokens=count, ignore_eos=True) for count in (8, 70)]
    answers, widths = engine.call(with_pass_widths, requests)
    oracle.assert_matches("llama", requests, answers)
    assert widths - {1} == {5, 8}


def test_a_bad_setting_is_named(trtllm_host, engines):
    with pytest.raises(EngineError, match="TLLM_EXT_RIDE_WIDTHS must list positive integers"):
        engines.get(trtllm_host, env={"TLLM_EXT_RIDE_WIDTHS": "wide"}).generate([])


def test_riders_on_several_ranks(trtllm_host, engines, ranks):
    requests = searches_that_end_early()
    engine = engines.get(trtllm_host, env=RIDING, cuda_graph_config=None, **ranks)
    answers, steps = engine.call(watched, generate, requests)
    oracle.assert_matches("llama", requests, answers)
    assert_ranks_agree(steps)
    assert {step.width for step in steps[0]} >= {4, 8} and not {step.width for step in steps[0]} & {2, 3, 5}
