"""The server reads a request, and reports its failure, as OpenAI's clients expect."""

from __future__ import annotations

import functools
import json
from http import HTTPStatus
from typing import TYPE_CHECKING

from ...seams import serve
from ...seams.refusals import OUR_FAULT
from ..record import Patch
from ..trial import WIDTH, Failed, Skipped, Trial, problem

if TYPE_CHECKING:
    from collections.abc import Callable

    from fastapi import Response

    from ...seams.api import ResponseFormat, Server

PATCH = Patch(
    name="openai_server",
    fault=(
        "The server answers a streamed request that fails with 200 and a broken or endless stream, and "
        "takes the wrapper round an OpenAI client's JSON schema for the schema."
    ),
    report="none known",
    remove_when="the server reports a stream's error, and reads response_format.json_schema.schema",
    can_change_tokens=False,
)

_WRAPPER_KEYS = {"name", "description", "schema", "strict"}


@PATCH.on(serve.RESPONSE_FORMAT)
def with_bare_schema(response_format: ResponseFormat) -> ResponseFormat:
    """Unwraps `{"name": ..., "schema": ...}`. Read as a schema itself, that would allow any JSON."""
    given = getattr(response_format, "json_schema", None)
    if given and isinstance(given.get("schema"), dict) and given.keys() <= _WRAPPER_KEYS:
        return response_format.model_copy(update={"json_schema": given["schema"]})
    return response_format


@PATCH.on(serve.SERVER_BUILT)
def own_up_to_our_faults(server: Server) -> None:
    server.create_error_response = functools.partial(_error_response, server.create_error_response)


def _error_response(make: Callable[..., Response], message: str, *args: object, **kwargs: object) -> Response:
    if str(message).startswith(OUR_FAULT):
        return make(message, "InternalServerError", HTTPStatus.INTERNAL_SERVER_ERROR)
    return make(message, *args, **kwargs)


@PATCH.verified_on(needs=("mixed_widths", "guided_decoding"))
def case(trial: Trial) -> str:
    beams = {"prompt": trial.prompt(5), "max_tokens": 12, "use_beam_search": True}
    wrapped = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    bodies = [{**beams, "n": WIDTH + 1, "stream": True}, {**beams, "n": 2, "response_format": wrapped}]
    (refusal, reason), (status, body) = trial.complete(bodies)
    if isinstance(skipped := problem(reason), Skipped):
        raise skipped
    if refusal != 400 or "max_beam_width" not in reason:
        raise Failed(f"a stream of too many beams got {refusal} {reason}")
    if status != 200:
        raise problem(body)
    texts = {choice["text"].strip() for choice in json.loads(body)["choices"]}
    if not texts or not texts <= {'"yes"', '"no"'}:
        raise Failed(f"a schema that allows yes and no gave {sorted(texts)}")
    return "a bad stream gets 400; a named schema holds"
