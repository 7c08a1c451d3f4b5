"""When the loop dies, or the engine is shut down, nothing waits for ever."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import Request, answer_of, models, sampling_params, tree
from tests.harness import ranks as each_rank
from tests.harness.processes import run_python

from .test_streaming import stream
from .test_whole_answers import TEXT, spelling

SMALL = {"max_batch_size": 2, "max_num_tokens": 64, "max_seq_len": 64, "cuda_graph_config": None}
CAUSE = "a planted fault"


def break_the_loop(rank):
    import gc

    def fail():
        raise RuntimeError(CAUSE)

    for item in gc.get_objects() if each_rank.number() == rank else ():
        if type(item).__name__ == "PyExecutor" and item.worker_started and item.max_seq_len <= 65:
            item._handle_responses = fail


def submit(llm, count=5):
    params = sampling_params(llm, max_tokens=50, ignore_eos=True)
    return [llm.generate_async(models.prompt(seed), params, streaming=seed == 0) for seed in range(count)]


def is_healthy(llm):
    from tensorrt_llm.serve.openai_server import OpenAIServer

    (server := object.__new__(OpenAIServer)).llm = llm
    return asyncio.run(server.health()).status_code == 200


def die_and_shut_down(llm, rank):
    """What was waiting got; whether health passed before and after; and what a later request gets."""
    each_rank.on_every_rank(break_the_loop, rank)
    healthy = is_healthy(llm)
    errors = [answer_of(result).error for result in submit(llm, 3)]
    for _ in range(100):  # the errors come just before the end of the responses
        if not is_healthy(llm):
            break
        time.sleep(0.05)
    health = healthy, is_healthy(llm)
    with pytest.raises(RuntimeError, match="shutting down"):
        submit(llm)
    llm.shutdown()
    return errors, health


def assert_said_so(errors, health):
    assert all("The engine has stopped" in error and CAUSE in error for error in errors), errors
    assert health == (True, False)


def new_engine(llm):
    return type(llm)(models.path("llama"), kv_cache_config={"max_tokens": 512}, **SMALL)


def test_a_dead_loop_fails_results_and_health(trtllm_host, engines):
    assert_said_so(*engines.get(trtllm_host).call(lambda llm: die_and_shut_down(new_engine(llm), 0)))


def fail_to_send(llm):
    def fail(responses):
        if responses:
            raise RuntimeError(CAUSE)

    with new_engine(llm) as llm:
        llm._executor._await_response_helper.handle_for_worker = fail
        return answer_of(submit(llm, 1)[0]).error, is_healthy(llm)


def test_responses_that_cannot_be_sent_stop_the_engine(trtllm_host, engines):
    error, healthy = engines.get(trtllm_host).call(fail_to_send)
    assert "The engine has stopped" in error and CAUSE in error and not healthy


def leave_a_stream_behind(llm):
    async def start():
        return submit(llm, 1)[0]

    with new_engine(llm) as llm:
        loop = asyncio.new_event_loop()
        loop.run_until_complete(start())
        loop.close()
        with ThreadPoolExecutor(1) as without_loop:
            return without_loop.submit(
                lambda: [answer_of(submit(llm, 1)[0]).error for _ in range(2)]
            ).result()


def test_a_request_that_outlives_its_asyncio_loop_harms_no_other(trtllm_host, engines):
    assert engines.get(trtllm_host).call(leave_a_stream_behind) == [None, None]


def break_it_from_within(req_id, logits, token_ids, stream_ptr, client_id):
    break_the_loop(each_rank.number())


INTERRUPTED = """
import signal, time
import tensorrt_llm_ext
from tensorrt_llm import LLM, SamplingParams
from tests.integration.test_dead_loop import SMALL, answer_of, break_it_from_within, models

