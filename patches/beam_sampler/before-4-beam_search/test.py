import pytest
import torch
from tensorrt_llm.decoding.beams.options import SearchOptions
from tensorrt_llm.decoding.beams.search import Search
from tensorrt_llm.decoding.beams.searcher import BeamSearcher, Entry


@pytest.mark.parametrize("width", [2, 5])
def test_a_search_equals_transformers(model, prompt, width):
    token_ids, searcher = prompt(0), BeamSearcher(1, 8, 32, torch.device("cpu"))
    search, rows = Search(SearchOptions(width, width), len(token_ids), 6), [token_ids]
    while not search.done:
        logits = model(torch.tensor(rows)).logits[:, -1].detach()
        searcher.step(logits, [Entry(search, 0, 0)]).deliver([search])
        rows = [token_ids + history for history in search.trellis.histories().tolist()]

    beams = {"num_beams": width, "num_return_sequences": width, "length_penalty": 0.0}
    expected = model.generate(torch.tensor([token_ids]), max_new_tokens=6, eos_token_id=None, **beams)
    assert [token_ids + output.token_ids for output in search.outputs()] == expected.tolist()
