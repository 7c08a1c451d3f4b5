"""Tables of token transitions, the rule that walks them, and `StateMachine`."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .edits import Edits
from .rule import Context, Move, Recipe, Rule, RuleError
from .sharing import Reference, publish
from .token_ids import as_ids, as_list, check_in_vocabulary, end_id

#: A smaller automaton, of about 100 KB at most, is quicker to send than to map.
_EDGES_TO_SHARE = 8192
#: From this width on, NumPy's calls cost less than a loop over the beams, unless states have many edges.
_WIDE, _MANY_EDGES = 24, 256


@dataclass(frozen=True, eq=False)
class Automaton:
    """State s has the edges `offsets[s]:offsets[s + 1]`, sorted by token. State 0 is the start.

    Automata add up. After a text, a token is allowed if the `counts` of its edges sum to more than 0, and
    the end is if the `ends` of the states do. So a small one with negative numbers prunes a large one.
    """

    #: Of its contents: the same in every process.
    digest: bytes
    offsets: np.ndarray  # [states + 1]
    tokens: np.ndarray  # [edges]
    counts: np.ndarray  # [edges]
    ends: np.ndarray  # [states]
    #: [edges], or empty for a trie, whose edge e leads to state e + 1.
    targets: np.ndarray
    #: Its distinct tokens, ascending, and the sum of `counts` for each.
    alphabet: np.ndarray
    uses: np.ndarray

    @staticmethod
    def of(
        offsets: ArrayLike, tokens: ArrayLike, counts: ArrayLike, ends: ArrayLike, targets: ArrayLike = ()
    ) -> Automaton:
        arrays = [np.asarray(values, dtype=np.int32) for values in (offsets, tokens, counts)]
        arrays += [np.asarray(ends, dtype=np.int8), np.asarray(targets, dtype=np.int32)]
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()
        alphabet, letters = np.unique(arrays[1], return_inverse=True)
        arrays += [alphabet, np.bincount(letters, arrays[2]).astype(np.int64)]
        return Automaton(digest, *arrays)

    @functools.cached_property
    def views(self) -> tuple[memoryview, ...]:
        """Indexing these gives plain integers, several times faster than NumPy's scalars."""
        return tuple(
            array.data for array in (self.offsets, self.tokens, self.counts, self.ends, self.targets)
        )

    def reference(self) -> Reference[Automaton] | None:
        """None where it should travel whole. Kept once it is made."""
        if len(self.tokens) >= _EDGES_TO_SHARE and not vars(self).get("_reference"):
            vars(self)["_reference"] = publish(self)
        return vars(self).get("_reference")

    def edges(self, state: int) -> slice:
        offsets = self.views[0]
        return slice(offsets[state], offsets[state + 1])

    def ends_after(self, edges: slice | np.ndarray) -> np.ndarray:
        return self.ends[self.targets[edges]] if len(self.targets) else self.ends[1:][edges]

    def __reduce__(self) -> tuple[Callable[..., Automaton], tuple[object, ...]]:
        return _shared_automaton, tuple(getattr(self, field.name) for field in fields(self))


_received: weakref.WeakValueDictionary[bytes, Automaton] = weakref.WeakValueDictionary()


def _shared_automaton(digest: bytes, *arrays: np.ndarray) -> Automaton:
    """A worker keeps one copy, however many requests bring theirs."""
    return _received.setdefault(digest, Automaton(digest, *arrays))


#: Where a text has led: a state in each of the automata that have an edge for all its tokens.
Position = list[tuple[Automaton, int]]


def follow(position: Position, token: int) -> Position:
    """Empty if the sum of the automata does not allow `token`."""
    reached, count = [], 0
    for automaton, state in position:
        offsets, tokens, counts, _, targets = automaton.views
        stop = offsets[state + 1]
        edge = bisect.bisect_left(tokens, token, offsets[state], stop)
        if edge < stop and tokens[edge] == token:
            reached.append((automaton, targets[edge] if targets else edge + 1))
            count += counts[edge]
    return reached if count > 0 else []


def may_end(position: Position) -> bool:
    return sum(automaton.ends.item(state) for automaton, state in position) > 0


def is_table(transitions: object) -> bool:
    return isinstance(transitions, Mapping) and all(isinstance(e, Mapping) for e in transitions.values())


