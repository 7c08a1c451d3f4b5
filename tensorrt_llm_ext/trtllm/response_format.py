"""Reads a JSON schema as OpenAI's clients send it."""

from __future__ import annotations

from typing import Any

_WRAPPER_KEYS = {"name", "description", "schema", "strict"}


def with_bare_schema(response_format: Any) -> Any:
    """Unwraps `{"name": ..., "schema": ...}`. Read as a schema itself, that would allow any JSON."""
    given = getattr(response_format, "json_schema", None)
    if given and isinstance(given.get("schema"), dict) and given.keys() <= _WRAPPER_KEYS:
        return response_format.model_copy(update={"json_schema": given["schema"]})
    return response_format
