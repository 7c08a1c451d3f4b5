"""The record that describes a patch."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..seams.hooks import Hook
from ..seams.source import SourceTree
from .trial import WIDE, Case, Trial

Handler = TypeVar("Handler")


class State(str, enum.Enum):
    APPLIED = "applied"
    ALREADY_UPSTREAM = "already upstream"
    NOT_NEEDED = "not needed"
    UNSUPPORTED = "unsupported"
    DISABLED = "disabled"
    PENDING = "pending"  # `tensorrt_llm` has not been imported

    @property
    def fault_is_gone(self) -> bool:
        return self in (State.APPLIED, State.ALREADY_UPSTREAM, State.NOT_NEEDED)


@dataclass(frozen=True)
class Finding:
    state: State
    reason: str = ""
    #: Each site or name that the source lacks.
    missing: tuple[str, ...] = ()
    #: The patch whose state has decided this one's.
    follows: str = ""


@dataclass
class Patch:
    name: str
    #: What goes wrong without it.
    fault: str
    #: The upstream report or pull request.
    report: str
    remove_when: str
    #: Patches without which this one would give wrong results.
    requires: tuple[str, ...] = ("worker_startup",)
    #: Patches that refuse what this one would get wrong. It is unsupported where they are, though an operator
    #: may switch them off.
    guarded_by: tuple[str, ...] = ()
    #: If so, it applies only where `self_check` can prove it, and goes when an engine fails that check.
    can_change_tokens: bool = True
    #: It serves the overlay itself, and has no work once the others are upstream.
    overlay_only: bool = False
    #: Says when the fault is absent from a tree, or can't be fixed there. None means "go ahead".
    probe: Callable[[SourceTree], Finding | None] | None = None
    handlers: list[tuple[Hook[Any], object]] = field(default_factory=list)
    case: Case | None = None

    def on(self, hook: Hook[Handler]) -> Callable[[Handler], Handler]:
        """Declares the decorated function as a handler of `hook`, for as long as the patch is applied."""

        def declare(handler: Handler) -> Handler:
            self.handlers.append((hook, handler))
            return handler

        return declare

    def verified_on(
        self,
        engine: Mapping[str, object] | None = WIDE,
        needs: tuple[str, ...] = ("mixed_widths",),
        parallel: str | None = None,
    ) -> Callable[[Callable[[Trial], str]], None]:
        """Declares the decorated function as the patch's `Case`."""

        def declare(run: Callable[[Trial], str]) -> None:
            self.case = Case(run, engine, needs, parallel)

        return declare
