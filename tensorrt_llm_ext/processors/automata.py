"""Built-in processors that walk a table of token transitions: `StateMachine` and `Choice`."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .edits import Edits
from .rule import Context, Move, Recipe, Rule, RuleError, Scores
from .token_ids import as_ids, as_list, check_in_vocabulary, encode, end_id

#: The state after the end token, which only `ignore_eos` reaches. It constrains nothing.
_ENDED = -1


class Automaton:
    """State s has the edges `offsets[s]:offsets[s + 1]`, sorted by token. State 0 is the start."""

    def __init__(self, offsets: Any, tokens: Any, targets: Any, accepting: Any, digest: bytes = b"") -> None:
        self.offsets = np.asarray(offsets, dtype=np.int32)  # [states + 1]
        self.tokens = np.asarray(tokens, dtype=np.int32)  # [edges]
        self.targets = np.asarray(targets, dtype=np.int32)  # [edges]
        self.accepting = np.asarray(accepting, dtype=bool)  # [states]
        self.highest_token = int(self.tokens.max(initial=0))
        self._arrays = (self.offsets, self.tokens, self.targets, self.accepting)
        self._digest = digest or hashlib.sha256(b"".join(array.tobytes() for array in self._arrays)).digest()
        #: The last answer of `stopping_at`; None stands for this automaton itself.
        self._last_cut: tuple[tuple[int, ...], Automaton | None] = ((), None)

    def stopping_at(self, ending_ids: tuple[int, ...]) -> Automaton:
        """Without the edges on which one of these tokens would end the answer before it is complete."""
        known, cut = self._last_cut
        if known != ending_ids:
            edges = np.flatnonzero(np.isin(self.tokens, ending_ids))
            early = edges[~self.accepting[self.targets[edges]]]
            cut = None
            if len(early):
                offsets = self.offsets - np.searchsorted(early, self.offsets)
                tokens, targets = np.delete(self.tokens, early), np.delete(self.targets, early)
                cut = Automaton(offsets, tokens, targets, self.accepting)
            self._last_cut = (ending_ids, cut)
        return cut or self

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_automaton, (self._digest, self._arrays)


_received: weakref.WeakValueDictionary[bytes, Automaton] = weakref.WeakValueDictionary()


def _shared_automaton(digest: bytes, arrays: tuple[Any, Any, Any, Any]) -> Automaton:
    """Every request brings its own copy of a catalogue to a worker, which keeps one."""
    if (automaton := _received.get(digest)) is None:
        automaton = _received[digest] = Automaton(*arrays, digest)
    return automaton


class StateMachine(Recipe):
    """Follows `{state: {token id: next state}}` from `start`, by default the table's first state.

    The answer may end in the states of `accept`, by default those that have no transitions.
    """

    def __init__(
        self,
        transitions: Mapping[Hashable, Mapping[int, Hashable]],
        start: Hashable | None = None,
        accept: Iterable[Hashable] | None = None,
    ) -> None:
        if not isinstance(transitions, Mapping) or not all(
            isinstance(e, Mapping) for e in transitions.values()
        ):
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
        self._automaton = Automaton(
            np.cumsum([0, *counts]), tokens[order], targets[order], [state in accepted for state in numbers]
        )

    def bind(self, context: Context) -> Rule:
        return _Walking(self._automaton, context)


class Choice(Recipe):
    """Answers with exactly one of these strings or token sequences, then the end token.

    With `renormalize=False`, beams are ranked by the model's own probability of each entry.
    """

    def __init__(self, choices: Iterable[str | Sequence[int]], *, renormalize: bool = True) -> None:
        entries = as_list(choices, "Choice's entries")
        if not entries:
            raise ValueError("Choice needs at least one entry")
        self.scores = Scores.LOGITS if renormalize else Scores.FINAL_LOG_PROBS
        self._texts = [entry for entry in entries if isinstance(entry, str)]
        sequences = [
            as_list(entry, "each of Choice's entries") for entry in entries if not isinstance(entry, str)
        ]
        # Token sequences wait for the texts, if there are any, to make one trie with them.
        self._sequences = sequences if self._texts else []
        self._trie = None if self._texts else _trie(sequences)
        self._last_tokenized: tuple[Any, Choice] | None = None

    def tokenized(self, tokenizer: Any) -> Recipe:
        if not self._texts:
            return self
        last = self._last_tokenized
        if last is None or last[0] is not tokenizer:
            sequences = self._sequences + encode(tokenizer, self._texts, "Choice")
            last = self._last_tokenized = (
                tokenizer,
                Choice(sequences, renormalize=self.scores is Scores.LOGITS),
            )
        return last[1]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last_tokenized": None}

    def bind(self, context: Context) -> Rule:
        assert self._trie is not None, "plans hold tokenized recipes"
        return _Walking(self._trie, context)


def _trie(sequences: list[list[int]]) -> Automaton:
    """Built a level at a time, with states numbered in that order: edge e then leads to state e + 1."""
    flat = as_ids(itertools.chain.from_iterable(sequences), "Choice's entries")
    lengths = np.array([len(sequence) for sequence in sequences])
    starts = np.cumsum(lengths) - lengths
    states = np.zeros(len(sequences), dtype=np.int64)  # where each entry has got to
    unfinished = np.arange(len(sequences))
    edges = [np.zeros(0, dtype=np.int64)]  # per level: source state << 32 | token
    state_count = 1
    for depth in range(lengths.max()):
        unfinished = unfinished[lengths[unfinished] > depth]
        level, taken = np.unique(
            states[unfinished] << 32 | flat[starts[unfinished] + depth], return_inverse=True
        )
        states[unfinished] = state_count + taken
        state_count += len(level)
        edges.append(level)
    joined = np.concatenate(edges)
    accepting = np.zeros(state_count, dtype=bool)
    accepting[states] = True
    offsets = np.searchsorted(joined >> 32, np.arange(state_count + 1))
    return Automaton(offsets, joined & 0xFFFFFFFF, np.arange(1, state_count), accepting)


class _Walking(Rule):
    def __init__(self, automaton: Automaton, context: Context) -> None:
        check_in_vocabulary(automaton.highest_token, context)
        self._automaton = automaton = automaton.stopping_at(context.ending_ids)
        self._end = np.array([end_id(context)] if automaton.accepting.any() else [], dtype=np.int64)
        # Indexing a memoryview gives plain integers, several times faster than NumPy's scalars.
        self._offsets, self._tokens = automaton.offsets.data, automaton.tokens.data
        self._states = [0]
        self.most_banned = context.vocab_size - 1

    def advance(self, move: Move) -> None:
        states = self._states
        self._states = [
            self._after(states[source], token)
            for token, source in zip(move.tokens, move.sources, strict=True)
        ]

    def _after(self, state: int, token: int) -> int:
        if state == _ENDED:
            return _ENDED
        stop = self._offsets[state + 1]
        edge = bisect.bisect_left(self._tokens, token, self._offsets[state], stop)
        if edge < stop and self._tokens[edge] == token:
            return self._automaton.targets.item(edge)
        if self._automaton.accepting[state] and token == self._end[0]:
            return _ENDED
        raise RuleError(f"token {token} was generated against it: a later processor lifted its ban")

    def edit(self, edits: Edits, rows: range) -> None:
        automaton, offsets = self._automaton, self._offsets
        parts: list[np.ndarray] = []
        starts = []  # per part, its row's first place
        for row, state in zip(rows, self._states, strict=True):
            if state == _ENDED:
                parts.append(np.arange(edits.vocab_size))
            else:
                parts.append(automaton.tokens[offsets[state] : offsets[state + 1]])
                if automaton.accepting[state]:
                    parts.append(self._end)
                    starts.append(row * edits.vocab_size)
            starts.append(row * edits.vocab_size)
        places = np.concatenate(parts) + np.array(starts).repeat([len(part) for part in parts])
        if not len(places):
            self.most_banned = edits.vocab_size
        edits.keep_only(rows, places)