class StateMachine(Recipe):
    """Follows `{state: {token id: next state}}` from `start`, by default the table's first state.

    The answer may end in the states of `accept`, by default those that have no transitions.
    """

    can_finish = True

    def __init__(
        self,
        transitions: Mapping[Hashable, Mapping[int, Hashable]],
        start: Hashable | None = None,
        accept: Iterable[Hashable] | None = None,
    ) -> None:
        if not is_table(transitions):
            raise TypeError("StateMachine's transitions must be {state: {token id: next state}}")
        if not transitions:
            raise ValueError("StateMachine needs at least one state")
        start = next(iter(transitions)) if start is None else start
        if start not in transitions:
            raise ValueError(f"StateMachine's start state {start!r} is not in the table")
        reached = (target for edges in transitions.values() for target in edges.values())
        numbers = {state: i for i, state in enumerate(dict.fromkeys([start, *transitions, *reached]))}
        if accept is None:
            accept = [state for state in numbers if not transitions.get(state)]
        accepted = set(as_list(accept, "StateMachine's accept"))
        if unknown := accepted - numbers.keys():
            raise ValueError(f"StateMachine's accepting state {unknown.pop()!r} is not in the table")

        tables = [transitions.get(state, {}) for state in numbers]
        tokens = as_ids(itertools.chain.from_iterable(tables), "StateMachine's tokens")
        targets = np.array([numbers[target] for edges in tables for target in edges.values()])
        counts = [len(edges) for edges in tables]
        order = np.lexsort((tokens, np.repeat(np.arange(len(tables)), counts)))
        ends = [state in accepted for state in numbers]
        self._automaton = Automaton.of(
            np.cumsum([0, *counts]), tokens[order], np.ones(len(tokens)), ends, targets[order]
        )

    def bind(self, context: Context) -> Rule:
        return walking([self._automaton], context)


def walking(automata: Sequence[Automaton], context: Context) -> Rule:
    """Allows what the sum of some automata allows."""
    is_sparse = all(len(each.tokens) < _MANY_EDGES * len(each.ends) for each in automata)
    return (_WalkingWide if is_sparse and context.beam_width >= _WIDE else _Walking)(automata, context)


class _Walking(Rule):
    """Beam by beam."""

    def __init__(self, automata: Sequence[Automaton], context: Context) -> None:
        if max(each.alphabet[-1:].sum() for each in automata) >= context.vocab_size:
            alphabets, uses = [each.alphabet for each in automata], [each.uses for each in automata]
            check_in_vocabulary(_positive(alphabets, uses).max(initial=0), context)
        # A trie ends at its last state, which saves reading all of a large one.
        can_end = any(each.ends[-1] or each.ends.any() for each in automata)
        self._end = np.array([end_id(context) if can_end else -1])
        #: The tokens in them that end the sequence, and so may only complete an answer.
        ending_ids = np.array(context.ending_ids, dtype=np.int32)
        self._stops = np.concatenate([ending_ids[_find(ending_ids, each.alphabet)[0]] for each in automata])
        #: Per beam. Empty after the end token, which only `ignore_eos` gets past: that constrains nothing.
        self._positions: list[Position] = [[(automaton, 0) for automaton in automata]]
        self.most_banned = context.vocab_size - 1

    def advance(self, move: Move) -> None:
        before = [self._positions[source] for source in move.sources]
        self._positions = list(map(follow, before, move.tokens))
        if not all(self._positions):
            for old, token, new in zip(before, move.tokens, self._positions, strict=True):
                if old and not new and not (may_end(old) and token == self._end[0]):
                    raise RuleError.against(token)

    def edit(self, edits: Edits, rows: range) -> None:
        # Runs of tokens, each with its row's first place: those that are allowed, and those to be summed.
        runs, starts, summed_runs, summed_starts, counts = [], [], [], [], []
        size, has_stops = edits.vocab_size, len(self._stops) > 0
        for row, position in zip(rows, self._positions, strict=True):
            ending, needs_sum = 0, has_stops or len(position) > 1
            for automaton, state in position:
                offsets, _, _, ends, _ = automaton.views
                ending += ends[state]
                run = automaton.tokens[offsets[state] : offsets[state + 1]]
                if needs_sum:
                    summed_runs.append(run)
                    summed_starts.append(row * size)
                    counts.append(self._counts(automaton, automaton.edges(state)))
                else:
                    runs.append(run)
                    starts.append(row * size)
            if ending > 0 or not position:
                runs.append(self._end if position else np.arange(size))
                starts.append(row * size)
        if counts:
            runs.append(_positive([_places(summed_runs, summed_starts)], counts))
            starts.append(0)
        places = _places(runs, starts)
        if not len(places):
            self.most_banned = edits.vocab_size
        edits.keep_only(rows, places)

    def _counts(self, automaton: Automaton, edges: slice | np.ndarray) -> np.ndarray:
        if not len(self._stops):
            return automaton.counts[edges]
        stops = np.isin(automaton.tokens[edges], self._stops)
        return np.where(stops, automaton.ends_after(edges), automaton.counts[edges])


