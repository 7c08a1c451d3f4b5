"""A short, seeded run of scripts/soak.py."""

from tests.harness.processes import DEADLINE

from . import soak


def test_every_request_gets_one_right_answer_and_nothing_is_left(host, engines, caplog):
    caplog.set_level(
        "CRITICAL", "tensorrt_llm_ext"
    )  # pytest keeps logged tracebacks, and all that they reach
    outcomes = soak.run_round(engines.get(host, **soak.ENGINE), seed=3, count=80, deadline=DEADLINE)
    names = ("plain", "stop", "ban", "bias", "stateful", "penalty", "embedding", "stop string", "guide")
    kinds = {f"right: {kind}" for kind in (*names, "prompt logprobs")}
    assert set(outcomes) >= kinds | {"refused or failed", "aborted while waiting"}
