import contextlib

from tensorrt_llm.executor.utils import RequestError


def test_shutdown_ends_the_requests_in_flight(start, prompt, params):
    llm = start(max_batch_size=1)
    last = [llm.generate_async(prompt(seed), params(1, 100)) for seed in range(8)][-1]
    llm.shutdown()
    with contextlib.suppress(RequestError):
        last.result(timeout=20)
    assert last.outputs[0].finish_reason in (None, "cancelled")
