"""Every `TLLM_EXT_` variable, read and checked in one place."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
from dataclasses import dataclass

from .telemetry import warn_once

_PREFIX = "TLLM_EXT_"
_FLAGS = ("TLLM_EXT_STRICT", "TLLM_EXT_UNTESTED", "TLLM_EXT_CHECK")
#: Accepted, and without effect here: two that widths once needed, and two of the project's own scripts.
_IGNORED = ("TLLM_EXT_GRAPH_WIDTHS", "TLLM_EXT_RIDE_WIDTHS", "TLLM_EXT_PYTHON", "TLLM_EXT_TEST_DEADLINE")
COMPILE_SECONDS = "TLLM_EXT_COMPILE_SECONDS"
_KNOWN = ("TLLM_EXT_DISABLE", COMPILE_SECONDS, *_FLAGS, *_IGNORED)
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Settings:
    #: Patches that are switched off.
    disable: frozenset[str] = frozenset()
    #: A patch that can't apply is an error.
    strict: bool = False
    #: Patches apply to source that they have not run on.
    untested: bool = False
    #: The values of beam buffers are checked before each pass.
    check: bool = False
    #: How long a new constraint may take to compile.
    compile_seconds: float = 3.0


def read() -> Settings:
    """Raises `ValueError` for a bad value, and warns of a name that it doesn't know."""
    for name in sorted(variables().keys() - _KNOWN):
        close = difflib.get_close_matches(name, _KNOWN, 1, cutoff=0.85)
        warn_once(
            f"{name} is no setting of tensorrt_llm_ext{f'; did you mean {close[0]}?' if close else '.'}"
        )
    names = {name.strip() for name in os.environ.get("TLLM_EXT_DISABLE", "").split(",")} - {""}
    strict, untested, check = map(_flag, _FLAGS)
    return Settings(
        frozenset(names), strict, untested, check, _seconds(COMPILE_SECONDS, Settings.compile_seconds)
    )


def variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)}


def adopt(wanted: dict[str, str]) -> None:
    """Makes this process's variables those of another."""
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
