"""The built-in processor for hot words: `Boost`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..transfer import upload
from .automata import Automaton, follow
from .catalogue import Entries, trie
from .edits import Edits
from .rule import Context, Move, Recipe, Rule, Scores
from .token_ids import check_in_vocabulary, encode, in_vocabulary, texts_and_sequences

#: A step costs a beam as much as the phrases that it is in the middle of, which is at most their length.
_MAX_PHRASE_TOKENS = 64
#: A larger one would round the model's scores away in float32, and taking it back would not restore them.
_MAX_BONUS = 1000


class Boost(Recipe):
    """Adds `bonus` to the score of each token of these phrases, strings or token sequences, in the answer.

    The bonus comes token by token, so that a beam survives to the phrase's end. It is taken back from a beam
    that leaves the phrase unfinished.
    """

    scores = Scores.FINAL_LOG_PROBS

    def __init__(self, phrases: Iterable[str | Sequence[int]], bonus: float = 1.0) -> None:
        if not (isinstance(bonus, (int, float, np.number)) and abs(float(bonus)) <= _MAX_BONUS):
            raise ValueError(
                f"Boost's bonus must be a number from {-_MAX_BONUS} to {_MAX_BONUS}, got {bonus!r}"
            )
        self._bonus = float(bonus)
        self._texts, sequences = texts_and_sequences(phrases, "Boost's phrases")
        self._sequences = sequences if self._texts else []
        if wrong := [len(each) for each in sequences if not 0 < len(each) <= _MAX_PHRASE_TOKENS]:
            raise ValueError(f"a phrase of Boost must have 1 to {_MAX_PHRASE_TOKENS} tokens, got {wrong[0]}")
        self._trie = trie(Entries.of(sequences))
        self._last_tokenized: tuple[object, Boost] | None = None

    def tokenized(self, tokenizer: Any) -> Boost:
        if not self._texts:
            return self
        last = self._last_tokenized
        if last is None or last[0] is not tokenizer:
            sequences = self._sequences + encode(tokenizer, self._texts, "Boost")
            last = self._last_tokenized = (tokenizer, Boost(sequences, self._bonus))
        return last[1]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_last_tokenized": None}

    def bind(self, context: Context) -> Rule:
        check_in_vocabulary(self._trie.alphabet.max(initial=0), context)
        return _Boosting(self._trie, self._bonus, context)


class _Match(NamedTuple):
    """The start of a phrase at the end of a beam."""

    state: int
    #: Its tokens since a phrase with the same start last ended. Only a phrase's end earns these.
    unearned: int


class _Boosting(Rule):
    """A beam's score holds a bonus for each token that it has earned, and as an advance one for each unearned
    token of the match that has the most. A token's bonus is the change in that sum.
    """

    most_banned = 0

    def __init__(self, phrases: Automaton, bonus: float, context: Context) -> None:
        self._trie, self._bonus = phrases, np.float32(bonus)
        self._matches: list[list[_Match]] = [[]]
        self._steps_left = context._max_tokens or np.inf
        self._ends_text = np.zeros(context.vocab_size, dtype=bool)
        self._ends_text[in_vocabulary(context.ending_ids, context)] = True
        #: [vocab]: the tokens that are a whole phrase, and those that begin a longer one.
        self._whole, self._begins = np.zeros((2, context.vocab_size), dtype=np.int8)
        edges = phrases.edges(0)
        self._whole[phrases.tokens[edges]] = phrases.ends_after(edges)
        self._begins[phrases.tokens[edges]] = 1 - phrases.ends_after(edges)
        self._begins[self._ends_text] = 0
        self._device = context.device
        self._send_first_tokens()

    def _send_first_tokens(self) -> None:
        """What each token gets on a beam with no match. It is most of the edit, and stays on the device."""
        if self._steps_left <= 1:
            self._ends_text[:], self._begins[:] = True, 0
        self._first = upload((self._whole + self._begins) * self._bonus, self._device)

    def advance(self, move: Move) -> None:
        self._matches = [
            self._after(self._matches[source], token)
            for token, source in zip(move.tokens, move.sources, strict=True)
        ]
        self._steps_left -= 1
        if self._steps_left == 1:
            self._send_first_tokens()

    def _after(self, matches: list[_Match], token: int) -> list[_Match]:
        return [
            _Match(reached, 0 if self._trie.ends.item(reached) else unearned + 1)
            for state, unearned in (*matches, _Match(0, 0))
            for _, reached in follow([(self._trie, state)], token)
        ]

    def edit(self, edits: Edits, rows: range) -> None:
        scores = edits.view(rows).add_(self._first)
        advances = [max((match.unearned for match in matches), default=0) for matches in self._matches]
        if any(advances):
            scores.sub_(upload(np.array(advances, dtype=np.float32)[:, None] * self._bonus, self._device))
        runs = [
            (row * edits.vocab_size, match.unearned + 1, self._trie.edges(match.state))
            for row, matches in zip(rows, self._matches, strict=True)
            for match in matches
        ]
        if runs:
            self._go_on(edits, *zip(*runs, strict=True))

    def _go_on(
        self, edits: Edits, starts: Sequence[int], unearned: Sequence[int], edges: Sequence[slice]
    ) -> None:
        """Adds what the tokens that extend a match get beyond `_first`. Several matches may share one."""
        sizes = [each.stop - each.start for each in edges]
        tokens = np.concatenate([self._trie.tokens[each] for each in edges])
        completes = np.concatenate([self._trie.ends_after(each) for each in edges]) > 0
        counts = np.repeat(unearned, sizes)
        places, groups = np.unique(np.repeat(starts, sizes) + tokens, return_inverse=True)
        earned = np.bincount(groups, counts * completes)
        begins = self._begins[places % edits.vocab_size]
        advance = begins.astype(np.int64)
        np.maximum.at(advance, groups, counts * ~(completes | self._ends_text[tokens]))
        edits.add(places, (earned + advance - begins).astype(np.float32) * self._bonus)
