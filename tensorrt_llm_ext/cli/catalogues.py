"""Reads the catalogues that `serve` is given."""

from __future__ import annotations

import csv
import io
import json
import os
from pathlib import Path

from .files import _read_npy, _read_text, read_choices


def read_catalogue(source: str) -> list[str] | list[str | list[int]]:
    """The items in `FILE`, or in `FILE:FIELD` for a table or for JSON objects."""
    path, field = (source, "") if os.path.exists(source) or ":" not in source else source.rsplit(":", 1)
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        rows = _read_npy(path).tolist()
    elif suffix in (".csv", ".tsv"):
        rows = _read_table(path, field)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = _read_json(path, by_line=suffix != ".json")
    elif field:
        raise ValueError(f"{path} is read as one item a line, so it has no field {field!r}")
    else:
        return read_choices(path)
    if not isinstance(rows, list):
        raise ValueError(f"{path} must hold a list of items")
    items = [item for number, row in enumerate(rows, 1) if (item := _item(row, field, path, number))]
    if not items:
        raise ValueError(f"{path} holds no items")
    return items


def _read_table(path: str, field: str) -> list[object]:
    """The first line names the columns."""
    text = _read_text(path)
    header = text.partition("\n")[0]
    is_tsv = path.lower().endswith(".tsv")
    delimiter = "\t" if is_tsv else ";" if ";" in header and "," not in header else ","
    try:
        reader = csv.DictReader(io.StringIO(text), delimiter=delimiter, restval="", strict=True)
        rows = list(reader)
    except csv.Error as error:
        raise ValueError(f"{path} is not a sound table: {error}") from None
    names = list(reader.fieldnames or ())
    if field not in names:  # even with one column, whose first line may be an item
        raise ValueError(f"The first line of {path} names the columns {names}: choose one, as {path}:COLUMN")
    if long := next((number for number, row in enumerate(rows, 1) if None in row), None):
        raise ValueError(f"Item {long} of {path} has more cells than there are columns: put it in quotes")
    return [row[field].strip() for row in rows]


def _read_json(path: str, by_line: bool) -> object:
    text, number = _read_text(path), 0
    try:
        if not by_line:
            return json.loads(text)
        rows = []
        for number, line in enumerate(text.split("\n"), 1):  # noqa: B007 - for the error
            rows += [json.loads(line)] if line.strip() else []
        return rows
    except ValueError as error:
        raise ValueError(f"{f'Line {number} of ' if number else ''}{path} is not JSON: {error}") from None


def _item(row: object, field: str, path: str, number: int) -> str | list[int]:
    if isinstance(row, dict):
        if field not in row:
            raise ValueError(f"Item {number} of {path} has the fields {list(row)}: name one, as {path}:FIELD")
        row = row[field]
    if isinstance(row, str) or (isinstance(row, list) and all(type(id) is int and id >= 0 for id in row)):
        return row
    raise ValueError(f"Item {number} of {path} must be a string or a list of token ids, got {row!r:.80}")