signal.signal(signal.SIGINT, signal.default_int_handler)
llm = LLM(models.path("llama"), kv_cache_config={"max_tokens": 512}, **SMALL)
print(answer_of(llm.generate_async([1], SamplingParams(logits_processor=break_it_from_within))).error)
signal.raise_signal(signal.SIGINT)
time.sleep(1000)
"""


def test_an_interrupt_ends_the_program_and_its_dead_worker(trtllm_host):
    code, output = run_python(trtllm_host, ["-c", INTERRUPTED], spawns=True)
    assert "The engine has stopped" in output and code == -signal.SIGINT, output


def shut_down_in_flight(llm):
    results = submit(llm := new_engine(llm), 9)
    llm.shutdown()
    return answer_of(results[-1]).error


def test_shutdown_fails_what_is_in_flight(trtllm_host, engines):
    assert "it has been shut down" in engines.get(trtllm_host).call(shut_down_in_flight)


def what_upstream_does(llm):
    with new_engine(llm) as llm:
        executor = llm._executor.engine
        executor._handle_responses = lambda: 1 / 0
        hook, threading.excepthook = threading.excepthook, lambda _: None
        (result,) = submit(llm, 1)
        executor.worker_thread.join(60)
        threading.excepthook = hook
        time.sleep(0.3)
        return executor.worker_thread.is_alive(), result.queue.empty(), is_healthy(llm)


def test_without_the_patch_results_hang_and_health_passes(trtllm_host, engines):
    upstream = engines.get(trtllm_host, overlay=False, max_beam_width=1)
    assert upstream.call(what_upstream_does) == (False, True, True)


def guided_twice(llm):
    params = sampling_params(llm, max_tokens=4, guided_decoding={"regex": "yes|no"})
    return [answer_of(result) for result in [llm.generate_async([1 + n, 2], params) for n in range(6)]]


@pytest.mark.parametrize("ranks", ["pp2"], indirect=True)
def test_shutdown_of_a_pipeline_fails_what_is_in_flight(trtllm_host, engines, ranks):
    def shut_down(llm):
        results = submit(llm, 40)
        llm.shutdown()
        return answer_of(results[-1])

    answer = engines.get(trtllm_host, **SMALL | {"max_seq_len": 63}, **ranks).call(shut_down)  # for it alone
    assert "shut down" in answer.error if answer.error else answer.outputs[0].finish_reason == "cancelled"


@pytest.mark.parametrize("ranks", ["pp2"], indirect=True)
def test_under_the_rpc_orchestrator(trtllm_host, engines, ranks):
    tree.require(trtllm_host, "executor.rpc_proxy_mixin:RpcExecutorMixin")  # where the proxy is told
    engine = engines.get(trtllm_host, orchestrator_type="rpc", **SMALL, **ranks)
    try:
        assert_said_so(*engine.call(die_and_shut_down, 1))
    finally:
        engine.discard()


@pytest.mark.covers("dead_loop")
def test_on_several_ranks(trtllm_host, engines, ranks):
    """The engine is lost in the end, so it first serves what needs its unusual settings."""
    is_pipeline = "pipeline_parallel_size" in ranks
    workers = {"num_postprocess_workers": 1, "postprocess_tokenizer_dir": models.path("llama")}
    extra = {"guided_decoding_backend": "xgrammar"} if is_pipeline else workers
    engine = engines.get(trtllm_host, **SMALL, **extra, **ranks)
    try:
        assert all(answer.outputs[0].text in ("yes", "no") for answer in engine.call(guided_twice))
        for request, texts in (
            (spelling(), [TEXT]),
            (spelling(n=2, temperature=1.0, stop="f t"), [TEXT[:17]] * 2),
        ):
            assert [total["text"] for total in engine.call(stream, request)[0]] == texts
        assert engine.generate([Request([1], max_tokens=1)])[0].error is None
        assert_said_so(*engine.call(die_and_shut_down, 1 if is_pipeline else 0, deadline=60))
    finally:
        engine.discard()
