"""Requests with embedding prompts, and what `transformers` gives them through `inputs_embeds`."""

import torch

from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import models, oracle
from tests.harness.requests import Request

PLACEHOLDER = models.VOCAB_SIZE


def rows(seed, count):
    """Seeded rows about the size of the tiny models' own."""
    return torch.randn(count, models.HIDDEN_SIZE, generator=torch.Generator().manual_seed(seed)) / 4


def spoken(seed, before=3, count=5, after=2):
    """Tokens, rows, tokens."""
    return mixed_prompt(models.prompt(seed, before), rows(seed, count), models.prompt(seed + 1, after))


@torch.no_grad()
def inputs_embeds(model, prompt):
    """[1, length, hidden], for a `mixed_prompt` and a tokenizer that adds no BOS."""
    table = models.model(model).get_input_embeddings()
    pieces = []
    for part in prompt.parts:
        if isinstance(part, str):
            part = models.tokenizer(model).encode(part)
        pieces.append(table(torch.tensor(part).long()) if isinstance(part, list) else torch.as_tensor(part))
    return torch.cat([piece.float() for piece in pieces])[None]


def expected(model, request, **generate_kwargs):
    if hasattr(request.prompt, "parts"):
        generate_kwargs["inputs_embeds"] = inputs_embeds(model, request.prompt)
    return oracle.expected(model, request, **generate_kwargs)


def assert_served(engine, requests, model="llama"):
    """Submits the requests together, and compares each answer with `transformers`. Returns the answers."""
    answers = engine.generate(requests)
    for request, answer in zip(requests, answers, strict=True):
        oracle.assert_same(answer, expected(model, request), request.fields)
    return answers


def crowd(seed, widths=(1, 2, 3, 8)):
    """Embedding prompts of every layout and width, each followed by an ordinary request."""
    layouts = [
        spoken(seed),
        mixed_prompt(rows(seed + 1, 9)),
        mixed_prompt("The quick", rows(seed + 2, 1).double().numpy(), [7], rows(seed + 3, 4).bfloat16()),
        mixed_prompt(rows(seed + 4, 2).half(), rows(seed + 5, 3), " brown fox"),
    ]
    requests = []
    for index, prompt in enumerate(layouts):
        requests.append(Request(prompt, widths[index % len(widths)], max_tokens=6))
        requests.append(Request(models.prompt(seed + index), widths[(index + 1) % len(widths)], max_tokens=6))
    return requests
