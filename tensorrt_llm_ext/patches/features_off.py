"""Refuses our processors and mixed prompts where the patch that would serve them is off.

It has no case for `verify`, since on a sound installation it has nothing to do.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ..seams import features, submit
from .record import Patch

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
def is_mixed(prompt: object) -> bool:
    from ..prompts.forms import MixedPrompt

    return isinstance(prompt, MixedPrompt)


@PATCH.on(submit.PROMPT)
def refuse_unserved(llm: Llm, prompt: object, params: Params | None, disaggregated: bool) -> object:
    # The patch itself would take the other forms, though it is off for this engine.
    is_aside = features.why_aside(llm.args) and isinstance(prompt, dict) and "prompt_embeds" in prompt
    if is_mixed(prompt) or is_aside:
        _require(llm, "prompt_embeds", "prompt_embeds" if is_aside else "mixed_prompt()")
    if given := getattr(params, "logits_processor", None):
        from ..processors.protocol import Processor
        from ..processors.rule import Recipe

        for entry in given if isinstance(given, (list, tuple)) else [given]:
            if isinstance(entry, (Processor, Recipe)):
                _require(llm, "logits_processors", type(entry).__name__)
    return prompt


def _require(llm: Llm, patch_name: str, feature: str) -> None:
    if reason := features.why_aside(llm.args):
        raise ValueError(f"{feature} needs the patch {patch_name}, which is off for this engine: {reason}.")
    finding = sys.modules[_PACKAGE].status()[patch_name]
    if not finding.state.fault_is_gone:
        raise ValueError(
            f"{feature} needs the patch {patch_name}, which is {finding.state.value}: {finding.reason}. Send "
            f"the request without it, or see `python -m {_PACKAGE} status` for how to get the patch."
        )
