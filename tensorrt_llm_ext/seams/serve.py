"""The OpenAI server. Its modules take seconds to import, so they are wrapped only as they load."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from .hooks import Hook, tell, wraps
from .source import UPSTREAM, Site

if TYPE_CHECKING:
    from .api import Guide, HttpRequest, Params, ResponseFormat, Server

LOADED_ON_DEMAND = "serve."
_SERVER, _PROTOCOL = "serve.openai_server:OpenAIServer", "serve.openai_protocol"

#: Before its routes exist.
ADDING_ROUTES: Hook[Callable[[Server], None]] = Hook()
SERVER_BUILT: Hook[Callable[[Server], None]] = Hook(
    needs=(Site(f"{_SERVER}.create_error_response", ("message", "err_type", "status_code")),)
)
#: The format to make a guide of.
RESPONSE_FORMAT: Hook[Callable[[ResponseFormat], ResponseFormat]] = Hook()
#: With the params that a completion or a chat has been turned into, which a handler may change.
PARAMS_READ: Hook[Callable[[HttpRequest, Params], None]] = Hook()


def guide_of(server: Server, body: dict[str, object]) -> Guide | None:
    """The guide that a route will make of this body."""
    protocol = importlib.import_module(f"{UPSTREAM}.{_PROTOCOL}")
    parser = "gpt_oss" if server.use_harmony else server.llm.args.reasoning_parser
    if body.get("response_format"):
        given = protocol.ResponseFormat.model_validate(body["response_format"])
        return protocol._response_format_to_guided_decoding_params(
            given, parser if "messages" in body else None
        )
    given = protocol.ResponsesRequest.model_validate(body).text.format
    return protocol._response_format_text_config_to_guided_decoding_params(given, parser)


@wraps(Site(f"{_SERVER}.register_routes", mentions=("add_api_route", "use_harmony")), ADDING_ROUTES)
def _add_routes(add: Callable[[], None], server: Server) -> None:
    tell(ADDING_ROUTES, server)
    add()


@wraps(Site(f"{_SERVER}.__init__", mentions=("app", "add_middleware")), SERVER_BUILT)
def _build(init: Callable[..., None], server: Server, *args: object, **kwargs: object) -> None:
    init(*args, **kwargs)
    tell(SERVER_BUILT, server)


@wraps(
    Site(f"{_PROTOCOL}:_response_format_to_guided_decoding_params", ("response_format",), ("json_schema",)),
    RESPONSE_FORMAT,
)
def _read_format(
    read: Callable[..., object],
    _: None,
    response_format: ResponseFormat | None,
    *args: object,
    **kwargs: object,
) -> object:
    for change in RESPONSE_FORMAT.handlers:
        response_format = response_format and change(response_format)
    return read(response_format, *args, **kwargs)


@wraps(Site(f"{_PROTOCOL}:CompletionRequest.to_sampling_params", (), ("prompt_ignore_length",)), PARAMS_READ)
@wraps(
    Site(f"{_PROTOCOL}:ChatCompletionRequest.to_sampling_params", (), ("prompt_ignore_length",)), PARAMS_READ
)
def _read_params(
    read: Callable[..., Params], request: HttpRequest, *args: object, **kwargs: object
) -> Params:
    params = read(*args, **kwargs)
    tell(PARAMS_READ, request, params)
    return params
