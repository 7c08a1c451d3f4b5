"""Every `TLLM_EXT_` variable, read and checked in one place."""

from __future__ import annotations

import contextlib
import difflib
import json
import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from .telemetry import warn_once

_PREFIX = "TLLM_EXT_"
_FLAGS = ("TLLM_EXT_STRICT", "TLLM_EXT_UNTESTED", "TLLM_EXT_CHECK", "TLLM_EXT_SELF_CHECK")
#: Accepted without a warning: two that no longer do anything, and two that only the project's scripts read.
_IGNORED = ("TLLM_EXT_GRAPH_WIDTHS", "TLLM_EXT_RIDE_WIDTHS", "TLLM_EXT_PYTHON", "TLLM_EXT_TEST_DEADLINE")
COMPILE_SECONDS = "TLLM_EXT_COMPILE_SECONDS"
_START_SECONDS = "TLLM_EXT_START_SECONDS"
#: Not for users: it carries a `Withdrawal` to the ranks.
_WITHDRAWN = "TLLM_EXT_WITHDRAWN"
_KNOWN = ("TLLM_EXT_DISABLE", COMPILE_SECONDS, _START_SECONDS, _WITHDRAWN, *_FLAGS, *_IGNORED)
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

#: Variables that this process has given itself, and that the programs it runs are not to inherit.
_own: dict[str, str] = {}


class Withdrawal(NamedTuple):
    """An engine has failed with the patches."""

    reason: str
    #: Whether any patch may be the cause, and not only those that can change tokens.
    whole: bool


@dataclass(frozen=True)
class Settings:
    #: Patches that are switched off.
    disable: frozenset[str] = frozenset()
    #: A patch that can't apply is an error.
    strict: bool = False
    #: Patches apply to source that they have not run on with no check at start-up.
    untested: bool = False
    #: The values of beam buffers are checked before each pass.
    check: bool = False
    #: How long a new constraint may take to compile.
    compile_seconds: float = 3.0
    #: Engines check themselves at start-up on any source.
    self_check: bool = False
    #: How long that check may take, or one call of a patch before it. Upstream gives a step as long.
    start_seconds: float = 300.0
    withdrawal: Withdrawal | None = None


def read() -> Settings:
    """Raises `ValueError` for a bad value, and warns of a name that it doesn't know."""
    for name in sorted(variables().keys() - _KNOWN):
        close = difflib.get_close_matches(name, _KNOWN, 1, cutoff=0.85)
        warn_once(
            f"{name} is no setting of tensorrt_llm_ext{f'; did you mean {close[0]}?' if close else '.'}"
        )
    names = {name.strip() for name in os.environ.get("TLLM_EXT_DISABLE", "").split(",")} - {""}
    strict, untested, check, self_check = map(_flag, _FLAGS)
    return Settings(
        disable=frozenset(names),
        strict=strict,
        untested=untested,
        check=check,
        compile_seconds=_seconds(COMPILE_SECONDS, Settings.compile_seconds),
        self_check=self_check,
        start_seconds=_seconds(_START_SECONDS, Settings.start_seconds),
        withdrawal=Withdrawal(*json.loads(text)) if (text := variables().get(_WITHDRAWN)) else None,
    )


def variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)} | _own


def withdraw(withdrawal: Withdrawal | None) -> None:
    _own.clear()
    _own.update({_WITHDRAWN: json.dumps(withdrawal)} if withdrawal else {})


def adopt(wanted: dict[str, str]) -> None:
    """Makes this process's variables those of another."""
    _own.clear()
    for name in variables():
        del os.environ[name]
    os.environ.update(wanted)


def _flag(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in _ON + _OFF:
        raise ValueError(f"{name} is {os.environ[name]!r}, but must be one of {', '.join(_ON + _OFF)}")
    return value in _ON


def _seconds(name: str, default: float) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(name, "").strip() or default)) < math.inf:
            return seconds
    raise ValueError(f"{name} is {os.environ[name]!r}, but must be a number of seconds above 0")
