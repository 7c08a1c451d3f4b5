import torch
from tensorrt_llm.decoding.beams.inheritance import Inheritance, Place
from tensorrt_llm.decoding.beams.options import SearchOptions
from tensorrt_llm.decoding.beams.search import Search
from tensorrt_llm.decoding.beams.searcher import BeamSearcher, Entry


def test_every_beam_reads_its_own_history(prompt):
    width, size, columns, token_ids = 4, 4, 5, prompt(0, 6)
    torch.manual_seed(0)
    searcher = BeamSearcher(1, width, size * columns, torch.device("cpu"))
    search = Search(SearchOptions(width, width), len(token_ids), 13)
    blocks = torch.arange(width * columns).view(width, columns)
    blocks[:, 0] = 0  # the beams share the prompt's full block
    pool = torch.zeros(width * columns, 1, 2, 1, size, 1, dtype=torch.int64)
    keys = pool[:, 0, 0, 0, :, 0]  # [blocks, tokens]: each position holds its token
    keys[0], keys[1, :2] = torch.tensor(token_ids[:4]), torch.tensor(token_ids[4:])
    inherit = Inheritance(searcher.state, [pool])

    for position in range(len(token_ids), len(token_ids) + 12):
        searcher.step(torch.randn(width, 50), [Entry(search, 0, 0)]).deliver([search])
        offsets = torch.stack((2 * blocks, 2 * blocks + 1), dim=1)[None].int()
        inherit(offsets, (Place(0, 0, width),))
        own = offsets[0, :, 0].long() // 2  # [width, columns]
        keys[own[:, position // size], position % size] = searcher.state.tokens[0].long()
        expected = [token_ids + history for history in search.trellis.histories().tolist()]
        assert keys[own].flatten(1)[:, : position + 1].tolist() == expected
