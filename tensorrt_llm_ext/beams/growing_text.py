"""The text of a stream, at a cost that does not grow with its length."""

from __future__ import annotations

from collections.abc import Callable

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class GrowingText:
    def __init__(self) -> None:
        self._text = ""
        #: The last tokens that are in the text. They are decoded again, since a space depends on them.
        self._start = self._end = 0
        #: How many tokens there were, and the whole characters of those after `_end`.
        self._length, self._tail = 0, ""

    def of(self, token_ids: list[int], decode: Callable[[list[int]], str]) -> str:
        """`token_ids` start with those of the last call. A character that lacks some bytes is left out."""
        if len(token_ids) > self._length:
            known = decode(token_ids[self._start : self._end])
            new, self._length = decode(token_ids[self._start :])[len(known) :], len(token_ids)
            self._tail = new.rstrip(_UNFINISHED)
            if new and new == self._tail:
                self._text, self._tail = self._text + new, ""
                self._start, self._end = self._end, self._length
        return self._text + self._tail
