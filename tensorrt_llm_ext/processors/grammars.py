"""Built-in processors that constrain the text: `Regex`, `JsonSchema` and `Grammar`."""

from __future__ import annotations

import copy
import json
import re
from typing import Any, Literal

from . import schemas
from .compiler import Spec, compiler_for
from .libraries import Program, Reach, reach_of
from .matching import Matching, MatchingBeams
from .rule import Context, Recipe, Rule

MAX_CHARACTERS = 1_000_000
_LARK_RULE = re.compile(r"^[ \t]*(%llguidance\b|start\s*:(?!:=))", re.MULTILINE)


class Constraint(Recipe):
    """It is compiled at submit, and travels to the engine's ranks with the result."""

    can_finish = True
    # llguidance's limits are for each lexer, and a rank spreads its masks over lexers by its own clock.
    may_fail_alone = True

    def __init__(self, spec: Spec) -> None:
        if not isinstance(spec.text, str):
            raise TypeError(f"a pattern or grammar must be a string, got {type(spec.text).__name__}")
        if len(spec.text) > MAX_CHARACTERS:
            raise ValueError(
                f"{self.name} has {len(spec.text):,} characters; the limit is {MAX_CHARACTERS:,}"
            )
        self._spec = spec
        self._program: Program | None = None
        self._reach: Reach = reach_of(spec.syntax, False)
        self._has_last_word = True

    def tokenized(self, tokenizer: Any) -> Constraint:
        compiled = copy.copy(self)
        compiled._program = self._compiled(tokenizer)
        return compiled

    def loaded(self, tokenizer: Any, shows_special_tokens: bool, has_last_word: bool = True) -> Constraint:
        """Ready in this process, so that an engine's loop here finds nothing left to do.

        A special token is text if the answer shows it. To TensorRT-LLM's xgrammar it always is. Only a
        constraint that has the last word may keep one white space for all: a later rule could ban that one.
        """
        ready = self.tokenized(tokenizer)
        ready._has_last_word = has_last_word
        ready._reach = reach_of(self._spec.syntax, shows_special_tokens or self._spec.backend == "xgrammar")
        compiler_for(tokenizer).load(self._spec, ready._compiled(tokenizer), ready._reach)
        return ready

    def bind(self, context: Context) -> Rule:
        compiler, program = compiler_for(context.tokenizer), self._compiled(context.tokenizer)
        grammar = compiler.load(self._spec, program, self._reach)
        if context.beam_width == 1:
            return Matching(grammar, grammar.regex_states, compiler, context)
        # To follow a schema's state takes about as long as one mask, so it pays only for beams.
        if grammar.json_states:
            return MatchingBeams(grammar, grammar.json_states, compiler, context, self._has_last_word)
        return MatchingBeams(grammar, grammar.regex_states, compiler, context, self._has_last_word)

    def _compiled(self, tokenizer: Any) -> Program:
        try:
            return self._program or compiler_for(tokenizer).program(self._spec)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None


class Regex(Constraint):
    """The whole answer matches `pattern`, in the syntax of Rust's `regex` crate."""

    def __init__(self, pattern: str) -> None:
        super().__init__(Spec("regex", pattern))


class JsonSchema(Constraint):
    """The answer is JSON that fits `schema`: a dict, its JSON text, or a Pydantic model.

    With `compact=True` the model has no choice of white space: the layout is that of `json.dumps`. A keyword
    that can't be enforced is logged, or with `strict=True` refused.
    """

    def __init__(self, schema: Any, *, compact: bool = False, strict: bool = False) -> None:
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if strict:
            schema = schemas.parsed(schema) if isinstance(schema, str) else schema
            schema = {**schema, schemas.STRICT: True} if isinstance(schema, dict) else schema
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
        except RecursionError:
            raise ValueError("the JSON schema is nested deeper than Python's recursion limit") from None
        super().__init__(Spec("compact json" if compact else "json", text))


class Grammar(Constraint):
    """The answer follows a context-free grammar, in llguidance's Lark or in EBNF (`root ::= ...`).

    The syntax is told from the text unless it is given.
    """

    def __init__(self, grammar: str, *, syntax: Literal["lark", "ebnf"] | None = None) -> None:
        if syntax not in ("lark", "ebnf", None):
            raise ValueError(f"syntax must be 'lark' or 'ebnf', got {syntax!r}")
        super().__init__(Spec(syntax or ("lark" if _LARK_RULE.search(str(grammar)) else "ebnf"), grammar))


class StructuralTag(Constraint):
    def __init__(self, tag: str) -> None:
        super().__init__(Spec("structural tag", tag, "xgrammar"))


def guide(guided: Any, backend: str | None = None) -> Constraint | None:
    """The processor for `GuidedDecodingParams`, on an engine with this `guided_decoding_backend`."""
    constraint: Constraint
    if guided is None:
        return None
    if guided.json_object:
        constraint = JsonSchema({"type": "object"})
        constraint._spec = constraint._spec._replace(syntax="any json")
    elif guided.json is not None:
        constraint = JsonSchema(guided.json)
    elif guided.regex is not None:
        constraint = Regex(guided.regex)
    elif guided.grammar is not None:
        syntax: Any = {"xgrammar": "ebnf", "llguidance": "lark"}.get(backend or "")
        constraint = Grammar(guided.grammar, syntax=syntax)
    elif guided.structural_tag is not None:
        return StructuralTag(guided.structural_tag)
    else:
        return None
    constraint._spec = constraint._spec._replace(backend=backend)
    return constraint
