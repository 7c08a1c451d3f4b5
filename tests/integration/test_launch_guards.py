"""A pass that would overrun a buffer loses the requests concerned, and nothing else."""

import re
from unittest import mock

import pytest

from tensorrt_llm_ext.beams.state import STEP
from tensorrt_llm_ext.scheduling.limits import Limit
from tensorrt_llm_ext.seams.schedule import LAUNCHING
from tests.harness import models, oracle
from tests.harness.requests import Request, generate

from .engine_state import assert_idle, assert_served, executor_of, loop_error

VICTIM_LEN = 11
VICTIM = Request(models.prompt(0, VICTIM_LEN), 4, max_tokens=20, ignore_eos=True)
OTHERS = [Request(models.prompt(width), width, max_tokens=24, ignore_eos=True) for width in (1, 4, 8)]
EAGER = {"cuda_graph_config": None}
PADDED = {"cuda_graph_config": {"batch_sizes": [1, 4, 8], "enable_padding": True}}


def assert_only_the_first_fails(answers, words, others=OTHERS):
    assert re.search(rf"Request \d+ was stopped before launch: .*{words}", answers[0].error or ""), answers[0]
    oracle.assert_matches("llama", others, answers[1:])


def generate_with_a_bad_entry(llm, position, value):
    """Spoils the victim's state on the device once it is under way, on rank 0 alone."""
    import torch

    executor = executor_of(llm)
    sampler, schedule = executor.sampler, executor._schedule

    def spoil_and_schedule():
        for request in executor.active_requests:
            if request.py_prompt_len == VICTIM_LEN and request.py_decoding_iter >= 3:
                with torch.inference_mode():
                    if position == "lane":
                        executor.ext.inheritance.lanes[request.py_seq_slot, 0] = value
                    elif position == "step":
                        executor.ext.searcher.state.integers[request.py_seq_slot, STEP] = value
                    else:
                        sampler.get_cache_indirection()[request.py_seq_slot, :, position] = value
        return schedule()

    counts = executor.ext.counts
    before = counts["guard_trips"]
    with mock.patch.object(executor, "_schedule", spoil_and_schedule):
        return generate(llm, [VICTIM, *OTHERS]), counts["guard_trips"] - before


@pytest.mark.parametrize(
    ("position", "value"),
    [(VICTIM_LEN + 1, 4), (VICTIM_LEN, -1), (2, 1), (100, 1)],
    ids=["no_such_beam", "negative", "in_the_prompt", "left_by_another_request"],
)
def test_a_bad_table_entry_ends_its_request_alone(trtllm_host, engines, position, value):
    engine = engines.get(trtllm_host)
    answers, trips = engine.call(generate_with_a_bad_entry, position, value)
    assert_only_the_first_fails(answers, f"table of ancestors .* holds {value} .* position {position}")
    assert trips == 1
    assert_idle(engine)


@pytest.mark.parametrize(
    ("what", "words"), [("lane", "must each have a block of their own"), ("step", "has reached position 12")]
)
def test_a_bad_target_for_the_copy_ends_its_request_alone(trtllm_host, engines, what, words):
    answers, _ = engines.get(trtllm_host).call(generate_with_a_bad_entry, what, 1)
    assert_only_the_first_fails(answers, words)


@pytest.mark.covers("launch_guards")
def test_a_bad_entry_on_one_rank_ends_the_request_on_all(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **ranks)
    answers, _ = engine.call(generate_with_a_bad_entry, VICTIM_LEN + 1, 4)
    assert_only_the_first_fails(answers, "on rank 0, the table of ancestors")
    assert_served(engine, OTHERS)


#: Without admission's checks, nothing else stops beams from outgrowing this window.
SLIDING = {"kv_cache_config": {"max_attention_window": [32]}, **EAGER}
OUTGROWS = Request(models.prompt(0, VICTIM_LEN), 4, max_tokens=60, ignore_eos=True)
OUTGROWN = "needs 33 positions in the KV cache's sliding window, which has room for 32"


def unadmitted(llm, function, requests):
    """Disabling the patch would make start-up measure memory with beams, which may outgrow the window too."""
    with mock.patch.object(executor_of(llm).ext, "capacity", None):
        return function(llm, requests)


@pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "no_overlap"])
def test_a_length_past_its_buffer_ends_its_request_alone(trtllm_host, engines, overlap):
    engine = engines.get(trtllm_host, disable_overlap_scheduler=not overlap, **SLIDING)
    assert_only_the_first_fails(engine.call(unadmitted, generate, [OUTGROWS, *OTHERS]), OUTGROWN)
    assert_idle(engine)


