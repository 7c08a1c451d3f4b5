"""xgrammar and llguidance behind one interface.

The trial process loads only this file and `schemas`, which import neither torch nor the rest of the package.
"""

from __future__ import annotations

import functools
import json
import math
import re
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

from . import schemas

if TYPE_CHECKING:
    import llguidance
    import tokenizers
    import xgrammar

Library = Literal["xgrammar", "llguidance"]
Syntax = Literal["regex", "json", "compact json", "any json", "ebnf", "lark", "structural tag"]
#: Which added tokens count as text. In Lark those in angle brackets don't: it has a syntax to name them.
Reach = Literal["all", "not special", "lark"]

SCHEMAS = ("json", "compact json")
_LONGEST_REASON = 1000
_MOST_PATHS = 20
#: What llguidance takes to read a token again, and the longest that the loop waits for it to build a lexer.
_SECONDS_PER_TOKEN, _SECONDS_PER_LEXER = 4e-6, 0.05
#: Of all grammars, the lexers beyond the first. One can grow to 100 MB.
_KEPT_LANES = 16
_SPECIAL = b"\xff"  # how llguidance marks a token that is not text


class Source(NamedTuple):
    library: Library
    syntax: Syntax
    text: str


class Program(NamedTuple):
    """A source as its library loads it: llguidance's definition, or xgrammar's compiled tables."""

    library: Library
    code: bytes
    #: The paths of a schema's keywords that it leaves out.
    unenforced: str = ""


class Mask(NamedTuple):
    #: A bit per token, the lowest first.
    bits: bytes
    #: Whether the text may end here.
    is_complete: bool


class Matcher(Protocol):
    """A position in a grammar."""

    #: A copy costs as much as feeding again one in this many of the tokens so far.
    tokens_per_replay: float
    #: A grammar's matchers may work at the same time only if they are in different lanes.
    lane: int

    def for_request(self) -> Matcher:
        """A copy of one at the grammar's start, which no earlier request's failure affects."""

    def copy(self) -> Matcher: ...

    def change_lane(self, lane: int, seconds: float) -> bool:
        """False if that would take longer than `seconds`."""

    def accept(self, token: int) -> bool: ...

    def roll_back(self, count: int) -> bool: ...

    def is_forced(self) -> bool:
        """Whether the mask is the tokenizer's own spelling of what must follow, given the last token."""

    def mask(self) -> Mask:
        """Other threads run meanwhile."""


