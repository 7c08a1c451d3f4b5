import torch
from tensorrt_llm.decoding.beams.options import SearchOptions
from tensorrt_llm.decoding.beams.search import Search
from tensorrt_llm.decoding.beams.searcher import BeamSearcher, Entry
from tensorrt_llm.decoding.processors import Processor, step
from tensorrt_llm.decoding.processors.chain import Chain
from tensorrt_llm.decoding.processors.plan import Plan, as_recipe


class NeverRepeat(Processor):
    def start(self, context):
        return []

    def advance(self, state, token):
        state.append(token)
        return state

    def apply(self, state, logits):
        logits[state] = -float("inf")


def test_each_beam_keeps_its_own_state():
    width, vocab = 4, 8
    torch.manual_seed(0)
    searcher = BeamSearcher(1, width, 16, torch.device("cpu"))
    search = Search(SearchOptions(width, width), 1, vocab)
    chain = Chain(Plan((as_recipe(NeverRepeat()),), None, ()), [1], 0, search=search)
    while not search.done:
        logits = torch.randn(width, vocab)
        assert not step.run(logits, [(chain, 0)])
        searcher.step(logits, [Entry(search, 0, 0)]).deliver([search])
    assert [sorted(output.token_ids) for output in search.outputs()] == [list(range(vocab))] * width
