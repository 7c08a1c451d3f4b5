"""Reads the catalogues that `serve` is given."""

from __future__ import annotations

import csv
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .files import read_choices, read_npy, read_text


def read_catalogue(source: str) -> list[str] | list[str | list[int]]:
    """The items in `FILE`, or in `FILE:FIELD` for a table or for JSON objects."""
    path, field = (source, "") if os.path.exists(source) or ":" not in source else source.rsplit(":", 1)
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        rows = read_npy(path).tolist()
    elif suffix in (".csv", ".tsv"):
        rows = _read_table(path, field)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = _read_json(path, suffix == ".json")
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
    """The first line that isn't blank names the columns."""
    text, is_tsv = read_text(path).lstrip("\n"), path.lower().endswith(".tsv")
    csv.field_size_limit(sys.maxsize)  # another column may hold whole documents
    headers = {
        delimiter: [
            name.strip() for name in next(_rows(text.partition("\n")[0], delimiter, strict=False), [])
        ]
        for delimiter in ("\t" if is_tsv else ",;\t")
    }
    delimiter = max(headers, key=lambda each: (field in headers[each], len(headers[each])))
    names = headers[delimiter]
    if not field or names.count(field) != 1:  # even with one column, whose first line may be an item
        raise ValueError(f"The first line of {path} names the columns {names}: choose one, as {path}:COLUMN")
    try:
        _, *rows = _rows(text, delimiter, strict=True)
    except csv.Error as error:
        if delimiter != "\t":
            raise ValueError(f"{path} is not a sound table: {error}") from None
        _, *rows = (line.split("\t") for line in text.split("\n"))  # most programs write tabs with no quoting
    if long := next((number for number, row in enumerate(rows, 1) if any(row[len(names) :])), None):
        raise ValueError(f"Item {long} of {path} has more cells than there are columns: put it in quotes")
    column = names.index(field)
    return [row[column].strip() for row in rows if column < len(row)]


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _read_json(path: str, may_be_whole: bool) -> object:
    """A file named .json often holds a value on each line."""
    text, rows = read_text(path), []
    try:
        if may_be_whole:
            return json.loads(text)
    except (ValueError, RecursionError) as error:
        if not str(error).startswith("Extra data"):
            raise ValueError(f"{path} is not JSON: {error}") from None
    for number, line in enumerate(text.split("\n"), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Line {number} of {path} is not JSON: {error}") from None
    return rows


def _item(row: object, field: str, path: str, number: int) -> str | list[int]:
    if isinstance(row, dict):
        if field not in row:
            raise ValueError(f"Item {number} of {path} has the fields {list(row)}: name one, as {path}:FIELD")
        row = "" if row[field] is None else row[field]  # as a table's empty cell
    if isinstance(row, str) or (isinstance(row, list) and all(type(id) is int and id >= 0 for id in row)):
        return row
    raise ValueError(f"Item {number} of {path} must be a string or a list of token ids, got {row!r:.80}")