@dataclass(eq=False)
class Lexicon:
    """What the libraries need of a tokenizer."""

    pieces: list[bytes]
    added_ids: frozenset[int]
    special_ids: frozenset[int]
    end_id: int
    #: The text of `tokenizer.json`. Without it, no spelling of a text is preferred.
    description: str | None

    def __post_init__(self) -> None:
        self._for_llguidance: dict[Reach, llguidance.LLTokenizer] = {}

    def compile(self, source: Source) -> Program:
        """It may crash, take all memory or never return: call it only in the trial process."""
        library, is_schema = source.library, source.syntax in SCHEMAS
        if is_schema:
            source = source._replace(text=schemas.rewritten(source.text, library))
        if library == "xgrammar":
            code, warnings = zlib.compress(self._xgrammar_tables(source).encode(), 1), []
        else:
            definition = self._llguidance_definition(source)
            matcher = _Llguidance.start(self.for_llguidance(reach_of(source.syntax, False)), definition)
            matcher.mask()  # much of the work is put off until here
            code, warnings = definition.encode(), matcher.native.get_grammar_warnings()
        paths = schemas.unenforced(source.text, library, warnings) if is_schema else []
        more = f" and {len(paths) - _MOST_PATHS} more" if len(paths) > _MOST_PATHS else ""
        return Program(library, code, ", ".join(map(brief, paths[:_MOST_PATHS])) + more)

    def load(self, program: Program, reach: Reach) -> Matcher:
        """A matcher at the grammar's start."""
        if program.library == "llguidance":
            return _Llguidance.start(self.for_llguidance(reach), program.code.decode())
        import xgrammar

        tables = zlib.decompress(program.code).decode()
        return _Xgrammar(xgrammar.CompiledGrammar.deserialize_json(tables, self.for_xgrammar), self)

    def prepare(self, library: Library) -> None:
        """Does ahead what the first grammar would wait for."""
        _ = self.for_xgrammar if library == "xgrammar" else self.for_llguidance("not special")

    @functools.cached_property
    def for_xgrammar(self) -> xgrammar.TokenizerInfo:
        import xgrammar

        return xgrammar.TokenizerInfo(self.pieces, stop_token_ids=[self.end_id])

    def for_llguidance(self, reach: Reach) -> llguidance.LLTokenizer:
        import llguidance

        if reach not in self._for_llguidance:
            hidden = {self.end_id, *(() if reach == "all" else self.special_ids)}
            if reach == "lark":
                hidden.update(i for i in self.added_ids if re.fullmatch(b"<.*>", self.pieces[i]))
            speller = _Speller(self.pieces, hidden, self.end_id, self._encoder)
            self._for_llguidance[reach] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(speller))
        return self._for_llguidance[reach]

    @functools.cached_property
    def _encoder(self) -> tokenizers.Tokenizer | None:
        """For the middle of a text: it neither pads nor truncates, and puts no space in front."""
        if self.description is None:
            return None
        import tokenizers

        settings = json.loads(self.description) | {"padding": None, "truncation": None}
        for stage, members in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")):
            for step in (settings[stage] or {}).get(members, [settings[stage] or {}]):
                neutral = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
                step.update({name: value for name, value in neutral.items() if name in step})
        return tokenizers.Tokenizer.from_str(json.dumps(settings))

    def _xgrammar_tables(self, source: Source) -> str:
        import xgrammar

        compiler = xgrammar.GrammarCompiler(self.for_xgrammar, cache_enabled=False)
        methods: dict[str, Callable[[str], xgrammar.CompiledGrammar]] = {
            "regex": compiler.compile_regex,
            "json": compiler.compile_json_schema,
            "compact json": functools.partial(compiler.compile_json_schema, any_whitespace=False),
            "any json": lambda _: compiler.compile_builtin_json_grammar(),
            "ebnf": compiler.compile_grammar,
            "structural tag": compiler.compile_structural_tag,
        }
        compiled = methods[source.syntax](source.text)
        _Xgrammar(compiled, self).mask()
        return compiled.serialize_json()

    def _llguidance_definition(self, source: Source) -> str:
        from llguidance import LLMatcher, gbnf_to_lark

        _, syntax, text = source
        if syntax == "ebnf":
            try:
                text = gbnf_to_lark.gbnf_to_lark(text)
            except Exception as error:  # the converter raises bare Exception
                raise ValueError(f"the grammar can't be converted from EBNF: {error}") from None
        if syntax in ("ebnf", "lark"):
            return LLMatcher.grammar_from_lark(text)
        if syntax == "regex":
            definition = LLMatcher.grammar_from_regex(text)
        else:
            layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            options = {"lenient": True, **(layout if syntax == "compact json" else {})}
            definition = LLMatcher.grammar_from_json_schema(text, overrides=options)  # type: ignore[arg-type]
        if self.description and not self._may_name_an_added_token(text):
            return definition
        # To force the tokenizer's spelling of the start of an added token would put that token out of reach.
        (grammar,) = json.loads(definition)["grammars"]
        lark = grammar.get("lark_grammar") or f"start: %json {json.dumps(grammar['json_schema'])}"
        return LLMatcher.grammar_from_lark('%llguidance {"no_forcing": true}\n' + lark)

    def _may_name_an_added_token(self, text: str) -> bool:
        plain = text.replace("\\", "").encode()
        return any(head in plain for head in {self.pieces[i][:3] for i in self.added_ids} if head.strip())


def reach_of(syntax: Syntax, shows_special_tokens: bool) -> Reach:
    return "lark" if syntax == "lark" else "all" if shows_special_tokens else "not special"


def brief(reason: str) -> str:
    """Without the place in the library's own code, its backtrace and state, or most of a quoted grammar."""
    reason = re.sub(
        r"^\[[\d:]+\] \S+:\d+: ", "", re.split(r"\n\s*(?:stack backtrace|0: |<state>|<backtrace>)", reason)[0]
    ).strip()
    half = _LONGEST_REASON // 2
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:half]} ... {reason[-half:]}"


class _Speller:
    """A tokenizer as llguidance takes it, which asks it for the tokens of a text that the grammar forces."""

    def __init__(
        self, pieces: list[bytes], hidden: set[int], end_id: int, encoder: tokenizers.Tokenizer | None
    ) -> None:
        self.tokens = [_SPECIAL + piece if i in hidden else piece for i, piece in enumerate(pieces)]
        self.eos_token_id, self.bos_token_id = end_id, None
        self._encoder = encoder

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._encoder.encode(text.decode(), add_special_tokens=False).ids if self._encoder else []
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        # The text holds a special token, or a normalizer has changed it.
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + 32), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                break
            tokens.append(self._ids[text[start:end]])
            start = end
        return tokens

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.tokens)}


