"""An abort between prefill chunks leaves nothing wrong in the prefix cache."""

from unittest import mock

from tests.harness import Request, models, oracle
from tests.harness.requests import generate

from .engine_state import executor_of

CHUNKED = {
    "max_beam_width": 1,
    "max_num_tokens": 32,
    "enable_chunked_prefill": True,
    "cuda_graph_config": None,
}
LONG = Request(models.prompt(5, 128), max_tokens=6, ignore_eos=True)


def abort_in_the_first_chunk_and_ask_again(llm):
    executor = executor_of(llm)
    forward = executor._forward_step

    def abort_and_forward(batch, *args):
        holder = executor if hasattr(executor, "canceled_req_ids") else executor.executor_request_queue
        holder.canceled_req_ids.extend(request.py_request_id for request in batch.context_requests)
        return forward(batch, *args)

    with mock.patch.object(executor, "_forward_step", abort_and_forward):
        (aborted,) = generate(llm, [LONG])
    assert aborted.outputs[0].finish_reason == "cancelled"
    return generate(llm, [LONG])[0]


def test_the_same_prompt_is_served_rightly_afterwards(trtllm_host, engines):
    answer = engines.get(trtllm_host, **CHUNKED).call(abort_in_the_first_chunk_and_ask_again)
    assert answer.cached_tokens > 32
    oracle.assert_matches("llama", [LONG], [answer])


def test_upstream_alone_reuses_blocks_that_were_never_computed(trtllm_host, engines):
    answer = engines.get(trtllm_host, overlay=False, **CHUNKED).call(abort_in_the_first_chunk_and_ask_again)
    assert answer.cached_tokens > 32
    assert answer.tokens != oracle.expected_tokens("llama", LONG)
