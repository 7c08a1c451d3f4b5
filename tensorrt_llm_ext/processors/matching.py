"""Runs a grammar, with one matcher for each group of beams that are known to be in the same state."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple

import numpy as np

from .compiler import Compiler, Loaded
from .edits import Edits, packed_pools
from .forking import Forks
from .layouts import Layouts, extended
from .libraries import Mask, Matcher
from .masks import Position, S, States
from .rule import Context, Move, Rule, RuleError
from .token_ids import end_id

_KEPT_ROWS = 64
#: A mask's bits, whether the beam may end, and its place in the JSON, if that matters.
_Kind = tuple[bytes | None, bool, int | None]


class _Row(NamedTuple):
    #: uint8 [bytes]
    allowed: np.ndarray
    #: The tokens that make one candidate with others, from `packed_pools`.
    pools: np.ndarray


class Matching(Rule, Generic[S]):
    """One sequence. It is the common case, so it does none of the beams' bookkeeping."""

    def __init__(
        self, grammar: Loaded, states: States[S] | None, compiler: Compiler, context: Context
    ) -> None:
        size, lexicon = context.vocab_size, compiler.lexicon
        self._compiler, self._states = compiler, states if states and states.start else None
        self._ending_ids = sorted(token for token in {end_id(context), *context.ending_ids} if token < size)
        flags = np.zeros((2, size), dtype=bool)
        flags[0, self._ending_ids] = flags[1, : len(lexicon.pieces)] = True
        hidden = lexicon.special_ids if grammar.reach == "not special" else ()
        flags[1, [token for token in (*hidden, lexicon.end_id, *self._ending_ids) if token < size]] = False
        #: uint8 [bytes] each: the tokens that end the text, and those that may be part of it.
        self._ending, self._text = np.packbits(flags, axis=1, bitorder="little")
        #: Per group. None after the end token, which only `ignore_eos` gets past: that constrains nothing.
        self._matchers: list[Matcher | None] = [grammar.start.for_request()]
        self._positions: list[Position[S] | None] = [
            (states.key(states.start), states.start, None) if states and states.start else None
        ]
        self._is_ending = set(self._ending_ids).__contains__
        self._seconds_per_mask = 0.0
        self.most_banned = size - 1

    def advance(self, move: Move) -> None:
        self._matchers[0] = self._consume(self._matchers[0], move.tokens[0])
        if self._states:
            self._positions = self._positions_after(move.sources, move.tokens, self._pieces(move))

    def edit(self, edits: Edits, rows: range) -> None:
        if (matcher := self._matchers[0]) is None:
            return
        bits, is_complete = self._masks({0: matcher})[0] if self._positions[0] else matcher.mask()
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
            raise RuleError.against(token)
        return matcher

    def _pieces(self, move: Move) -> list[bytes]:
        known = self._compiler.lexicon.pieces
        return [known[token] if token < len(known) else b"" for token in move.tokens]

    def _positions_after(
        self, groups: list[int], tokens: list[int], pieces: list[bytes]
    ) -> list[Position[S] | None]:
        if not self._states:
            return [None] * len(tokens)
        after, key, positions = self._states.after, self._states.key, self._positions
        return [
            (key(state), state, token)
            if (old := positions[group]) and (state := after(old[1], piece))
            else None
            for group, token, piece in zip(groups, tokens, pieces, strict=True)
        ]

    def _masks(self, groups: dict[int, Matcher]) -> list[Mask]:
        masks, self._seconds_per_mask = self._compiler.masks.of(
            [*groups.values()], [self._positions[group] for group in groups], self._seconds_per_mask
        )
        return masks


