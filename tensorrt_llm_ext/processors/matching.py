"""Runs a grammar, with one matcher per beam."""

from __future__ import annotations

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
        row, shared = self._text.copy(), min(len(bits), len(self._text))
        row[:shared] &= bits[:shared]
        if is_complete:
            row |= self._ending
        self.most_banned = edits.vocab_size - bool(is_complete or np.count_nonzero(row))
        edits.keep_bits(rows, row[None])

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

    def _masks(self, beams: dict[int, Matcher]) -> list[Mask]:
        regex, states = self._regex, self._states
        keys = [regex and states[beam] and regex.key(states[beam]) for beam in beams]
        masks, self._seconds_per_mask = self._compiler.masks.of(
            [*beams.values()], keys, self._seconds_per_mask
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

    def advance(self, move: Move) -> None:
        paths, texts, pieces = self._paths, self._texts, self._pieces(move)
        heirs = inherit_matchers(self._matchers, paths, move.sources, self._length)
        self._paths = [Path(token, paths[s]) for token, s in zip(move.tokens, move.sources, strict=True)]
        self._length += 1
        self._matchers = [self._consume(*pair) for pair in zip(heirs, move.tokens, strict=True)]
        if self._regex:
            self._follow_states(move)
        self._finished_texts.update(texts[beam] for beam in move.ended)
        if self._layouts:
            self._layouts.advance(move, pieces)
            self._texts = self._layouts.contents
        else:
            self._texts = [extended(texts[s], piece) for s, piece in zip(move.sources, pieces, strict=True)]

    def edit(self, edits: Edits, rows: range) -> None:
        beaten = self._layouts.beaten() if self._layouts else ()
        beams = {beam: m for beam, m in enumerate(self._matchers) if m is not None and beam not in beaten}
        bitmask = np.zeros((len(rows), len(self._text)), dtype=np.uint8)
        ending: dict[int, int] = {}
        for beam, (bits, is_complete) in zip(beams, self._masks(beams), strict=True):
            bitmask[beam, : len(bits)] = bits[: len(self._text)]
            # Only a complete text may end, and only once, whichever tokens spell it.
            if is_complete and self._texts[beam] not in self._finished_texts:
                ending.setdefault(self._texts[beam], beam)
        bitmask &= self._text
        self._merge_alike_tokens(edits, rows, bitmask, list(beams), list(ending.values()))
        bitmask[list(ending.values())] |= self._ending
        bitmask[[beam for beam, matcher in enumerate(self._matchers) if matcher is None]] = 0xFF
        edits.keep_bits(rows, bitmask)

    def _merge_alike_tokens(
        self, edits: Edits, rows: range, bitmask: np.ndarray, beams: list[int], ending: list[int]
    ) -> None:
        """A beam's ways to end make one candidate, and so do its tokens that differ only in white space."""
        size, places, groups = edits.vocab_size, [], []
        if ending and len(self._ending_ids) > 1:
            places.append(((rows.start + np.array(ending))[:, None] * size + self._ending_ids).ravel())
            groups.append(np.repeat(-1 - np.array(ending), len(self._ending_ids)))
        by_place: dict[int, list[int]] = {}
        if self._layouts and self._pools_layouts:
            for beam in beams:
                by_place.setdefault(self._layouts.places[beam], []).append(beam)
        for place, some in by_place.items():
            alike, here = self._compiler.alike_tokens[place], np.array(some)
            is_legal = bitmask.take(alike.bytes, axis=1, mode="clip")[here] & alike.bits  # [beams, tokens]
            row, column = np.divmod(
                np.flatnonzero(is_legal.astype(bool) & (alike.tokens < size)), len(alike.bits)
            )
            places.append((rows.start + here[row]) * size + alike.tokens[column])
            groups.append(here[row] * size + alike.groups[column])
        if sum(map(len, places)):
            _merge(edits.logits.view(-1), np.concatenate(places), np.concatenate(groups))


def _merge(flat: torch.Tensor, places: np.ndarray, groups: np.ndarray) -> None:
    """Gives each group's best place the probability of them all, and bans the others. Groups lie together.

    Sums by segment come out the same on every rank, which scattered ones would not.
    """
    is_first = np.append(True, groups[1:] != groups[:-1])
    bounds = np.append(np.flatnonzero(is_first), len(groups))
    sent = upload(np.concatenate((places, is_first.cumsum() - 1, bounds)), flat.device)
    index, group, offsets = sent.split([len(places), len(places), len(bounds)])

    def reduced(values: torch.Tensor, how: str) -> torch.Tensor:
        return torch.segment_reduce(values, how, offsets=offsets, unsafe=True)  # [groups]

    scores = flat[index].float()
    best = reduced(scores, "max")
    below = (scores - best[group]).nan_to_num(nan=0)  # it is NaN where the best is infinite
    total = best + reduced(below.exp(), "sum").log()
    order = torch.arange(len(places), dtype=torch.float32, device=flat.device)
    winners = reduced(order.masked_fill(below < 0, torch.inf), "min").long()
    flat.index_fill_(0, index, -torch.inf).index_copy_(0, index[winners], total.to(flat.dtype))
