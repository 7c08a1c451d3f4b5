"""A short, seeded run of scripts/soak.py."""

import pytest

from tests.harness import Request, models, oracle
from tests.harness.processes import DEADLINE
from tests.harness.requests import Answer

from . import soak
from .soak_cases import KINDS, Case


def test_every_request_gets_one_right_answer_and_nothing_is_left(host, engines, caplog):
    caplog.set_level("CRITICAL", "tensorrt_llm_ext")  # pytest keeps logged tracebacks, and all they reach
    outcomes, faults = soak.run_round(engines.get(host, **soak.ENGINE), seed=3, count=80, deadline=DEADLINE)
    assert not faults, "\n".join(faults)
    seen = {outcome.split(": ")[-1] for outcome in outcomes}
    assert seen >= {*KINDS, "embeddings", "refused or failed", "aborted while waiting"}


def test_a_wrong_answer_is_not_taken_for_a_tie():
    request = Request(models.prompt(1), 3, max_tokens=4)
    case = Case("plain", request, lambda: oracle.expected("llama", request, use_cache=True))
    answer = Answer(case.right())
    for output in answer.outputs:
        output.text = models.tokenizer("llama").decode(output.token_ids)
    assert soak._judge(case, answer) == "right: plain"
    answer.outputs.reverse()
    with pytest.raises(AssertionError):
        soak._judge(case, answer)
    assert not soak._is_right_within_rounding(case, answer)
