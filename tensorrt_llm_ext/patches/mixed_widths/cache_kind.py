"""Asks for the cache in which beams can inherit, where the user has left the choice open."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...seams import features, startup
from . import PATCH

if TYPE_CHECKING:
    from ...seams.api import LlmArgs


@PATCH.on(startup.CREATING)
def choose_cache(llm_args: LlmArgs) -> None:
    if llm_args.max_beam_width > 1 and features.takes_our_sampler(llm_args):
        startup.prefer_first_cache(llm_args)
