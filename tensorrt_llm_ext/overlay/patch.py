"""The record that describes a patch."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from .source import SourceTree

#: Called in place of upstream's function, with that function first and its arguments after it.
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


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
    #: Each seam that the source lacks.
    missing: tuple[str, ...] = ()
    #: Each function that differs from the one that the patch has run with.
    changed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Seam:
    """A name in upstream's source, and the shape that a patch relies on it having."""

    #: "module:Class.member", with the module relative to `tensorrt_llm`.
    target: str
    #: The function's first parameters, in order, without `self`.
    takes: tuple[str, ...] = ()
    #: Attributes, variables, keywords or fields that its body must name.
    mentions: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def path(self) -> list[str]:
        return self.target.partition(":")[2].split(".")


@dataclass
class Patch:
    name: str
    #: What goes wrong without it.
    fault: str
    #: The upstream report or pull request.
    report: str
    remove_when: str
    #: Patches without which this one would give wrong results.
    requires: tuple[str, ...] = ()
    #: Patches that refuse what this one would get wrong. It is unsupported where they are, though an operator
    #: may switch them off.
    guarded_by: tuple[str, ...] = ()
    #: Names that it reads or calls without wrapping them.
    relies_on: tuple[Seam, ...] = ()
    #: Modules of `trtllm` that its wrappers call. They are imported before anything is wrapped.
    modules: tuple[str, ...] = ()
    #: Says when the fault is absent from a tree, or can't be fixed there. None means "go ahead".
    probe: Callable[[SourceTree], Finding | None] | None = None
    wrappers: list[tuple[Seam, Callable[..., Any]]] = field(default_factory=list)

    def wraps(
        self, target: str, takes: tuple[str, ...] = (), mentions: tuple[str, ...] = ()
    ) -> Callable[[Wrapper], Wrapper]:
        """Declares the decorated function as this patch's wrapper round `target`."""

        def declare(wrapper: Wrapper) -> Wrapper:
            self.wrappers.append((Seam(target, takes, mentions), wrapper))
            return wrapper

        return declare

    @property
    def seams(self) -> list[Seam]:
        return [*(seam for seam, _ in self.wrappers), *self.relies_on]
