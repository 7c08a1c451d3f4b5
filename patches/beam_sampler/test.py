import pytest
import torch


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.gpu2)])
def test_beams_equal_transformers(start, model, prompt, params, ranks):
    llm = start(max_beam_width=4, sampler_type="TorchSampler", pipeline_parallel_size=ranks)
    token_ids = prompt(0)
    end_id = llm.generate(token_ids, params(4)).outputs[0].token_ids[2]
    result = llm.generate(token_ids, params(4, 12, ignore_eos=False, end_id=end_id, length_penalty=2.0))

    search = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 2.0, "early_stopping": True}
    rows = model.generate(torch.tensor([token_ids]), max_new_tokens=12, eos_token_id=end_id, **search)

    def before_the_end(tokens):
        return tokens[: tokens.index(end_id)] if end_id in tokens else tokens

    expected = [before_the_end(row) for row in rows[:, len(token_ids) :].tolist()]
    assert [before_the_end(list(output.token_ids)) for output in result.outputs] == expected
