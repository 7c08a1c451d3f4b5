"""A server's clients reach processors, catalogues and embeddings, and get each beam's score."""

from __future__ import annotations

import json

from ..record import Patch
from ..trial import Failed, Trial, problem

PATCH = Patch(
    name="request_fields",
    fault=(
        "The server refuses every field for logits processors, choices, banned words and embeddings, and "
        "returns no score with a beam."
    ),
    report="none known",
    remove_when="completions and chats take these fields, and a beam's choice has its cumulative_logprob",
    requires=("guided_decoding", "penalties", "prompt_embeds"),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    items = [trial.prompt(seed, 3) for seed in (6, 7)]
    beams = {"prompt": trial.prompt(5), "max_tokens": 6, "use_beam_search": True, "n": 2, "detokenize": False}
    named = [{"name": "Choice", "args": {"choices": items, "renormalize": False}}]
    ((status, body),) = trial.complete([beams | {"logits_processors": named}])
    if status != 200:
        raise problem(body)
    choices = json.loads(body)["choices"]
    if sorted(choice["token_ids"][:3] for choice in choices) != sorted(items):
        raise Failed(f"a choice of {items} gave {choices}")
    if not all(choice.get("cumulative_logprob", 0) < 0 for choice in choices):
        raise Failed(f"the beams have no scores: {choices}")
    return "a named processor holds; beams have scores"