@pytest.mark.covers("launch_guards")
def test_every_rank_finds_such_a_length_by_itself(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, env={"TLLM_EXT_CHECK": "0"}, **SLIDING, **ranks)
    assert_only_the_first_fails(engine.call(unadmitted, generate, [OUTGROWS, *OTHERS]), OUTGROWN)
    assert_served(engine, OTHERS)


def test_without_the_patch_an_overrun_ends_every_request(trtllm_host, engines):
    engine = engines.get(trtllm_host, disable=("launch_guards",), **SLIDING)
    try:
        (error,) = engine.call(unadmitted, loop_error, [OUTGROWS])
    finally:
        engine.discard()
    assert "beamWidth" in error


def _fault(name, executor):
    limits = executor.ext.limits
    return {
        "beams": lambda: mock.patch.object(limits, "beams", Limit(4, "search state")),
        "tokens": lambda: mock.patch.object(limits, "tokens", Limit(7, "buffer of input tokens")),
        "rows": lambda: mock.patch.object(limits, "rows", Limit(7, "table of block offsets")),
    }[name]()


def generate_with_a_bad_buffer(llm, name, requests):
    with _fault(name, executor_of(llm)):
        return generate(llm, requests)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("beams", "8 beams in the search state, which has room for 4"),
        ("tokens", "tokens in the buffer of input tokens, which has room for 7"),
        ("rows", r"\d+ rows in the table of block offsets, which has room for 7"),
    ],
)
def test_a_bad_buffer_ends_the_requests_that_would_use_it(trtllm_host, engines, name, words):
    engine = engines.get(trtllm_host, **PADDED)
    wide, narrow = (
        Request(models.prompt(0, 40), 8, max_tokens=4),
        [Request(models.prompt(1), 3, max_tokens=9)],
    )
    assert_only_the_first_fails(engine.call(generate_with_a_bad_buffer, name, [wide, *narrow]), words, narrow)
    assert_served(engine, [wide])


def generate_with_a_moved_workspace(llm):
    import torch

    with mock.patch.object(
        executor_of(llm).model_engine.attn_metadata, "cuda_graph_workspace", torch.empty(9)
    ):
        return generate(llm, [VICTIM])


def test_beams_do_not_run_in_graphs_whose_workspace_has_moved(trtllm_host, engines):
    answers = engines.get(trtllm_host).call(generate_with_a_moved_workspace)
    assert_only_the_first_fails(answers, "attention workspace has moved", [])


def generate_with_no_slots(llm):
    with mock.patch.object(executor_of(llm).ext.limits, "slots", Limit(0, "search state")):
        return generate(llm, [VICTIM])


def test_a_request_with_no_slot_in_the_stores_is_stopped(trtllm_host, engines):
    answers = engines.get(trtllm_host).call(generate_with_no_slots)
    assert_only_the_first_fails(answers, "1 slots in the search state", [])


def test_slots_suffice_when_overlap_turns_them_over_at_every_pass(trtllm_host, engines):
    requests = [Request(models.prompt(seed), 1 + seed % 8, max_tokens=1 + seed % 3) for seed in range(30)]
    assert_served(engines.get(trtllm_host), requests)


def test_guards_are_off_at_width_one(trtllm_host, engines):
    def has_guard(llm):
        return executor_of(llm).ext.limits is not None

    assert engines.get(trtllm_host).call(has_guard)
    assert not engines.get(trtllm_host, max_beam_width=1).call(has_guard)


def device_reads_while_screening(llm):
    """With `TLLM_EXT_CHECK` off, then on: the calls that would wait for the device."""
    from torch.overrides import TorchFunctionMode

    limits, calls, found = executor_of(llm).ext.limits, [], []
    (screen,) = LAUNCHING.handlers

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **kwargs or {})

    def watched(*args):
        with Watch():
            screen(*args)

    for checks_values in (False, True):
        with (
            mock.patch.object(limits, "checks_values", checks_values),
            mock.patch.object(LAUNCHING, "handlers", (watched,)),
        ):
            generate(llm, OTHERS)
        found.append(set(calls) - {"__get__", "stride", "data_ptr"})
    return found


def test_only_the_value_checks_touch_the_device(trtllm_host, engines):
    shapes_only, with_values = engines.get(trtllm_host).call(device_reads_while_screening)
    assert shapes_only == set()
    assert "numpy" in with_values
