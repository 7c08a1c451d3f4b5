import itertools

import torch
from tensorrt_llm.decoding.beams import news
from tensorrt_llm.decoding.beams.options import SearchOptions
from tensorrt_llm.decoding.beams.state import BeamState, StepBatch
from tensorrt_llm.decoding.beams.torch_step import torch_step
from tensorrt_llm.decoding.beams.trellis import Trellis


def test_an_exhaustive_search_finds_the_best_sequences():
    vocab, steps, width = 4, 3, 16
    torch.manual_seed(0)
    after = torch.randn(vocab, vocab).log_softmax(dim=1)  # by the previous token
    options, state = SearchOptions(width, width), BeamState(1, width, 8, torch.device("cpu"))
    state.reset([(0, options, 1, steps)])
    trellis, layout = Trellis(options), torch.tensor([[0], [0], [width]], dtype=torch.int32)
    for step in range(steps):
        logits = after[state.tokens[0].long()]
        (found,) = torch_step(state, logits, StepBatch(width, layout, step, 2 * width)).numpy()
        trellis.append(found, bool(found[news.PROGRESS, 0] & news.Progress.SOME_ENDED))

    def score(tokens):
        return sum(after[pair].item() for pair in itertools.pairwise((0, *tokens)))

    best = sorted(map(score, itertools.product(range(vocab), repeat=steps)), reverse=True)[:width]
    torch.testing.assert_close([each.cumulative_logprob for each in trellis.pool], best, atol=1e-5, rtol=0)
