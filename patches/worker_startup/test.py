import pytest


@pytest.mark.gpu2
def test_spawned_workers_have_the_fixes(start, prompt, params, check):
    llm = start(max_beam_width=4, tensor_parallel_size=2)
    check(llm.generate_async(prompt(0), params(2)), prompt(0), 2)
