"""Runs a grammar, with one matcher per beam."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch

from ..transfer import upload
from .compiler import Compiler, Loaded
from .edits import Edits
from .forking import Path, inherit_matchers
from .layouts import Layouts, extended
from .libraries import Mask, Matcher
from .rule import Context, Move, Rule, RuleError
from .token_ids import end_id


class Matching(Rule):
    """One sequence. It is the common case, so it does none of the beams' bookkeeping."""

    def __init__(self, grammar: Loaded, compiler: Compiler, context: Context) -> None:
        size, lexicon = context.vocab_size, compiler.lexicon
        self._compiler, self._regex = compiler, grammar.regex_states
        self._ending_ids = sorted(token for token in {end_id(context), *context.ending_ids} if token < size)
        flags = np.zeros((2, size), dtype=bool)
        flags[0, self._ending_ids] = flags[1, : len(lexicon.pieces)] = True
        hidden = lexicon.special_ids if grammar.reach == "not special" else ()
        flags[1, [token for token in (*hidden, lexicon.end_id, *self._ending_ids) if token < size]] = False
        #: uint8 [bytes] each: the tokens that end the text, and those that may be part of it.
        self._ending, self._text = np.packbits(flags, axis=1, bitorder="little")
        #: Per beam. None after the end token, which only `ignore_eos` gets past: that constrains nothing.
        self._matchers: list[Matcher | None] = [grammar.start.copy()]
        self._states = [self._regex and self._regex.start]
        self._is_ending = set(self._ending_ids).__contains__
        self._seconds_per_mask = 0.0
        self.most_banned = size - 1

    def advance(self, move: Move) -> None:
        self._matchers[0] = self._consume(self._matchers[0], move.tokens[0])
        if self._regex:
            self._follow_states(move)

    def edit(self, edits: Edits, rows: range) -> None:
        if (matcher := self._matchers[0]) is None:
            return
        bits, is_complete = self._masks({0: matcher})[0] if self._regex else matcher.mask()
        row = self._allowed(bits, is_complete)
        self.most_banned = edits.vocab_size - bool(is_complete or np.count_nonzero(row))
        edits.keep_bits(rows, row[None])

    def _allowed(self, bits: bytes | None, may_end: bool) -> np.ndarray:
        """uint8 [bytes]. `bits` may be of any length, and None allows everything."""
        size = len(self._text)
        if bits is None:
            return np.full(size, 0xFF, dtype=np.uint8)
        row = self._text & np.frombuffer(bits.ljust(size, b"\0"), np.uint8, size)
        return row | self._ending if may_end else row

    def _consume(self, matcher: Matcher | None, token: int) -> Matcher | None:
        if matcher is None or (self._is_ending(token) and matcher.mask().is_complete):
            return None
        if not matcher.accept(token):
            raise RuleError(f"token {token} was generated against it: a later processor lifted its ban")
        return matcher

    def _pieces(self, move: Move) -> list[bytes]:
        known = self._compiler.lexicon.pieces
        return [known[token] if token < len(known) else b"" for token in move.tokens]

    def _follow_states(self, move: Move) -> None:
        regex, states = self._regex, self._states
        steps = zip(move.sources, self._pieces(move), strict=True)
        self._states = [regex and states[s] and regex.after(states[s], piece) for s, piece in steps]

    def _keys(self, beams: Iterable[int]) -> list[Hashable]:
        regex, states = self._regex, self._states
        return [regex and states[beam] and regex.key(states[beam]) for beam in beams]

    def _masks(self, beams: dict[int, Matcher]) -> list[Mask]:
        masks, self._seconds_per_mask = self._compiler.masks.of(
            [*beams.values()], self._keys(beams), self._seconds_per_mask
        )
        return masks


