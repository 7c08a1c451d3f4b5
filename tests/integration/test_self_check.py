"""The start-up check passes on sound engines and leaves no trace. A failure leaves a working engine."""

import contextlib
import gc
import logging
import os
import random
import sys
import time
import weakref

import pytest
import torch

import tensorrt_llm_ext
from tests.harness import Request, hosts, models, oracle
from tests.harness.child import open_result_queues, session_over
from tests.harness.ranks import number, on_every_rank
from tests.harness.requests import generate, sampling_params
from tests.integration.odd_models import sliding_model  # noqa: F401

SMALL = {"max_beam_width": 4, "max_batch_size": 4, "max_num_tokens": 64, "max_seq_len": 64}
SMALL |= {"cuda_graph_config": None, "sampler_type": "TorchSampler"}
FORCED = {"TLLM_EXT_SELF_CHECK": "1"}
with_native_beams = pytest.mark.skipif(hosts.before_1_3(), reason="there, they need the C++ sampler")
PLAIN, NARROW, FULL = (Request(models.prompt(width), width, max_tokens=5) for width in (1, 2, 4))


@pytest.fixture
def process(trtllm_host, engines):
    """For `call` alone: each test starts engines of its own there."""
    if trtllm_host == "fork":
        pytest.skip("only the overlay checks itself")
    return engines.get(trtllm_host, env={"TLLM_EXT_UNTESTED": "1"}, **SMALL | {"max_beam_width": 1})


def reinstall():
    tensorrt_llm_ext.uninstall()
    tensorrt_llm_ext.install()


@contextlib.contextmanager
def checking(**variables):
    """Gives the overlay's log, a function that starts an engine, and afterwards a clean process."""
    from tensorrt_llm import LLM

    log, started, before = [], [], dict(os.environ)
    logger, handler = logging.getLogger("tensorrt_llm_ext"), logging.Handler()
    handler.emit = lambda record: log.append(record.getMessage())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)

    def start(model="llama", **arguments):
        started.append(
            LLM(models.path(model), **SMALL | {"kv_cache_config": {"max_tokens": 4096}} | arguments)
        )
        return started[-1]

    os.environ.update(FORCED | variables)
    reinstall()
    try:
        yield log, start
    finally:
        for llm in started:
            llm.shutdown()
        logger.removeHandler(handler)
        for name in FORCED | variables:
            del os.environ[name]
        os.environ.update(before)
        remove_faults()
        tensorrt_llm_ext.settings.withdraw(None)
        reinstall()


def plant(fault, patch="mixed_widths"):
    """Gives a patch one more handler, which is faulty."""
    from tensorrt_llm_ext.seams import sample, scopes, startup

    def throws(*_):
        raise KeyError("planted")

    def spoils_beams(executor, batch, outputs):
        if executor.ext.searches and executor.model_engine.max_seq_len == 64:
            with torch.inference_mode():
                outputs["logits"] *= 2
        return scopes.NOTHING

    hook, handler = {
        "throws": (startup.READY, throws),
        "throws_on_rank_1": (startup.EXECUTOR_BUILT, lambda *_: number() == 1 and throws()),
        "sleeps": (startup.EXECUTOR_BUILT, _as_if_ours("lambda *_: time.sleep(1000)")),
        "spins_in_check": (
            sample.SAMPLING,
            _as_if_ours("lambda executor, *_: any(time.sleep(0.1) for _ in range(9999 * "
            "bool(executor.ext.checking))) or scopes.NOTHING", scopes=scopes),
        ),
        "spoils_beams": (sample.SAMPLING, spoils_beams),
    }[fault]  # fmt: skip
    handler.planted = True
    sys.modules[f"tensorrt_llm_ext.patches.{patch}"].PATCH.on(hook)(handler)
    reinstall()


def _as_if_ours(code, file="planted.py", **names):
    return eval(compile(code, f"{tensorrt_llm_ext.__path__[0]}/{file}", "eval"), {"time": time, **names})


def remove_faults():
    from tensorrt_llm_ext.overlay.plan import all_patches

    for patch in all_patches():
        patch.handlers[:] = [each for each in patch.handlers if not hasattr(each[1], "planted")]


def lines(log, words):
    return [line for line in log if words in line]


def refuse_with_id(request_id, *_):
    raise ValueError(f"id {request_id}")


def prefilled_tokens(llm):
    if hasattr(llm._executor, "dispatch_stats_thread"):  # before 1.3, it takes them from the engine
        return sum(each["inflightBatchingStats"]["numCtxTokens"] for each in llm.get_stats(timeout=3))
    return sum(each.inflight_batching_stats.num_ctx_tokens for each, _ in llm._executor.fetch_stats())


