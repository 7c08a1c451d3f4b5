"""Runs a grammar, with one matcher per beam."""

from __future__ import annotations

import numpy as np

from .edits import Edits
from .forking import Path, inherit_matchers
from .libraries import Lexicon, Matcher, Reach
from .rule import Context, Move, Rule, RuleError
from .token_ids import end_id

_TEXT_MODULUS = 2**127 - 2721  # a prime


class Matching(Rule):
    def __init__(self, start: Matcher, lexicon: Lexicon, reach: Reach, context: Context) -> None:
        size = context.vocab_size
        self._pieces, self._end_id = lexicon.pieces, end_id(context)
        ending_ids = [token for token in {self._end_id, *context.ending_ids} if token < size]
        flags = np.zeros((2, size), dtype=bool)
        flags[0, ending_ids] = flags[1, : len(self._pieces)] = True
        hidden = lexicon.special_ids if reach == "not special" else ()
        flags[1, [token for token in (*hidden, lexicon.end_id, *ending_ids) if token < size]] = False
        #: uint8 [bytes] each: the tokens that end the text, and those that may be part of it.
        self._ending, self._text = np.packbits(flags, axis=1, bitorder="little")
        #: Per beam. None after the end token, which only `ignore_eos` gets past: that constrains nothing.
        self._matchers: list[Matcher | None] = [start.copy()]
        self._paths: list[Path | None] = [None]
        self._length = 0
        #: Per beam, a hash of its text that is the same however the text is split into tokens.
        self._texts = [1]
        self._finished_texts: set[int] = set()
        self.most_banned = size - 1

    def advance(self, move: Move) -> None:
        texts = self._texts
        self._finished_texts.update(texts[beam] for beam in move.ended)
        paths = self._paths
        heirs = inherit_matchers(self._matchers, paths, move.sources, self._length)
        self._paths = [Path(token, paths[s]) for token, s in zip(move.tokens, move.sources, strict=True)]
        self._length += 1
        self._matchers = [self._consume(*pair) for pair in zip(heirs, move.tokens, strict=True)]
        pieces = [self._pieces[token] if token < len(self._pieces) else b"" for token in move.tokens]
        self._texts = [
            (texts[source] << 8 * len(piece) | int.from_bytes(piece, "big")) % _TEXT_MODULUS
            for source, piece in zip(move.sources, pieces, strict=True)
        ]

    def _consume(self, matcher: Matcher | None, token: int) -> Matcher | None:
        if matcher is None or (self._ending[token >> 3] >> (token & 7) & 1 and matcher.mask().is_complete):
            return None
        if not matcher.accept(token):
            raise RuleError(f"token {token} was generated against it: a later processor lifted its ban")
        return matcher

    def edit(self, edits: Edits, rows: range) -> None:
        bitmask = np.zeros((len(rows), len(self._text)), dtype=np.uint8)
        ending_now = set()
        for row, matcher, text in zip(bitmask, self._matchers, self._texts, strict=True):
            if matcher is None:
                row[:] = 0xFF
                continue
            bits, is_complete = matcher.mask()
            row[: len(bits)] = bits[: len(row)]
            row &= self._text
            # Only a complete text may end, and only once, whichever tokens spell it.
            if is_complete and text not in self._finished_texts and text not in ending_now:
                ending_now.add(text)
                row |= self._ending
        self.most_banned = edits.vocab_size - bool(bitmask[0].any())
        edits.keep_bits(rows, bitmask)
