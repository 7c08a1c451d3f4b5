"""The built-in processor for retrieval: `Choice`."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .automata import walking
from .catalogue import Catalogue
from .rule import Context, Recipe, Rule, Scores
from .sharing import Reference
from .token_ids import encode, texts_and_sequences


class _Change(NamedTuple):
    texts: list[str]
    sequences: list[list[int]]
    #: 1 adds them and -1 removes them.
    sign: int
    before: Any  # the previous `_Change`, or None


class Choice(Recipe):
    """Answers with exactly one of these strings or token sequences, then the end token.

    With `renormalize=False`, beams are ranked by the model's own probability of each entry.
    It never changes: `without` and `including` return a new one, which shares its trie.
    """

    can_finish = True

    def __init__(self, choices: Iterable[str | Sequence[int]], *, renormalize: bool = True) -> None:
        self.scores = Scores.LOGITS if renormalize else Scores.FINAL_LOG_PROBS
        self.catalogue = Catalogue()
        #: What `catalogue` lacks for want of a tokenizer: every change from the first that holds text.
        self._waiting: _Change | None = None
        #: Until it is tokenized, the one that it was made from, which may have done most of that work.
        self._parent: Choice | None = None
        self._last_tokenized: tuple[object, Choice] | None = None
        self._change(choices, 1)
        if not (self._waiting or self.catalogue.size):
            raise ValueError("Choice needs at least one entry")

    def without(self, entries: Iterable[str | Sequence[int]]) -> Choice:
        """The same but for these, at a cost in line with them. One that it doesn't hold is skipped."""
        return self._heir()._change(entries, -1)

    def including(self, entries: Iterable[str | Sequence[int]]) -> Choice:
        """The same with these too, at a cost in line with them."""
        return self._heir()._change(entries, 1)

    def _heir(self) -> Choice:
        heir = copy.copy(self)
        heir._parent = self if self._waiting else None
        return heir

    def _change(self, entries: Iterable[str | Sequence[int]], sign: int) -> Choice:
        texts, sequences = texts_and_sequences(entries, "Choice's entries")
        if texts or self._waiting:
            self._waiting = _Change(texts, sequences, sign, self._waiting)
        else:
            self.catalogue = self.catalogue.changed(sequences, sign)
        return self

    def tokenized(self, tokenizer: Any, if_empty: str = "") -> Choice:
        done = self._with_tokens(tokenizer) if self._waiting else self
        if not done.catalogue.size:
            raise ValueError(
                if_empty or "Choice needs at least one entry, and `without` has removed them all"
            )
        return done

    def _with_tokens(self, tokenizer: object) -> Choice:
        """Starts from the nearest ancestor that is tokenized, and leaves its result with each later one."""
        lineage, catalogue, applied = [], self.catalogue, None
        choice: Choice | None = self
        while choice is not None:
            if (last := choice._last_tokenized) and last[0] is tokenizer:
                done = last[1]
                catalogue, applied = done.catalogue, choice._waiting
                break
            lineage.append(choice)
            choice = choice._parent
        for choice in reversed(lineage):
            for texts, sequences, sign, _ in _since(applied, choice._waiting):
                spelled = encode(tokenizer, texts, "Choice") if texts else []
                catalogue = catalogue.changed(sequences + spelled, sign)
            done, applied = copy.copy(choice), choice._waiting
            done.catalogue, done._waiting = catalogue, None
            choice._last_tokenized, choice._parent = (tokenizer, done), None
        return done

    def by_reference(self) -> Choice:
        """Of one that is tokenized. See `Catalogue.by_reference`."""
        twin = copy.copy(self)
        twin.catalogue = self.catalogue.by_reference()
        return twin

    @property
    def references(self) -> Sequence[Reference[Any]]:
        return self.catalogue.references

    def __copy__(self) -> Choice:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _parent=None, _last_tokenized=None)
        return twin

    def __getstate__(self) -> dict[str, object]:
        # Oldest first and ahead of `_waiting`, or pickle would recurse once per change.
        return {"_changes": _since(None, self._waiting)} | vars(copy.copy(self))

    def __setstate__(self, state: dict[str, object]) -> None:
        del state["_changes"]
        vars(self).update(state)

    def bind(self, context: Context) -> Rule:
        assert not self._waiting, "plans hold tokenized recipes"
        return walking(self.catalogue.layers, context)


def _since(applied: _Change | None, newest: _Change | None) -> list[_Change]:
    """Oldest first."""
    changes = []
    while newest is not None and newest is not applied:
        changes.append(newest)
        newest = newest.before
    return changes[::-1]