def all_that_a_user_sees(llm):
    seen = {"counters": tensorrt_llm_ext.counters(llm), "random": (random.random(), torch.rand(1).item())}
    seen["stats"] = llm._executor.fetch_stats()
    # The check's own first prompt.
    prompt = random.Random(0).choices(range(models.VOCAB_SIZE // 8, models.VOCAB_SIZE // 2), k=29)
    first = llm.generate_async(prompt, sampling_params(llm, temperature=1.0, max_tokens=8)).result()
    seen["first"] = first.request_id, getattr(first, "cached_tokens", 0), first.outputs[0].token_ids
    seen["prefills"] = prefilled_tokens(llm)
    seen["id in the engine"] = generate(llm, [Request([1], logits_processor=refuse_with_id)])[0].error
    return seen


def test_the_check_leaves_no_trace(process):
    def start_and_look(_, forced):
        with checking(TLLM_EXT_SELF_CHECK=forced) as (log, start):
            random.seed(1)
            torch.manual_seed(1)
            return all_that_a_user_sees(start(enable_iter_perf_stats=True)), lines(log, "check passed")

    (checked, passed), (unchecked, none) = (process.call(start_and_look, forced) for forced in "10")
    assert (len(passed), none) == (1, [])
    assert checked == unchecked
    assert checked["prefills"] == 29


def test_the_first_statistics_come_from_a_spawned_worker(trtllm_host, engines, process):
    def prefills(llm):
        generate(llm, [Request(models.prompt(0, 29), max_tokens=4)])
        counts = [each["inflightBatchingStats"]["numCtxTokens"] for each in llm.get_stats(timeout=3)]
        return tensorrt_llm_ext.status()["self_check"].state.value, sum(counts)

    engine = engines.get(trtllm_host, spawn=True, env=FORCED, enable_iter_perf_stats=True, **SMALL)
    assert engine.call(prefills) == ("applied", 29)
    engine.discard()


ODD = {
    "one_beam_and_no_tokenizer": {"max_beam_width": 1, "max_batch_size": 1, "skip_tokenizer_init": True},
    "short": {"max_seq_len": 8},
    "two_blocks": {"kv_cache_config": {"max_tokens": 64}},
    "no_beams": {
        "attn_backend": "VANILLA",
        "kv_cache_config": {"max_tokens": 1024, "enable_block_reuse": False},
    },
    "rounded": {"dtype": "bfloat16", "kv_cache_config": {"max_tokens": 4096, "dtype": "fp8"}},
    "sliding": {"max_num_tokens": 32, "enable_chunked_prefill": True},
}
if hosts.before_1_3():
    del ODD["no_beams"]  # that backend does not start there


def test_odd_engines_pass(process, sliding_model):  # noqa: F811
    def start_each(_):
        with checking() as (log, start):
            for name, arguments in ODD.items():
                start(sliding_model if name == "sliding" else "llama", **arguments).shutdown()
            return log

    log = process.call(start_each)
    assert len(lines(log, "check passed")) == len(ODD), log


@with_native_beams
def test_an_engine_that_cannot_be_checked_keeps_its_patches(process):
    def start_both(_):
        with checking() as (log, start):
            start(load_format="dummy")
        with checking(TLLM_EXT_DISABLE="mixed_widths") as (more, start):
            answers = generate(start(), [FULL])
            return log + more, answers, tensorrt_llm_ext.status()

    log, answers, status = process.call(start_both)
    assert len(lines(log, "leaves out its start-up check")) == 2 and not lines(log, "again without")
    assert status["beam_sampler"].state == "applied"
    oracle.assert_matches("llama", [FULL], answers)


def test_an_engine_that_keeps_upstreams_sampler_claims_no_features(process):
    def start_with_drafts(_):
        from tensorrt_llm.llmapi import NGramDecodingConfig

        drafts = NGramDecodingConfig(max_draft_len=2, max_matching_ngram_size=2)
        with checking() as (log, start):
            start(max_beam_width=1, speculative_config=drafts, disable_overlap_scheduler=True)
            return log

    (line,) = process.call(start_with_drafts)
    assert line.endswith("this engine samples as it does without the import")


def test_upstream_may_take_any_time_under_a_caller_of_ours():
    """As in `serve` with the worker in its process, or under a patch that stands round the warm-up."""
    from tensorrt_llm_ext.patches.self_check.ranks import PatchHangs, _interrupting_hangs

    seam = _as_if_ours("lambda: time.sleep(0.5)", "seams/planted.py")
    with _interrupting_hangs(weakref.WeakSet(), 0.1):
        _as_if_ours("lambda: seam()", seam=seam)()
        with pytest.raises(PatchHangs):
            _as_if_ours("lambda: time.sleep(30)")()


def models_in_memory():
    gc.collect()
    return weakref.WeakSet(each for each in gc.get_objects() if type(each).__name__ == "LlamaForCausalLM")


@with_native_beams
@pytest.mark.parametrize(
    ("fault", "cause", "dead_loop"),
    [
        ("spoils_beams", "check failed: ", "applied"),
        ("throws", "start failed with KeyError: 'planted'", "unsupported"),
        ("sleeps", "start failed with PatchHangs", "unsupported"),
        ("spins_in_check", "PatchHangs", "unsupported"),
    ],
)
def test_a_failure_leaves_a_working_engine_and_one_warning(process, fault, cause, dead_loop):
    def start_with_fault(_):
        from tensorrt_llm_ext.processors import Ban

        others = models_in_memory()
        with checking(TLLM_EXT_START_SECONDS="5" if fault.startswith(("sleeps", "spins")) else "") as (
            log,
            start,
        ):
            plant(fault)
            llm = start()
            answers = generate(llm, [FULL, NARROW, Request([1], 4, logits_processor=Ban([7]))])
            return log, answers, tensorrt_llm_ext.status(), len(set(models_in_memory()) - set(others))

    log, (full, narrow, banned), status, new_models = process.call(start_with_fault)
    (warning,) = lines(log, cause)
    assert "again without its features" in warning
    assert sorted(full.tokens) == sorted(oracle.expected_tokens("llama", FULL))
    assert "is not equal to max_beam_width" in narrow.error
    assert "logits_processors, which is unsupported" in banned.error and cause in banned.error
    assert "TLLM_EXT_UNTESTED=1" in banned.error
    assert status["dead_loop"].state == dead_loop
    assert new_models == 1


def test_strict_makes_it_an_error(process):
    def start_strictly(_):
        with checking(TLLM_EXT_STRICT="1") as (_, start):
            plant("spoils_beams")
            with pytest.raises(RuntimeError, match=r"start-up check failed.*TLLM_EXT_STRICT"):
                start()

    process.call(start_strictly)


def test_a_start_that_fails_anyway_is_not_held_against_the_patches(process, tmp_path):
    def start_on_nothing(_):
        with checking() as (log, start):
            with pytest.raises(Exception, match=str(tmp_path)):
                start(tmp_path)
            return log, tensorrt_llm_ext.status()

    log, status = process.call(start_on_nothing)
    assert status["mixed_widths"].state == "applied"
    assert not lines(log, "again without")


@with_native_beams
def test_a_healthy_engine_keeps_the_patches_when_another_fails(process):
    def start_both(_):
        from tensorrt_llm_ext.processors import Ban

        with checking() as (log, start):
            plant("spoils_beams")  # on the engine with the usual length
            healthy, failed = start(max_seq_len=60), start()
            banned = Request([1], 4, logits_processor=Ban([7]))
            return log, generate(healthy, [PLAIN, NARROW]), generate(failed, [FULL, NARROW, banned])

    log, healthy, (full, narrow, banned) = process.call(start_both)
    assert len(lines(log, "again without")) == len(lines(log, "samples as it does without the import")) == 1
    oracle.assert_matches("llama", [PLAIN, NARROW], healthy)
    assert sorted(full.tokens) == sorted(oracle.expected_tokens("llama", FULL))
    assert "is not equal to max_beam_width" in narrow.error
    assert "off for this engine" in banned.error


@pytest.mark.covers("self_check")
def test_ranks_pass_the_check_and_start_again_if_one_throws(trtllm_host, engines, ranks):
    if trtllm_host == "fork" or hosts.before_1_3():
        pytest.skip("needs the overlay, and ranks that outlive an engine")

    def start_twice(llm):
        llm.shutdown()
        with checking() as (log, start):
            sound = start(_mpi_session=session_over(2), **ranks)
            counts, answers = tensorrt_llm_ext.counters(sound), generate(sound, [PLAIN, NARROW])
            sound.shutdown()
            on_every_rank(plant, "throws_on_rank_1")
            answers += generate(start(_mpi_session=session_over(2), max_beam_width=1, **ranks), [PLAIN])
            states = on_every_rank(tensorrt_llm_ext.status)
        on_every_rank(remove_faults)
        for queue in open_result_queues():
            queue.socket.close(linger=0)
        return log, counts, answers, states

    log, counts, answers, states = engines.get(trtllm_host, **ranks, **SMALL).call(start_twice)
    assert len(lines(log, "check passed")) == len(lines(log, "again without")) == 1
    assert not counts
    oracle.assert_matches("llama", [PLAIN, NARROW, PLAIN], answers)
    assert [each["mixed_widths"].state for each in states] == ["unsupported"] * 2