class MatchingBeams(Matching):
    def __init__(self, grammar: Loaded, compiler: Compiler, context: Context, pools_layouts: bool) -> None:
        super().__init__(grammar, compiler, context)
        self._pools_layouts = pools_layouts
        self._layouts = Layouts() if grammar.has_layouts else None
        self._paths: list[Path | None] = [None]
        self._length = 0
        #: Per beam, a hash of its text that is the same however the text is split into tokens or laid out.
        self._texts = [1]
        self._finished_texts: set[int] = set()
        #: The moves that the matchers have yet to make. While all masks are known, none is needed.
        self._put_off: list[Move] = []
        self._last_masks: dict[int, Mask] = {}

    def advance(self, move: Move) -> None:
        texts, pieces = self._texts, self._pieces(move)
        self._put_off.append(move)
        if not (self._regex and self._was_allowed(move)):
            self._catch_up()
        self._last_masks = {}
        if self._regex:
            self._follow_states(move)
        self._finished_texts.update(texts[beam] for beam in move.ended)
        if self._layouts:
            self._layouts.advance(move, pieces)
            self._texts = self._layouts.contents
        else:
            self._texts = [extended(texts[s], piece) for s, piece in zip(move.sources, pieces, strict=True)]

    def edit(self, edits: Edits, rows: range) -> None:
        masks = self._last_masks = self._masks_by_beam()
        ending: set[int] = set()
        #: The beams by their row of the bitmask, and by their place in the JSON, if that matters.
        alike: dict[tuple[bytes | None, bool, int | None], list[int]] = {}
        places = self._layouts.places if self._layouts and self._pools_layouts else None
        for beam, text in enumerate(self._texts):
            bits, is_complete = masks.get(beam) or (None if self._matchers[beam] is None else b"", False)
            # Only a complete text may end, and only once, whichever tokens spell it.
            may_end = is_complete and text not in self._finished_texts and text not in ending
            if may_end:
                ending.add(text)
            alike.setdefault((bits, may_end, places[beam] if places and bits else None), []).append(beam)
        bitmask = np.array([self._allowed(bits, may_end) for bits, may_end, _ in alike])
        choices = [0] * len(rows)
        #: A beam's ways to end make one candidate, and so do its tokens that differ only in white space.
        pools = []
        for index, ((_, may_end, place), some) in enumerate(alike.items()):
            for beam in some:
                choices[beam] = index
            if may_end and len(self._ending_ids) > 1:
                pools.append((some, np.array(self._ending_ids), np.zeros(len(self._ending_ids))))
            if place is not None:
                legal = self._compiler.alike_tokens[place].among(bitmask[index] & self._text)
                pools.append((some, *legal))
        if pools := [pool for pool in pools if len(pool[1])]:
            _merge(edits, rows, pools)
        edits.keep_bits(rows, bitmask, choices)

    def _masks_by_beam(self) -> dict[int, Mask]:
        """Without the beams that have ended, and those that another layout has beaten."""
        if self._put_off:
            known = self._compiler.masks.known(self._keys(range(len(self._states))))
            if len(known) == len(self._states):
                return dict(enumerate(known))
            self._catch_up()
        beaten = self._layouts.beaten() if self._layouts else ()
        beams = {beam: m for beam, m in enumerate(self._matchers) if m is not None and beam not in beaten}
        return dict(zip(beams, self._masks(beams), strict=True))

    def _was_allowed(self, move: Move) -> bool:
        """Whether every token is text that its beam's mask allowed, so that no matcher could refuse it."""
        masks, text = self._last_masks, self._text.data
        return all(
            source in masks
            and text[token >> 3] >> (token & 7) & 1
            and masks[source].bits[token >> 3] >> (token & 7) & 1
            for source, token in zip(move.sources, move.tokens, strict=True)
        )

    def _catch_up(self) -> None:
        """Makes the moves that were put off, but only those that lead to a live beam."""
        moves, self._put_off = self._put_off, []
        wanted: list[Sequence[int]] = [range(len(moves[-1].tokens))]
        for move in reversed(moves[1:]):
            wanted.append([*{move.sources[beam] for beam in wanted[-1]}])
        before: Sequence[int] = range(len(self._matchers))
        for move, beams in zip(moves, reversed(wanted), strict=True):
            index = {beam: position for position, beam in enumerate(before)}
            sources, tokens = [index[move.sources[b]] for b in beams], [move.tokens[b] for b in beams]
            heirs = inherit_matchers(self._matchers, self._paths, sources, self._length)
            self._paths = [Path(token, self._paths[s]) for token, s in zip(tokens, sources, strict=True)]
            self._length += 1
            self._matchers, before = list(map(self._consume, heirs, tokens)), beams


def _merge(edits: Edits, rows: range, pools: list[tuple[list[int], np.ndarray, np.ndarray]]) -> None:
    """Gives each group's best token the probability of them all, and bans the others.

    A pool is some beams, their tokens, and the tokens' groups, which lie together. Sums by segment come out
    the same on every rank, which scattered ones would not.
    """
    flat, size = edits.logits.view(-1), edits.vocab_size
    places = np.concatenate([((rows.start + np.array(b))[:, None] * size + t).ravel() for b, t, _ in pools])
    is_first = np.concatenate([np.tile(np.append(True, g[1:] != g[:-1]), len(b)) for b, _, g in pools])
    bounds = np.append(np.flatnonzero(is_first), len(places))
    sent = upload(np.concatenate((places, is_first.cumsum() - 1, bounds)), flat.device)
    index, group, offsets = sent.split_with_sizes([len(places), len(places), len(bounds)])

    def reduced(values: torch.Tensor, how: str) -> torch.Tensor:
        return torch.segment_reduce(values, how, offsets=offsets, unsafe=True)  # [groups]

    scores = flat.take(index).float()
    best = reduced(scores, "max")
    below = scores.sub_(best.take(group)).nan_to_num_(nan=0)  # it is NaN where the best is infinite
    total = best.add_(reduced(below.exp(), "sum").log_())
    # A group's places ascend, so of equal scores the first wins.
    winners = reduced(index.double().masked_fill_(below < 0, torch.inf), "min").long()
    flat.index_fill_(0, index, -torch.inf).index_copy_(0, winners, total.to(flat.dtype))
