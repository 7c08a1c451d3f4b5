"""Refuses a schema, pattern or grammar that is too large or too deep, before any compiler sees it.

The compilers are native code: running out of stack or memory there ends the process, not the request.
"""

from __future__ import annotations

import re

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 100
#: Summed over a grammar's rules, or a schema's `$ref` targets: as deep as following references can get.
MAX_NESTING_THROUGH_REFERENCES = 1_500
#: Summed over `minItems` and `maxItems`, which llguidance unrolls.
MAX_ARRAY_BOUNDS = 50_000
#: Summed over a schema's objects. The engine's loop waits while they compile, and many more overwhelm it.
MAX_PROPERTIES = 2_000

_STRING = r'"(?:[^"\\\n]|\\.)*"?'
# Brackets, after whatever may hold a bracket that does not count.
_JSON_LEXEME = re.compile(rf'"\$ref"\s*:\s*{_STRING}|{_STRING}|[][{{}}]')
_PATTERN_LEXEME = re.compile(r"\\.|\[(?:[^\]\\]|\\.)*\]?|[()]", re.DOTALL)
_GRAMMAR_LEXEME = re.compile(rf"{_JSON_LEXEME.pattern}|\\.|[()]")
_RULE_HEAD = re.compile(r"^[ \t]*[?!]?[\w.-]+(?:\[[^][\n]*\])?[ \t]*:", re.MULTILINE)
_ARRAY_BOUND = re.compile(r'"m(?:in|ax)Items"\s*:\s*(\d+(?:\.\d+)?(?:[eE]\+?\d+)?)')


def check_pattern(text: str) -> None:
    _check_size(text, "regular expression")
    _nesting(_PATTERN_LEXEME.findall(text), "regular expression")


def check_schema(text: str) -> None:
    _check_size(text, "JSON schema")
    _, references = _nesting(_JSON_LEXEME.findall(text), "JSON schema")
    _check_totals(text, references, "JSON schema")


def check_grammar(text: str) -> None:
    _check_size(text, "grammar")
    rules = [_nesting(_GRAMMAR_LEXEME.findall(rule), "grammar") for rule in _RULE_HEAD.split(text)]
    _check_totals(text, sum(1 + depth + references for depth, references in rules), "grammar")


def too_deep(kind: str) -> ValueError:
    return ValueError(f"the {kind} is nested too deeply; the limit is {MAX_NESTING} levels")


def _check_size(text: str, kind: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"a {kind} must be a string, got {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the {kind} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")


def _nesting(lexemes: list[str], kind: str) -> tuple[int, int]:
    """The greatest depth, and the sum over `$ref` targets of the greatest depth that each is named at."""
    depth = deepest = 0
    references: dict[str, int] = {}
    for lexeme in lexemes:
        if lexeme in ("(", "[", "{"):
            depth += 1
            deepest = max(deepest, depth)
            if depth > MAX_NESTING:
                raise too_deep(kind)
        elif lexeme in (")", "]", "}"):
            depth = max(0, depth - 1)
        elif lexeme.startswith('"$ref"'):
            references[lexeme] = max(depth, references.get(lexeme, 0))
    return deepest, sum(references.values())


def _count_properties(text: str) -> int:
    if '"properties"' not in text:
        return 0
    count, previous = 0, ""
    holds_names = [False]  # per open bracket
    for lexeme in _JSON_LEXEME.findall(text):
        if lexeme in ("[", "{"):
            holds_names.append(previous == '"properties"' and lexeme == "{" and not holds_names[-1])
        elif lexeme not in ("]", "}"):
            count += holds_names[-1]
        elif len(holds_names) > 1:
            holds_names.pop()
        previous = lexeme
    return count


def _check_totals(text: str, levels: int, kind: str) -> None:
    if levels > MAX_NESTING_THROUGH_REFERENCES:
        raise ValueError(
            f"the {kind}'s definitions could nest {levels:,} levels deep through their references; "
            f"the limit is {MAX_NESTING_THROUGH_REFERENCES:,}"
        )
    if (bounds := sum(map(float, _ARRAY_BOUND.findall(text)))) > MAX_ARRAY_BOUNDS:
        raise ValueError(
            f"the {kind}'s minItems and maxItems add up to {bounds:,.0f}; the limit is {MAX_ARRAY_BOUNDS:,}"
        )
    if (properties := _count_properties(text)) > MAX_PROPERTIES:
        raise ValueError(f"the {kind} has {properties:,} properties; the limit is {MAX_PROPERTIES:,}")