class _Lexer:
    """A grammar as llguidance has built it. Copies of its matcher, even by `deep_copy`, share its states and
    their limit, and hold its lock through a whole mask."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, definition: str) -> None:
        import llguidance

        began, self._grammar = time.thread_time(), (tokenizer, definition)
        self.start = llguidance.LLMatcher(tokenizer, definition, log_level=0)
        self.is_quick_to_build = time.thread_time() - began < _SECONDS_PER_LEXER
        #: One that has met its limit fails every later request.
        self.has_failed = False

    def again(self) -> _Lexer:
        return _Lexer(*self._grammar)


@functools.lru_cache(_KEPT_LANES)
def _in_lane(first: _Lexer, lane: int) -> _Lexer:
    return first.again()


class _Llguidance:
    """Each lane has a lexer of its own, and a matcher gets there by reading its tokens again."""

    def __init__(self, native: llguidance.LLMatcher, first: _Lexer, lane: int, tokens: list[int]) -> None:
        self.native, self._first, self.lane, self._tokens = native, first, lane, tokens
        self.tokens_per_replay = _llguidance_tokens_per_replay()

    @classmethod
    def start(cls, tokenizer: llguidance.LLTokenizer, definition: str) -> _Llguidance:
        lexer = _Lexer(tokenizer, definition)
        matcher = cls(lexer.start.deep_copy(), lexer, 0, [])
        matcher._raise_if_broken()
        return matcher

    def for_request(self) -> Matcher:
        if self._first.has_failed:
            self._first = self._first.again()
            self.native = self._first.start.deep_copy()
        return self.copy()

    def copy(self) -> Matcher:
        return _Llguidance(self.native.deep_copy(), self._first, self.lane, self._tokens.copy())

    def change_lane(self, lane: int, seconds: float) -> bool:
        if not self._first.is_quick_to_build or len(self._tokens) * _SECONDS_PER_TOKEN > seconds:
            return False
        native = (_in_lane(self._first, lane) if lane else self._first).start.deep_copy()
        if has_arrived := native.consume_tokens(self._tokens):
            self.native, self.lane = native, lane
        return has_arrived

    def accept(self, token: int) -> bool:
        if accepted := self.native.try_consume_tokens([token]):
            self._tokens.append(token)
        else:
            self._raise_if_broken()
        return bool(accepted)

    def roll_back(self, count: int) -> bool:
        """False for a grammar that can't be rolled back, such as one with `stop=` or `max_tokens=`."""
        self.native.rollback(count)
        del self._tokens[-count:]
        return not self.native.is_error()

    def is_forced(self) -> bool:
        return bool(self.native.compute_ff_bytes())

    def mask(self) -> Mask:
        bits = self.native.compute_bitmask()
        self._raise_if_broken()
        return Mask(bits, self.native.is_accepting())

    def _raise_if_broken(self) -> None:
        if self.native.is_error():
            self._first.has_failed = True
            raise ValueError(brief(self.native.get_error()))


@functools.cache
def _llguidance_tokens_per_replay() -> float:
    """Rolling back is checked against copying only for the releases that TensorRT-LLM pins."""
    return 32 if metadata.version("llguidance").startswith("0.") else math.inf


class _Xgrammar:
    """The releases that TensorRT-LLM pins can't fork a matcher, so a copy is fed every token again."""

    tokens_per_replay, lane = 1.0, 0

    def __init__(self, compiled: xgrammar.CompiledGrammar, lexicon: Lexicon) -> None:
        import xgrammar

        self._compiled, self._lexicon = compiled, lexicon
        self._native = xgrammar.GrammarMatcher(compiled)
        self._tokens: list[int] = []

    def copy(self) -> Matcher:
        other = _Xgrammar(self._compiled, self._lexicon)
        for token in self._tokens:
            other.accept(token)
        return other

    for_request = copy

    def change_lane(self, lane: int, seconds: float) -> bool:
        self.lane = lane
        return True

    def accept(self, token: int) -> bool:
        if accepted := self._native.accept_token(token):
            self._tokens.append(token)
        return accepted

    def roll_back(self, count: int) -> bool:
        self._native.rollback(count)
        del self._tokens[-count:]
        return True

    def is_forced(self) -> bool:
        return False

    def mask(self) -> Mask:
        words = np.empty((1, (len(self._lexicon.pieces) + 31) // 32), dtype=np.int32)
        self._native.fill_next_token_bitmask(words, 0)
        bits, end = words.tobytes(), self._lexicon.end_id
        return Mask(bits, bool(bits[end >> 3] >> (end & 7) & 1))
