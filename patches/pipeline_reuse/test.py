import pytest
import torch


@pytest.mark.gpu2
def test_a_prompt_that_reuse_shortens_to_one_chunk(start, prompt, params, check):
    llm = start(pipeline_parallel_size=2, enable_chunked_prefill=True, max_num_tokens=64)
    logits = []
    for _ in range(2):
        result = llm.generate_async(prompt(0, 80), params(return_generation_logits=True))
        check(result, prompt(0, 80))
        logits.append(result.outputs[0].generation_logits)
    torch.testing.assert_close(*logits, atol=1e-2, rtol=0)
