def test_a_request_aborted_in_the_queue_is_answered(start, prompt, params):
    llm = start(max_batch_size=1)
    running = [llm.generate_async(prompt(seed), params(1, 100)) for seed in range(3)]
    waiting = llm.generate_async(prompt(3), params())
    waiting.abort()
    assert all(result.result(timeout=120).outputs[0].finish_reason == "length" for result in running)
    assert waiting.result(timeout=20).outputs[0].finish_reason == "cancelled"
