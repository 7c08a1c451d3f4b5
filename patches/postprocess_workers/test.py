import pytest


@pytest.mark.gpu2
def test_a_refusal_leaves_the_worker_serving_every_output(start, model_dir, prompt, params):
    llm = start(tensor_parallel_size=2, num_postprocess_workers=1, postprocess_tokenizer_dir=model_dir)
    with pytest.raises(Exception, match="max_beam_width"):
        llm.generate_async(prompt(0), params(2)).result(timeout=120)
    result = llm.generate_async(prompt(1), params(n=2, temperature=1.0)).result(timeout=120)
    assert [len(output.token_ids) for output in result.outputs] == [8, 8]
