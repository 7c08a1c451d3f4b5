"""Runs a grammar on llguidance, with one matcher per beam."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np

from ..vocabulary import Vocabulary
from .edits import Edits
from .forking import Path, inherit_matchers
from .rule import Context, Move, Rule, RuleError
from .token_ids import end_id

_CACHED_GRAMMARS = 64
_LONGEST_REASON = 1000
_TEXT_MODULUS = 2**127 - 2721  # a prime


class Source(NamedTuple):
    syntax: str
    text: str


class Compiler:
    """Grammars for one tokenizer. It lives where the logits are, since llguidance's objects don't pickle."""

    def __init__(self, tokenizer: Any, vocab_size: int, fallback_end_id: int) -> None:
        try:
            import llguidance
        except ImportError:
            raise RuleError("grammars need llguidance: pip install llguidance") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise RuleError(f"grammars need a fast Hugging Face tokenizer, not {type(tokenizer).__name__}")
        self.tokenizer = llguidance.LLTokenizer(
            tokenizer.backend_tokenizer.to_str(),
            n_vocab=max(vocab_size, max(tokenizer.get_vocab().values()) + 1),
            eos_token=fallback_end_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id,
        )
        self._outcome = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def compiled(self, source: Source) -> Any:
        """A matcher at the grammar's start, to be copied."""
        outcome = self._outcome(source)
        if isinstance(outcome, str):
            raise RuleError(f"it does not compile: {outcome}")
        return outcome

    def _compile(self, source: Source) -> Any:
        """A matcher, or the reason why there is none: a failure is cached too, since clients retry."""
        from llguidance import LLMatcher

        try:
            matcher = LLMatcher(self.tokenizer, _definition(source), log_level=0)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in llguidance is no `Exception`
            return _brief(str(error))
        return _brief(matcher.get_error()) if matcher.is_error() else matcher


_compilers: weakref.WeakKeyDictionary[Vocabulary, dict[int, Compiler]] = weakref.WeakKeyDictionary()


def compiler_for(context: Context) -> Compiler:
    if context._vocabulary is None:
        raise RuleError("grammars need a tokenizer, and the engine has none")
    by_size = _compilers.setdefault(context._vocabulary, {})
    if context.vocab_size not in by_size:
        by_size[context.vocab_size] = Compiler(context.tokenizer, context.vocab_size, end_id(context))
    return by_size[context.vocab_size]


def _definition(source: Source) -> str:
    from llguidance import LLMatcher, gbnf_to_lark

    syntax, text = source
    if syntax == "regex":
        return LLMatcher.grammar_from_regex(text)
    if syntax == "json":
        return LLMatcher.grammar_from_json_schema(text)
    if syntax == "compact json":
        layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return LLMatcher.grammar_from_json_schema(text, overrides=layout)
    if syntax == "ebnf" or (syntax != "lark" and not gbnf_to_lark.is_lark_syntax(text)):
        try:
            text = gbnf_to_lark.gbnf_to_lark(text)
        except Exception as error:  # the converter raises bare Exception
            raise ValueError(f"the grammar can't be converted from EBNF: {error}") from None
    return LLMatcher.grammar_from_lark(text)


def _brief(reason: str) -> str:
    """llguidance quotes the whole grammar."""
    half = _LONGEST_REASON // 2
    return reason.strip() if len(reason) <= _LONGEST_REASON else f"{reason[:half]} ... {reason[-half:]}"


class Matching(Rule):
    def __init__(self, source: Source, context: Context) -> None:
        compiler = compiler_for(context)
        self._tokenizer = compiler.tokenizer
        self._end_id = end_id(context)
        self._ending_ids = [token for token in context.ending_ids if token < context.vocab_size]
        #: Per beam. None after the end token, which only `ignore_eos` gets past: that constrains nothing.
        self._matchers: list[Any] = [compiler.compiled(source).deep_copy()]
        self._paths: list[Path | None] = [None]
        self._length = 0
        #: Per beam, a hash of its text that is the same however the text is split into tokens.
        self._texts = [1]
        self._finished_texts: set[int] = set()
        self.most_banned = context.vocab_size - 1

    def advance(self, move: Move) -> None:
        texts = self._texts
        self._finished_texts.update(texts[beam] for beam in move.ended)
        paths = self._paths
        heirs = inherit_matchers(self._matchers, paths, move.sources, self._length)
        self._paths = [Path(token, paths[s]) for token, s in zip(move.tokens, move.sources, strict=True)]
        self._length += 1
        self._matchers = [self._consume(*pair) for pair in zip(heirs, move.tokens, strict=True)]
        pieces = [self._tokenizer.decode_bytes([token]) for token in move.tokens]
        self._texts = [
            (texts[source] << 8 * len(piece) | int.from_bytes(piece, "big")) % _TEXT_MODULUS
            for source, piece in zip(move.sources, pieces, strict=True)
        ]

    def _consume(self, matcher: Any, token: int) -> Any:
        if matcher is None or (token == self._end_id and matcher.is_accepting()):
            return None
        if not matcher.try_consume_tokens([token]):
            _raise_if_broken(matcher)
            raise RuleError(f"token {token} was generated against it: a later processor lifted its ban")
        return matcher

    def edit(self, edits: Edits, rows: range) -> None:
        bitmask = np.empty((len(rows), (self._tokenizer.vocab_size + 31) // 32 * 4), dtype=np.uint8)
        address, size = bitmask.ctypes.data, bitmask.shape[1]
        ending_now = set()
        for beam, (matcher, text) in enumerate(zip(self._matchers, self._texts, strict=True)):
            bits = bitmask[beam].data
            if matcher is None:
                bitmask[beam] = 0xFF
                continue
            matcher.unsafe_compute_mask_ptr(address + beam * size, size)
            _raise_if_broken(matcher)
            _clear(bits, self._tokenizer.eos_token)
            # Only a complete text may end, and only once, whichever tokens spell it.
            if matcher.is_accepting() and text not in self._finished_texts and text not in ending_now:
                ending_now.add(text)
                bits[self._end_id >> 3] |= 1 << (self._end_id & 7)
            else:
                for token in self._ending_ids:
                    _clear(bits, token)
        whole_bytes = edits.vocab_size // 8
        self.most_banned = edits.vocab_size - bool(bitmask[0, :whole_bytes].any())
        edits.keep_bits(rows, np.ascontiguousarray(bitmask[:, : (edits.vocab_size + 7) // 8]))


def _clear(bits: Any, token: int) -> None:
    bits[token >> 3] &= ~(1 << (token & 7))


def _raise_if_broken(matcher: Any) -> None:
    if matcher.is_error():
        raise RuleError(f"llguidance gave up: {_brief(matcher.get_error())}")
