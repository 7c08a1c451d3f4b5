"""Rewrites what the libraries get wrong in a JSON schema, and finds the keywords that they don't enforce."""

from __future__ import annotations

import json
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .libraries import Library

Node = dict[str, Any]

#: At a schema's root: refuse it unless every keyword is enforced.
STRICT = "x-strict"

_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties"}
_HOLD_SCHEMAS = {
    *("anyOf", "oneOf", "allOf", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
}
_METACHARACTER = r"[][\\.^$|?*+(){}]"
_WORD = rf"(?:(?!{_METACHARACTER}).|\\\W)+"
_LIST_OF_WORDS = re.compile(rf"\^(?:({_WORD})|\((?:\?:)?({_WORD}(?:\|{_WORD})*)\))\$")
_XGRAMMAR_IGNORES = {
    *("not", "if", "oneOf", "dependencies", "dependentRequired", "dependentSchemas"),
    *("uniqueItems", "contains", "multipleOf"),
}
_XGRAMMAR_FORMATS = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
}
#: xgrammar follows only the first of these that a schema has, and then drops these others.
_XGRAMMAR_FOLLOWS = ("$ref", "anyOf", "oneOf", "allOf", "patternProperties", "propertyNames")
_XGRAMMAR_DROPS = {"properties", "required", "items", "anyOf", "allOf"}


def is_strict(text: str) -> bool:
    schema = parsed(text)
    return isinstance(schema, dict) and schema.get(STRICT) is True


def parsed(text: str) -> object:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("the JSON schema is nested deeper than Python's recursion limit") from None
    except ValueError as error:
        raise ValueError(f"the JSON schema is not valid JSON: {error}") from None


def rewritten(text: str, library: Library) -> str:
    """A schema that means the same."""
    if not re.search(r'"(patternProperties|propertyNames|uuid\d)"', text):
        return text
    schema = parsed(text)
    for _, node in _walk(schema):
        if library == "llguidance":
            _list_property_names(node, schema)
        _fold_used_up_patterns(node)
        if node.get("format") in ("uuid1", "uuid3", "uuid4", "uuid5") and "pattern" not in node:  # Pydantic's
            digit, version = "[0-9a-fA-F]", node.pop("format")[-1]
            node["pattern"] = (
                f"^{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-[89abAB]{digit}{{3}}-{digit}{{12}}$"
            )
    return json.dumps(schema)


def unenforced(text: str, library: Library, warnings: Sequence[str]) -> list[str]:
    """The paths of those keywords. llguidance names them in its warnings, and xgrammar keeps silent."""
    if library == "llguidance" and not warnings:
        return []
    said = "\n".join(warnings)
    formats = set(re.findall(r"^Unknown format: (.*?)(?: \(\d+ times\))?$", said, re.MULTILINE))
    keywords = {
        word for keys in re.findall(r"Unimplemented keys: (\[.*\])", said) for word in json.loads(keys)
    }
    keywords.update(word for word in ("oneOf", "patternProperties") if word in said)
    keywords.update(("minProperties", "maxProperties") if "min/maxProperties" in said else ())
    paths = []
    for path, node in _walk(parsed(text)):
        if library == "xgrammar":
            found = _ignored_by_xgrammar(node)
        else:
            found = keywords | ({"format"} if str(node.get("format")) in formats else set())
        paths += [
            f"{path}/{word}"
            for word in node
            if word in found and (word, node[word]) != ("uniqueItems", False)
        ]
    # A keyword behind a reference that `_walk` can't follow has no path.
    is_unique = re.search(r'"uniqueItems"\s*:\s*true', text)
    return paths or [w for w in warnings if is_unique or not re.search(r'\["uniqueItems"\]', w)]


