"""Tells which texts leave a pattern in the same state, so that they can share a mask. llguidance doesn't say.

A state is the set of ways in which the pattern may go on (Antimirov's partial derivatives). The masks are
still llguidance's. Only syntax that Python and Rust read alike is followed; anything else gives no state.
"""

from __future__ import annotations

import codecs
import functools
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

#: This runs in the engine's loop, so a pattern or a state that is more work is left to llguidance alone.
_LONGEST_PATTERN = 2000
_MOST_WORK = 400
_DEEPEST = 20
_KEPT_MOVES = 4096

_ESCAPE = r"\\[dDwWsSnrt!-/:;=?@\[-`{-~ ]"
_LEXEME = re.compile(
    rf"(?P<set>[^][\\(){{}}|?*+^$]|{_ESCAPE}|\[\^?(?:(?!--|&&|~~|\|\|)[^][\\]|{_ESCAPE})+\])"
    r"|(?P<repeat>[?*+]|\{(?P<least>[0-9]{1,9})(?P<comma>,(?P<most>[0-9]{1,9})?)?\})(?![?*+{])"
    r"|\(\?:|\((?!\?)|[)|]"
)
_UNICODE_CLASS = re.compile(r"\\[dDwWsS]")
_ASCII = re.compile(r"[\t-\r -~]")  # where the two agree on those classes


@dataclass(eq=False)
class _Group:
    options: list[list[_Part]]


class _Part(NamedTuple):
    body: re.Pattern[str] | _Group
    least: int = 1
    most: float = 1


class State(NamedTuple):
    #: What may yet have to match. Each starts with a set of characters, or is empty.
    ways: frozenset[tuple[_Part, ...]]
    #: The start of a character that a token has split.
    unfinished: bytes = b""


class RegexStates:
    def __init__(self, pattern: str, longest_token: int) -> None:
        self._sets: set[re.Pattern[str]] = set()
        root = _parse(pattern, self._sets) if len(pattern) <= _LONGEST_PATTERN else None
        ways = root and _unfolded([(_Part(root),)])
        self.start = State(ways) if ways else None
        self._only_ascii = bool(_UNICODE_CLASS.search(pattern))
        self.after = functools.lru_cache(_KEPT_MOVES)(self._after)
        self._horizon = longest_token + 1
        self.key = functools.lru_cache(_KEPT_MOVES)(self._key)
        self._step = functools.lru_cache(_KEPT_MOVES)(_step)
        #: Characters that the same sets hold lead to the same state, so the first one seen stands for all.
        self._firsts: dict[tuple[bool, ...], str] = {}
        self._first_like = functools.lru_cache(_KEPT_MOVES)(self._like)

    def _like(self, character: str) -> str | None:
        if self._only_ascii and not _ASCII.match(character):
            return None
        return self._firsts.setdefault(tuple(not each.match(character) for each in self._sets), character)

    def _key(self, state: State) -> Hashable:
        """Equal for states with the same mask: counts that no one token can reach make no difference."""
        far = self._horizon
        ways = (tuple((body, min(low, far), min(high, far)) for body, low, high in way) for way in state.ways)
        return self, frozenset(ways), state.unfinished

    def _after(self, state: State, piece: bytes) -> State | None:
        data = state.unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        ways: frozenset[tuple[_Part, ...]] | None = state.ways
        for character in map(self._first_like, text):
            if not (ways and character):
                return None
            ways = self._step(ways, character)
        return State(ways, data[used:]) if ways else None


def _parse(pattern: str, sets: set[re.Pattern[str]]) -> _Group | None:
    """The pattern is one that llguidance has compiled. Its sets of characters are added to `sets`."""
    groups, position = [_Group([[]])], int(pattern.startswith("^"))
    while pattern[position:] not in ("", "$"):
        if not (lexeme := _LEXEME.match(pattern, position)) or len(groups) > _DEEPEST:
            return None
        position, text, parts = lexeme.end(), lexeme[0], groups[-1].options[-1]
        if lexeme["set"]:
            try:
                sets.add(characters := re.compile(text))
            except re.error:
                return None
            parts.append(_Part(characters))
        elif lexeme["repeat"]:
            if not parts:
                return None
            least = int(lexeme["least"] or text == "+")
            most = int(lexeme["most"]) if lexeme["most"] else math.inf if lexeme["comma"] else least
            parts[-1] = _Part(parts[-1].body, least, {"?": 1, "*": math.inf, "+": math.inf}.get(text, most))
        elif text == "|":
            groups[-1].options.append([])
        elif text == ")":
            groups.pop()
        else:
            groups.append(inner := _Group([[]]))
            parts.append(_Part(inner))
    return groups[0]


def _step(ways: frozenset[tuple[_Part, ...]], character: str) -> frozenset[tuple[_Part, ...]] | None:
    return _unfolded(
        [
            _once_less(way)
            for way in ways
            if way and isinstance(body := way[0].body, re.Pattern) and body.match(character)
        ]
    )


def _once_less(way: tuple[_Part, ...]) -> tuple[_Part, ...]:
    body, least, most = way[0]
    return (_Part(body, max(0, least - 1), most - 1), *way[1:]) if most > 1 else way[1:]


def _unfolded(pending: list[tuple[_Part, ...]]) -> frozenset[tuple[_Part, ...]] | None:
    """Opens the groups and skips the optional parts that each way starts with. None if that is too costly."""
    seen, ways, work = set(), set(), 0
    while pending:
        if (way := pending.pop()) in seen:
            continue
        seen.add(way)
        if (work := work + 1 + len(way) // 16) > _MOST_WORK:
            return None
        if way and way[0].least == 0:
            pending.append(way[1:])
        if way and way[0].most == 0:
            continue
        if way and isinstance(group := way[0].body, _Group):
            pending += [(*option, *_once_less(way)) for option in group.options]
        else:
            ways.add(way)
    return frozenset(ways)
