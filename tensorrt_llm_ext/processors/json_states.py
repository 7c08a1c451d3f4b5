"""Tells which texts leave a JSON schema in the same state, so that they can share a mask.

A state is the text without what the schema can't tell apart: white space, the content of free strings and
numbers, and values that are complete. The masks are still the library's. Under a keyword that is not listed
here, a value is kept as it is until it ends.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable
from typing import NamedTuple

from . import schemas
from .libraries import SCHEMAS, Library, Syntax

#: This runs in the engine's loop, so a state that is more work is left to the library alone.
_LONGEST, _DEEPEST, _MOST_WORK = 2000, 32, 400
#: Parsed, a schema can take 25 times its size.
_LONGEST_SCHEMA = 100_000
_KEPT_MOVES, _KEPT_PLACES = 1024, 256

_LENGTHS = {"minLength", "maxLength"}
_FOLLOWED = _LENGTHS | {
    *("type", "properties", "additionalProperties", "required", "minProperties", "maxProperties"),
    *("items", "prefixItems", "minItems", "maxItems", "anyOf", "oneOf", "allOf", "$ref"),
    *("$defs", "definitions", "$schema", "$comment", "title", "description", "default", "examples"),
    *("discriminator", schemas.STRICT),
}
_SCALARS = ("string", "integer", "number", "boolean", "null")
#: A longer path could lead into a part that has an `$id`, and so references of its own.
_REFERENCE = re.compile(r"#(?:/(\$defs|definitions)/([\w.-]{1,200}))?")

#: Only one that is known to be over.
_LEXEME = re.compile(rb'\s*([][{}:,]|"[^"\\]*(?:\\.[^"\\]*)*"|[^][{}:,"\s]+(?=[][{}:,\s]))', re.S)
_CHARACTERS = rb"[ !#-\[\]-~]+|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
_COUNTED, _FREE = re.compile(rb'"(?:%b)*' % _CHARACTERS), re.compile(rb'"(?:%b|\\["\\nrt])*' % _CHARACTERS)
_DIGITS = re.compile(rb"[1-9]\d*")
_CONTINUATIONS = bytes(range(0x80, 0xC0))


class State(NamedTuple):
    #: What counts of the whole text, and then of each object or array that is open. A NUL precedes a key.
    frames: tuple[bytes, ...]
    #: The lexeme that is under way.
    rest: bytes


class _Place(NamedTuple):
    """Where a value stands."""

    #: All that may describe it. None if they are not understood.
    nodes: list[schemas.Node] | None = None
    #: Whether what it holds may choose among options, and so bear on what follows.
    remembers: bool = True
    counts: bool = False
    #: What it took to get here from the root.
    work: int = 0

    def blurred(self, lexeme: bytes) -> bytes:
        if self.nodes is None:
            return lexeme
        if not (plain := (_COUNTED if self.counts else _FREE).match(lexeme)):
            return _DIGITS.sub(b"1", lexeme)
        length = len(plain[0].translate(None, _CONTINUATIONS)) - 1 if self.counts else 0
        return b'"' + b"a" * length + lexeme[plain.end() :]


class JsonStates:
    def __init__(self, schema: object, library: Library) -> None:
        self._is_xgrammar = library == "xgrammar"
        #: Kept masks outlive it, so they don't name it by itself.
        self._name, self._root = object(), schema
        self._place = functools.lru_cache(_KEPT_PLACES)(self._next_place)
        self.after = functools.lru_cache(_KEPT_MOVES)(self._after)
        # An unknown keyword at the root may set the white space.
        self.start = None if self._place((b"",)).nodes is None else State((b"",), b"")

    def key(self, state: State) -> Hashable:
        return self._name, state

    def _after(self, state: State, piece: bytes) -> State | None:
        frames, text, position = state.frames, state.rest + piece, 0
        while found := _LEXEME.match(text, position):
            position, lexeme = found.end(), found[1]
            if lexeme in b"[{":
                # Not all of xgrammar's options allow white space, so that too would choose among them.
                if len(frames) >= _DEEPEST or (self._is_xgrammar and self._place(frames).remembers):
                    return None
                frames = (*frames, lexeme)
                continue
            if lexeme in b"]}" and len(frames) > 1:
                frames, lexeme = frames[:-1], frames[-1] + lexeme
            elif lexeme not in b":,":
                lexeme = self._place(frames).blurred(lexeme)
            if lexeme not in b":," and len(frames) > 1:
                if frames[-1].startswith(b"{") and not frames[-1].endswith(b":"):
                    lexeme = b"\0" + lexeme
                elif not self._place(frames[:-1]).remembers:
                    lexeme = b"0"
            frames = (*frames[:-1], frames[-1] + lexeme)
        rest = text[position:]
        rest = b" " if rest.isspace() else self._place(frames).blurred(rest.lstrip())
        return State(frames, rest) if len(rest) + sum(map(len, frames)) <= _LONGEST else None

    def _next_place(self, frames: tuple[bytes, ...]) -> _Place:
        if len(frames) == 1:
            return self._described_by([self._root], _Place(remembers=False))
        outer, frame = self._place(frames[:-1]), frames[-1]
        nodes = outer.nodes
        if nodes is not None and frame.startswith(b"["):
            return self._described_by([n.get(w) for n in nodes for w in ("items", "prefixItems")], outer)
        key = frame.rpartition(b"\0")[2].decode(errors="replace")
        if nodes is None or not key.endswith(":") or "\\" in key:
            return _Place()
        own = [_member(node.get("properties"), key[1:-2]) for node in nodes]
        return self._described_by([*own, *(node.get("additionalProperties") for node in nodes)], outer)

    def _described_by(self, pending: list[object], outer: _Place) -> _Place:
        found: dict[int, schemas.Node] = {}
        work = outer.work
        while pending:
            if (work := work + 1) > _MOST_WORK:
                return _Place()
            if isinstance(node := pending.pop(), list):
                pending += node[:_MOST_WORK]
            elif isinstance(node, dict) and id(node) not in found:
                found[id(node)] = node
                if not node.keys() <= _FOLLOWED:
                    return _Place()
                if "$ref" in node:
                    if (target := self._target(str(node["$ref"]))) is None:
                        return _Place()
                    pending.append(target)
                pending += [node[word] for word in ("anyOf", "oneOf", "allOf") if word in node]
        nodes = [*found.values()]
        remembers = outer.remembers or any(map(self._has_options, nodes))
        return _Place(nodes, remembers, any(_LENGTHS & node.keys() for node in nodes), work)

    def _target(self, reference: str) -> object:
        if not (path := _REFERENCE.fullmatch(reference)):
            return None
        return _member(_member(self._root, path[1]), path[2]) if path[1] else self._root

    def _has_options(self, node: schemas.Node) -> bool:
        """Whether one object or array may be read in two ways."""
        # xgrammar may take a listed key for one of the others, which come last.
        if (
            self._is_xgrammar
            and "properties" in node
            and node.get("additionalProperties", False) is not False
        ):
            return True
        unions = [node[word] for word in ("anyOf", "oneOf") if isinstance(node.get(word), list)]
        return any(sum(map(_may_hold_values, options)) > 1 for options in unions)


def json_states(syntax: Syntax, text: str, library: Library) -> JsonStates | None:
    if len(text) > _LONGEST_SCHEMA:
        return None
    if library == "xgrammar":
        # In its own grammar for any JSON, the mask after a value depends on the kind of value.
        is_followed = syntax in SCHEMAS and not _xgrammar_may_break_json(text)
    else:
        is_followed = syntax in (*SCHEMAS, "any json")
    return JsonStates(schemas.parsed(text), library) if is_followed else None


def _xgrammar_may_break_json(text: str) -> bool:
    """It puts a pattern or a property's name between quotes as it is, though that may hold one, and it takes
    the point in a number's bound for any character."""
    return bool(re.search(r'"pattern|"format"|\\[^n]', text)) or ('"number"' in text and 'imum"' in text)


def _member(node: object, name: str) -> object:
    return node.get(name) if isinstance(node, dict) else None


def _may_hold_values(schema: object) -> bool:
    return _member(schema, "type") not in _SCALARS
