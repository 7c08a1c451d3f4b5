"""Built-in processors that constrain the text: `Regex`, `JsonSchema` and `Grammar`."""

from __future__ import annotations

import json
from typing import Any, Literal

from .grammar_limits import check_grammar, check_pattern, check_schema, too_deep
from .matching import Matching, Source
from .rule import Context, Recipe, Rule


class _TextConstraint(Recipe):
    _source: Source

    def bind(self, context: Context) -> Rule:
        return Matching(self._source, context)


class Regex(_TextConstraint):
    """The whole answer matches `pattern`, in the syntax of Rust's `regex` crate."""

    def __init__(self, pattern: str) -> None:
        check_pattern(pattern)
        self._source = Source("regex", pattern)


class JsonSchema(_TextConstraint):
    """The answer is JSON that fits `schema`: a dict, its JSON text, or a Pydantic model.

    With `compact=True` the model has no choice of white space: the layout is that of `json.dumps`.
    """

    def __init__(self, schema: Any, *, compact: bool = False) -> None:
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
        except RecursionError:
            raise too_deep("JSON schema") from None
        check_schema(text)
        self._source = Source("compact json" if compact else "json", text)


class Grammar(_TextConstraint):
    """The answer follows a context-free grammar, in llguidance's Lark or in EBNF (`root ::= ...`).

    The syntax is told from the text unless it is given.
    """

    def __init__(self, grammar: str, *, syntax: Literal["lark", "ebnf"] | None = None) -> None:
        if syntax not in ("lark", "ebnf", None):
            raise ValueError(f"syntax must be 'lark' or 'ebnf', got {syntax!r}")
        check_grammar(grammar)
        self._source = Source(syntax or "lark or ebnf", grammar)


def check_guide(guided: Any) -> None:
    """Holds `GuidedDecodingParams` to the limits of size and nesting, for another compiler to take."""
    if guided.structural_tag is None:
        guide(guided)
    else:
        check_schema(guided.structural_tag)


def guide(guided: Any, backend: str | None = None) -> Recipe | None:
    """The processor for `GuidedDecodingParams`, on an engine with this `guided_decoding_backend`."""
    if guided is None:
        return None
    if guided.json_object:
        return JsonSchema({"type": "object"})
    if guided.json is not None:
        return JsonSchema(guided.json)
    if guided.regex is not None:
        return Regex(guided.regex)
    if guided.grammar is not None:
        syntax: Any = {"xgrammar": "ebnf", "llguidance": "lark"}.get(backend or "")
        return Grammar(guided.grammar, syntax=syntax)
    if guided.structural_tag is not None:
        raise ValueError(
            "structural_tag is served only at beam width 1, by TensorRT-LLM with "
            "guided_decoding_backend='xgrammar'. A server with a reasoning parser (--reasoning_parser, or a "
            "gpt-oss model) turns response_format into a structural_tag: configure that backend for width 1; "
            "with beams it is not available"
        )
    return None