def _ignored_by_xgrammar(node: Node) -> set[str]:
    ignored = set(_XGRAMMAR_IGNORES)
    if isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1:
        ignored.add("allOf")
    if str(node.get("format")) not in _XGRAMMAR_FORMATS:
        ignored.add("format")
    elif "pattern" in node:
        ignored.add("pattern")
    if "pattern" in node or "format" not in ignored:
        ignored.update(("minLength", "maxLength"))
    if followed := next((word for word in _XGRAMMAR_FOLLOWS if word in node), None):
        ignored.update(_XGRAMMAR_DROPS - {followed})
    if not _required(node) <= _named(node, "properties").keys():
        ignored.add("required")
    return ignored


def _walk(schema: object) -> Iterator[tuple[str, Node]]:
    """Every schema that it uses, with its path. Changes that the caller makes to one are followed."""
    pending, seen = [("#", schema)], set()
    while pending:
        path, node = pending.pop()
        children: list[tuple[str, object]] = []
        if isinstance(node, list):
            children = [(f"{path}/{index}", child) for index, child in enumerate(node)]
        elif isinstance(node, dict) and path not in seen:
            seen.add(path)
            yield path, node
            for word, child in node.items():
                if word in _HOLD_NAMED_SCHEMAS:
                    children += [(f"{path}/{word}/{name}", one) for name, one in _named(node, word).items()]
                elif word in _HOLD_SCHEMAS:
                    children.append((f"{path}/{word}", child))
                elif word == "$ref" and str(child) not in seen:
                    children.append((str(child), _target(child, schema)))
        pending += reversed(children)


def _target(reference: object, root: object) -> Node:
    """Empty unless the reference is a path through the root's objects."""
    origin, *steps = urllib.parse.unquote(str(reference)).split("/")
    node = root if origin == "#" and isinstance(root, dict) else {}
    for step in steps:
        node = _named(node, step.replace("~1", "/").replace("~0", "~"))
    return node


def _named(node: Node, keyword: str) -> Node:
    return node[keyword] if isinstance(node.get(keyword), dict) else {}


def _required(node: Node) -> set[str]:
    return set(map(str, node["required"])) if isinstance(node.get("required"), list) else set()


def _list_property_names(node: Node, root: object) -> None:
    """Keys from an enum, which llguidance would ignore, become a pattern."""
    names = _named(node, "propertyNames")
    if "$ref" in names:
        names = _target(names["$ref"], root)
    words = names.get("enum")
    if isinstance(words, list) and words and not node.keys() & {"properties", "patternProperties"}:
        pattern = "|".join(re.sub(_METACHARACTER, r"\\\g<0>", str(word)) for word in words)
        node["patternProperties"] = {f"^({pattern})$": node.get("additionalProperties", True)}
        node["additionalProperties"] = False
        del node["propertyNames"]


def _fold_used_up_patterns(node: Node) -> None:
    """A pattern that matches only keys that the object lists anyway joins their schemas.

    Otherwise llguidance allows a comma that no key can follow, and xgrammar forgets the list.
    """
    patterns, listed = _named(node, "patternProperties"), _required(node) | _named(node, "properties").keys()
    for pattern in list(patterns):
        if match := _LIST_OF_WORDS.fullmatch(pattern):
            words = [re.sub(r"\\(.)", r"\1", word) for word in re.findall(_WORD, match[1] or match[2])]
            if listed.issuperset(words):
                properties, extra = _named(node, "properties"), patterns.pop(pattern)
                node["properties"] = properties | {w: _both(properties.get(w, True), extra) for w in words}
                if not patterns:
                    del node["patternProperties"]


def _both(first: object, second: object) -> object:
    if first is True or second is True:
        return second if first is True else first
    # xgrammar ignores `allOf`, so keywords that don't bear on each other go side by side.
    if isinstance(first, dict) and isinstance(second, dict):
        clash = any(first[word] != second[word] for word in first.keys() & second.keys())
        if not clash and not (first.keys() | second.keys()) & {"additionalProperties", "items", "$ref"}:
            return first | second
    return {"allOf": [first, second]}
