"""Refuses a schema, pattern or grammar that is too large or too deep, before any compiler sees it."""

from __future__ import annotations

import re

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 100

_JSON_STRING = r'"(?:[^"\\]|\\.)*"?'
_CHARACTER_CLASS = r"\[(?:[^\]\\]|\\.)*\]?"
#: Per kind of text: its brackets, after whatever may hold a bracket that does not count.
_LEXEMES = {
    "JSON schema": re.compile(rf"{_JSON_STRING}|[][{{}}]", re.DOTALL),
    "regular expression": re.compile(rf"\\.|{_CHARACTER_CLASS}|[()]", re.DOTALL),
    "grammar": re.compile(rf"\\.|{_JSON_STRING}|[][(){{}}]", re.DOTALL),
}


def check_limits(text: str, kind: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"a {kind} must be a string, got {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the {kind} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    depth = 0
    for lexeme in _LEXEMES[kind].findall(text):
        if lexeme in ("(", "[", "{"):
            depth += 1
            if depth > MAX_NESTING:
                raise too_deep(kind)
        elif lexeme in (")", "]", "}"):
            depth = max(0, depth - 1)


def too_deep(kind: str) -> ValueError:
    return ValueError(f"the {kind} is nested too deeply; the limit is {MAX_NESTING} levels")