class MatchingBeams(Matching[S]):
    def __init__(
        self,
        grammar: Loaded,
        states: States[S] | None,
        compiler: Compiler,
        context: Context,
        pools_layouts: bool,
    ) -> None:
        super().__init__(grammar, states, compiler, context)
        self._pools_layouts = pools_layouts
        self._layouts = Layouts() if grammar.has_layouts else None
        self._forks = Forks()
        #: Per beam, its group.
        self._groups = [0]
        #: Per beam, a hash of its text that is the same however the text is split into tokens or laid out.
        self._texts = [1]
        self._finished_texts: set[int] = set()
        #: The moves that the matchers have yet to make. While all masks are known, none is needed.
        self._put_off: list[Move] = []
        #: By group.
        self._last_masks: dict[int, Mask] = {}
        self._rows: dict[_Kind, _Row] = {}

    def advance(self, move: Move) -> None:
        texts, pieces = self._texts, self._pieces(move)
        sources = [self._groups[source] for source in move.sources]
        positions = self._positions_after(sources, move.tokens, pieces)
        can_wait = self._states and self._was_allowed(sources, move.tokens)
        name = self._compiler.masks.name
        names = [name(each) if each and can_wait else beam for beam, each in enumerate(positions)]
        #: By name, the beam whose tokens the group's matcher is fed.
        firsts: dict[Hashable, int] = {}
        leaders = [firsts.setdefault(each, beam) for beam, each in enumerate(names)]
        numbers = {beam: group for group, beam in enumerate(firsts.values())}
        self._groups = [numbers[beam] for beam in leaders]
        self._positions = [positions[beam] for beam in numbers]
        self._put_off.append(Move([move.tokens[b] for b in numbers], [sources[b] for b in numbers]))
        self._last_masks = {}
        if not can_wait:
            self._catch_up()
        self._finished_texts.update(texts[beam] for beam in move.ended)
        if self._layouts:
            self._layouts.advance(move, pieces)
            self._texts = self._layouts.contents
        else:
            self._texts = [extended(texts[s], piece) for s, piece in zip(move.sources, pieces, strict=True)]

    def edit(self, edits: Edits, rows: range) -> None:
        beaten = set(self._layouts.beaten() if self._layouts else ())
        masks = self._last_masks = self._masks_of({g for b, g in enumerate(self._groups) if b not in beaten})
        places = self._layouts.places if self._layouts and self._pools_layouts else None
        ending: set[int] = set()
        kinds: dict[_Kind, int] = {}
        choices = []
        for beam, (group, text) in enumerate(zip(self._groups, self._texts, strict=True)):
            if beam in beaten or group not in masks:
                has_ended = not self._put_off and self._matchers[group] is None
                choices.append(kinds.setdefault((None if has_ended else b"", False, None), len(kinds)))
                continue
            bits, is_complete = masks[group]
            # Only a complete text may end, and only once, whichever tokens spell it.
            may_end = is_complete and text not in self._finished_texts and text not in ending
            if may_end:
                ending.add(text)
            choices.append(kinds.setdefault((bits, may_end, places[beam] if places else None), len(kinds)))
        distinct = [self._rows.get(kind) or self._new_row(kind) for kind in kinds]
        edits.merge(rows, [row.pools for row in distinct], choices)
        edits.keep_bits(rows, np.array([row.allowed for row in distinct]), choices)

    def _new_row(self, kind: _Kind) -> _Row:
        """A beam's ways to end make one candidate, and so do its tokens that differ only in white space."""
        bits, may_end, place = kind
        allowed = self._allowed(bits, may_end)
        tokens = np.array(self._ending_ids if may_end else [], dtype=np.int64)
        sizes = np.array([len(tokens)])
        if place is not None:
            alike, pools = self._compiler.alike_tokens[place].among(allowed & self._text)
            tokens, sizes = np.concatenate((tokens, alike)), np.concatenate((sizes, np.bincount(pools)))
        if len(self._rows) >= _KEPT_ROWS:
            self._rows.clear()
        row = self._rows[kind] = _Row(allowed, packed_pools(tokens, sizes))
        return row

    def _masks_of(self, groups: set[int]) -> dict[int, Mask]:
        """Without the groups that have ended."""
        if self._put_off:
            known = {g: mask for g in groups if (mask := self._compiler.masks.known(self._positions[g]))}
            if len(known) == len(groups):
                return known
            self._catch_up()
        live = {group: matcher for group in groups if (matcher := self._matchers[group])}
        return dict(zip(live, self._masks(live), strict=True))

    def _was_allowed(self, groups: list[int], tokens: list[int]) -> bool:
        """Whether every token is text that its group's mask allowed, so that no matcher could refuse it."""
        masks, text = self._last_masks, self._text.data
        return all(
            group in masks
            and text[token >> 3] >> (token & 7) & 1
            and masks[group].bits[token >> 3] >> (token & 7) & 1
            for group, token in zip(groups, tokens, strict=True)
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
            heirs = self._forks.heirs(self._matchers, sources, tokens)
            self._matchers, before = list(map(self._consume, heirs, tokens)), beams
