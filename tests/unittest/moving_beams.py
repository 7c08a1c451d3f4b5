"""Requests whose beams a test moves itself, forking them at random."""

import random

import numpy as np
import pytest
import torch
import transformers

from tensorrt_llm_ext.beams import news
from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.processors import step
from tensorrt_llm_ext.processors.chain import Chain
from tensorrt_llm_ext.processors.plan import Plan, as_recipe
from tests.harness import models

SIZE, END = models.VOCAB_SIZE, 0


PROMPT = [5, 6, 5, 7]


TABLE = {"a": {3: "b", 1: "a", 2: "b"}, "b": {4: "a", 5: "b"}}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Beams:
    """A request whose beams the test moves itself."""

    def __init__(self, processors, width, vocabulary=None, prompt=PROMPT, ending_ids=(END,), **options):
        self.width, self.prompt, self.histories = width, prompt, [[]]
        recipes = tuple(
            as_recipe(entry).tokenized(vocabulary and vocabulary.tokenizer) for entry in processors
        )
        self.search = (
            Search(SearchOptions(width, width, END, **options), len(prompt), 999) if width > 1 else None
        )
        self.chain = Chain(Plan(recipes, END, ending_ids), prompt, 0, vocabulary, self.search)

    def move(self, pairs):
        """`pairs` holds a source and a token per live beam."""
        self.histories = [[*self.histories[source], token] for source, token in pairs]
        if self.search is None:
            self.chain.append(pairs[0][1])
            return
        block = np.zeros((news.FIELDS, self.width), dtype=np.int32)
        block[[news.SOURCE, news.TOKEN], : len(pairs)] = np.array(pairs).T
        block[news.SCORE].view(np.float32)[len(pairs) :] = -np.inf
        self.search.record(block, 0)

    def edited(self, value=0.0):
        logits = torch.full((self.width, SIZE), value)
        assert step.run(logits, [(self.chain, 0)]) == {}
        return logits[: len(self.histories)]

    def allowed(self):
        return [row.isfinite().nonzero().flatten().tolist() for row in self.edited()]


def walk(processors, reference, place, *, steps=10, vocabulary=None, among=range(1, 12), on_log_probs=False):
    """Three requests share a pass, with a stranger's row between two of them. Their rows must equal
    `reference(histories with the prompt, scores)` at every step."""
    chance = random.Random(0)
    requests = {row: Beams(processors, width, vocabulary) for row, width in ((0, 1), (1, 4), (6, 3))}
    for _ in range(steps):
        raw = torch.randn(9, SIZE, generator=torch.Generator().manual_seed(chance.getrandbits(30)))
        logits = raw.to(**place, copy=True)
        assert step.run(logits, [(beams.chain, row) for row, beams in requests.items()]) == {}
        logits = logits.float().cpu()
        assert torch.equal(logits[5], raw[5])
        for row, beams in requests.items():
            rows = slice(row, row + len(beams.histories))
            scores = raw[rows].log_softmax(dim=1) if on_log_probs and beams.search else raw[rows].clone()
            right = reference(torch.tensor([PROMPT + history for history in beams.histories]), scores)
            torch.testing.assert_close(logits[rows], right, atol=1e-5, rtol=1e-5)
            legal = [(s, t) for s, t in right.isfinite().nonzero().tolist() if t in among]
            live = chance.choice([beams.width, beams.width, max(1, beams.width - 1)])
            beams.move(chance.sample(legal, min(live, len(legal))))


def only(allowed_after):
    return transformers.PrefixConstrainedLogitsProcessor(lambda _, ids: allowed_after(ids.tolist()[4:]), 1)
