"""A prompt may be embeddings, or mix them with tokens."""

from __future__ import annotations

from ..record import Patch
from ..trial import Ask, Trial

PATCH = Patch(
    name="prompt_embeds",
    fault="A text model ignores embeddings in a prompt, or stops on a bare assertion.",
    report="TensorRT-LLM issue 15885",
    remove_when="LLM.generate takes prompt_embeds, and prompts that mix them with text",
)

#: In `py_multimodal_data`, which upstream sends to every rank and gives to every child request.
ROWS_KEY = "ext_rows"
NATIVE_NGRAM_BAN = "no_repeat_ngram_size under TRTLLMSampler: it would index the logits with placeholder ids"


@PATCH.verified_on()
def case(trial: Trial) -> str:
    token_ids = trial.prompt(4, 14)
    trial.serve([Ask(token_ids[:6], width, rows=trial.embed(token_ids[6:])) for width in (1, 4)])
    return "tokens, then embeddings"
