import pytest


@pytest.mark.gpu2
def test_greedy_steps_reach_the_first_pipeline_rank(start, prompt, params, check):
    llm = start(pipeline_parallel_size=2)
    results = [llm.generate_async(prompt(seed), params()) for seed in range(3)]
    for seed, result in enumerate(results):
        check(result, prompt(seed))