class _Exits(NamedTuple):
    """One automaton's edges out of the states of all beams."""

    automaton: Automaton
    edges: np.ndarray
    #: For each edge, beam × vocabulary size + token. They ascend.
    places: np.ndarray


class _WalkingWide(_Walking):
    """The same in a number of calls that does not grow with the width."""

    def __init__(self, automata: Sequence[Automaton], context: Context) -> None:
        super().__init__(automata, context)
        self._size, first = context.vocab_size, np.zeros(1, dtype=np.int64)
        self._enter([(automaton, first, first) for automaton in automata], np.zeros(1, dtype=bool))

    def advance(self, move: Move) -> None:
        sources, tokens = (
            np.fromiter(values, np.int64, len(values)) for values in (move.sources, move.tokens)
        )
        taken, counts, reached = sources * self._size + tokens, np.zeros_like(tokens), []
        for automaton, exits, places in self._exits:
            beams, found = _find(taken, places)
            edges = exits[found]
            counts[beams] += automaton.counts[edges]
            reached.append(
                (automaton, beams, automaton.targets[edges] if len(automaton.targets) else edges + 1)
            )
        if np.count_nonzero(is_free := counts <= 0):
            may_leave = self._is_free[sources] | (self._ends[sources] > 0) & (tokens == self._end)
            if len(illegal := tokens[is_free & ~may_leave]):
                raise RuleError.against(illegal[0])
            reached = [(each, beams[~is_free[beams]], at[~is_free[beams]]) for each, beams, at in reached]
        self._enter(reached, is_free)

    def _enter(self, reached: list[tuple[Automaton, np.ndarray, np.ndarray]], is_free: np.ndarray) -> None:
        """reached: per automaton, the beams that are in it and their states. is_free: bool [beams]."""
        self._is_free, self._ends = is_free, np.zeros(len(is_free), dtype=np.int8)
        self._exits: list[_Exits] = []
        for automaton, beams, states in reached:
            self._ends[beams] += automaton.ends[states]
            stops = automaton.offsets[1:][states]
            sizes = stops - automaton.offsets[states]
            if len(edges := (stops - sizes.cumsum()).repeat(sizes)):
                edges += np.arange(len(edges))
                tokens, places = automaton.tokens.take(edges), (beams * self._size).repeat(sizes)
                places += tokens
                # An entry that has been removed may hold any token.
                kept = tokens < self._size if automaton.alphabet[-1] >= self._size else slice(None)
                self._exits.append(_Exits(automaton, edges[kept], places[kept]))

    def edit(self, edits: Edits, rows: range) -> None:
        runs, size = [each.places for each in self._exits], self._size
        if len(runs) > 1 or len(self._stops):
            counts = [self._counts(automaton, edges) for automaton, edges, _ in self._exits]
            # A place's sum is gathered in the first automaton that has it.
            for first, later in itertools.combinations(range(len(runs)), 2):
                common, found = _find(runs[later], runs[first])
                counts[first][found] += counts[later][common]
                counts[later][common] = 0
            runs = [run[count > 0] for run, count in zip(runs, counts, strict=True)]
        runs.append((self._ends > 0).nonzero()[0] * size + self._end)
        runs += [np.arange(beam * size, (beam + 1) * size) for beam in self._is_free.nonzero()[0].tolist()]
        places = np.concatenate(runs)
        places += rows.start * size
        edits.keep_only(rows, places)


def _places(runs: list[np.ndarray], starts: list[int]) -> np.ndarray:
    return np.concatenate(runs) + np.array(starts).repeat(list(map(len, runs)))


def _find(wanted: np.ndarray, ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices, in each, of the values that both hold."""
    at = ascending.searchsorted(wanted)
    found = (ascending.take(at, mode="clip") == wanted).nonzero()[0] if len(ascending) else at[:0]
    return found, at[found]


def _positive(keys: list[np.ndarray], counts: list[np.ndarray]) -> np.ndarray:
    """The distinct keys whose counts sum to more than 0."""
    distinct, groups = np.unique(np.concatenate(keys), return_inverse=True)
    return distinct[np.bincount(groups, np.concatenate(counts)) > 0]
