"""Reads a request's schema and penalties as OpenAI's clients mean them."""

from __future__ import annotations

from typing import Any

from ..processors.penalties import ignored_prompt_length

_WRAPPER_KEYS = {"name", "description", "schema", "strict"}


def with_bare_schema(response_format: Any) -> Any:
    """Unwraps `{"name": ..., "schema": ...}`. Read as a schema itself, that would allow any JSON."""
    given = getattr(response_format, "json_schema", None)
    if given and isinstance(given.get("schema"), dict) and given.keys() <= _WRAPPER_KEYS:
        return response_format.model_copy(update={"json_schema": given["schema"]})
    return response_format


def counting_only_the_answer(params: Any, request: Any) -> Any:
    """`params`, made of the server's `request`, which can't tell an unsent `prompt_ignore_length` from 0."""
    if params.presence_penalty or params.frequency_penalty:
        was_sent = "prompt_ignore_length" in request.model_fields_set
        params.prompt_ignore_length = ignored_prompt_length(
            request.prompt_ignore_length if was_sent else None
        )
    return params
