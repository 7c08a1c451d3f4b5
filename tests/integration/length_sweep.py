"""Width 8 at many output lengths, with prompts round the size of a cache block."""

import functools
import itertools

import torch

from tests.harness import models
from tests.harness.requests import Request

from .engine_state import assert_idle

WIDTH = 8
#: A few units in the last place of a float32 sum over 300 tokens.
TIE = 5e-4
PROMPT_LENGTHS = (1, 31, 32, 33, 63, 64, 65)
GRAPHS = {"batch_sizes": [1, 4, 8], "enable_padding": True}
SETTINGS = {
    f"{'graphs' if graphs else 'eager'}-{'overlap' if overlap else 'serial'}": {
        "cuda_graph_config": GRAPHS if graphs else None,
        **({} if overlap else {"disable_overlap_scheduler": True}),
    }
    for graphs, overlap in itertools.product([True, False], repeat=2)
}


def shapes(lengths):
    """(prompt length, new tokens): the prompts in turn, and every one of them at 60 tokens."""
    in_turn = zip(itertools.cycle(PROMPT_LENGTHS), lengths)
    return [*in_turn, *((prompt_len, 60) for prompt_len in PROMPT_LENGTHS)]


def wrong_shapes(engine, shapes, deadline):
    """Submits all at once, so that each slot serves many. Returns those that differ from `transformers`."""
    requests = [
        Request(models.prompt(prompt_len, prompt_len), WIDTH, max_tokens=count, ignore_eos=True)
        for prompt_len, count in shapes
    ]
    answers, longest = engine.generate(requests, deadline), max(count for _, count in shapes)
    assert_idle(engine)
    return [
        (prompt_len, count, answer.error)
        for (prompt_len, count), answer in zip(shapes, answers, strict=True)
        if answer.error or not _same_ranking(answer, _beams_by_length(prompt_len, longest)[count])
    ]


def _same_ranking(answer, beams):
    """Only tied beams may swap: after some 300 tokens, two float32 scores can be equal."""
    scores = [output.cumulative_logprob for output in answer.outputs]
    return sorted(answer.tokens) == sorted(beams) and all(
        abs(score - scores[beams.index(tokens)]) < TIE
        for tokens, score in zip(answer.tokens, scores, strict=True)
    )


@functools.cache
def _beams_by_length(prompt_len, longest):
    """With no end token, a search that stops after n tokens returns the live beams of step n, best first."""
    steps = []

    def record(input_ids, scores):
        steps.append(input_ids[:, prompt_len:].tolist())
        return scores

    prompt = torch.tensor([models.prompt(prompt_len, prompt_len)])
    models.model("llama").generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        num_beams=WIDTH,
        max_new_tokens=longest + 1,
        length_penalty=0.0,
        early_stopping="never",
        eos_token_id=None,
        pad_token_id=0,
        logits_processor=[record],
    )
    return steps
