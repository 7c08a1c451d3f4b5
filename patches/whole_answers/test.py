def test_prompt_logprobs_are_whole_with_block_reuse(start, prompt, params):
    llm = start()
    for _ in range(2):
        result = llm.generate(prompt(0, 100), params(prompt_logprobs=1))
        assert len(result.outputs[0].prompt_logprobs) == 100
