"""Guides of every width run as processors, and are compiled before they reach the engine."""

from __future__ import annotations

import re

from ..record import Patch
from ..trial import Ask, Failed, Trial

PATCH = Patch(
    name="guided_decoding",
    fault=(
        "Guided decoding is refused with beams, is ignored when no backend is configured, compiles in "
        "the engine's loop, knows only one end token, and masks the wrong row beside a request that returns "
        "context logits."
    ),
    report="TensorRT-LLM issue 7368",
    remove_when="the guided decoder keeps a matcher per beam",
    requires=("logits_processors",),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    pattern = "[0-9]{2}-[xyz]"
    requests = [Ask(trial.prompt(3), width, regex=pattern) for width in (1, 4)]
    for request, answer in zip(requests, trial.generate(requests), strict=True):
        texts = [output.text for output in answer.sound_outputs()]
        if len(set(texts)) < min(request.width, 2) or not all(re.fullmatch(pattern, text) for text in texts):
            raise Failed(f"width {request.width} gave {texts} for the pattern {pattern}")
    return "every beam matches a regular expression"
