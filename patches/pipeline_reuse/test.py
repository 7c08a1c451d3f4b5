import pytest


@pytest.mark.gpu2
def test_a_prompt_that_reuse_shortens_to_one_chunk(start, prompt, params, check):
    llm = start(pipeline_parallel_size=2, enable_chunked_prefill=True, max_num_tokens=64)
    for _ in range(2):
        check(llm.generate_async(prompt(0, 80), params()), prompt(0, 80))
