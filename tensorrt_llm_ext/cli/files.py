"""Reads the files that the commands are given."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


def read_choices(path: str) -> list[str]:
    """One choice a line. Blank lines, and spaces round a choice, don't count."""
    choices = [choice for line in read_text(path).split("\n") if (choice := line.strip())]
    if not choices:
        raise ValueError(f"{path} holds no choices: write one on each line")
    return list(dict.fromkeys(choices))


def read_schema(path: str) -> dict[str, Any]:
    try:
        schema = json.loads(Path(path).read_bytes())  # from bytes, it knows UTF-8, -16 and -32, and the BOM
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{path} is not a JSON schema: it must hold an object, in braces")
    return schema


def read_embeddings(source: str) -> Any:
    """The array in `FILE.npy` or `FILE.safetensors[:NAME]`, as [rows, hidden] if it is a batch of one."""
    path, name = source, None
    if ".safetensors:" in source and not os.path.exists(source):
        path, name = source.split(".safetensors:", 1)
        path += ".safetensors"
    suffix = Path(path).suffix.lower()
    if suffix not in (".npy", ".safetensors"):
        raise ValueError(
            f"{path} must be a .safetensors or .npy file; a pickle can run code, and is never read"
        )
    rows = read_npy(path) if suffix == ".npy" else _read_safetensors(path, name)
    return rows[0] if rows.ndim == 3 and len(rows) == 1 else rows


def read_text(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes): save it as UTF-8")
    return text.replace("\n\ufeff", "\n")  # files that were joined have a byte order mark each


def read_npy(path: str) -> Any:
    from numpy.lib.format import read_array

    with open(path, "rb") as file:
        try:
            return read_array(file, allow_pickle=False)
        except (ValueError, MemoryError) as error:
            raise ValueError(f"{path} is not a .npy array of numbers: {error}") from None


def _read_safetensors(path: str, name: str | None) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            names = list(file.keys())
            if name is None and len(names) == 1:
                name = names[0]
            if name is None or name not in names:
                raise ValueError(f"{path} holds the tensors {names}: name one, as {path}:NAME")
            return file.get_tensor(name)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None
