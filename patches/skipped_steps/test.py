def test_requests_that_take_turns_get_the_tokens_that_they_get_alone(start, prompt, params):
    llm = start(max_beam_width=4, max_num_tokens=16, sampler_type="TorchSampler", cuda_graph_config=None)
    requests = [(prompt(seed, 3), params(4, 8 + seed)) for seed in range(8)]

    def tokens(result):
        return sorted(list(output.token_ids) for output in result.outputs)

    together = llm.generate(*map(list, zip(*requests, strict=True)))
    assert [tokens(result) for result in together] == [tokens(llm.generate(*request)) for request in requests]
