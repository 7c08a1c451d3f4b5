"""Refuses our processors and embedding prompts where the patch that would serve them is off.

It has no case for `verify`, since on a sound installation it has nothing to do.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from .. import settings
from ..seams import features, shapes, submit
from .record import Patch, State

if TYPE_CHECKING:
    from ..seams.api import Llm, Params

PATCH = Patch(
    name="features_off",
    fault="With their patch off, our processors would end the event loop, and a mixed prompt would fail.",
    report="none: only an overlay needs this",
    remove_when="the other patches are gone",
    requires=(),
    can_change_tokens=False,
    overlay_only=True,
)

_PACKAGE = __name__.partition(".")[0]


@PATCH.on(submit.IS_OUR_PROMPT)
def needs_our_embeddings(prompt: object) -> bool:
    """Given a dict with token ids too, an upstream that has no embedding prompts would drop the rows."""
    from ..prompts.forms import MixedPrompt, is_embedding_prompt

    return isinstance(prompt, MixedPrompt) if shapes.takes_embeddings() else is_embedding_prompt(prompt)


@PATCH.on(submit.PROMPT)
def refuse_unserved(llm: Llm, prompt: object, params: Params | None, disaggregated: bool) -> object:
    if needs_our_embeddings(prompt):
        _require(llm, "prompt_embeds", "prompt_embeds" if isinstance(prompt, dict) else "mixed_prompt()")
    if given := getattr(params, "logits_processor", None):
        from ..processors.protocol import Processor
        from ..processors.rule import Recipe

        for entry in given if isinstance(given, (list, tuple)) else [given]:
            if isinstance(entry, (Processor, Recipe)):
                _require(llm, "logits_processors", type(entry).__name__)
    return prompt


def _require(llm: Llm, patch_name: str, feature: str) -> None:
    # After a failed start, `status` in another process would show the patch as applied.
    remedy = f"run `python -m {_PACKAGE} verify`, and if that passes, start with TLLM_EXT_UNTESTED=1"
    if reason := features.why_aside(llm.args):
        state = "off for this engine"
    else:
        found = sys.modules[_PACKAGE].status()
        if found[patch_name].state.fault_is_gone:
            return
        cause = found.cause_of(patch_name)
        state, reason = found[patch_name].state.value, found[cause].reason
        if cause != patch_name:
            reason = f"it depends on {cause} ({reason})"
        if found[cause].state is State.DISABLED:
            remedy = f"take {cause} out of TLLM_EXT_DISABLE"
        elif not settings.read().withdrawal:
            remedy = f"use a TensorRT-LLM on which `python -m {_PACKAGE} status` shows it as applied"
    raise ValueError(
        f"{feature} needs the patch {patch_name}, which is {state}: {reason}. "
        f"Send the request without it, or {remedy}."
    )
