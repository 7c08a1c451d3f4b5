"""The OpenAI server. Its modules take seconds to import, so they are wrapped only as they load."""

from __future__ import annotations

import asyncio
import functools
import importlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from .hooks import Hook, tell, wraps
from .source import UPSTREAM, Site

if TYPE_CHECKING:
    from fastapi import Request, Response
    from starlette.routing import Mount

    from .api import Guide, HttpRequest, Params, ResponseFormat, Result, Server

    #: A request's JSON, which nothing has checked yet.
    Body = dict[str, Any]
    #: Makes a response, or a stream's next events, of a result. It must pickle.
    Formatter = Callable[[Result, object], object]

LOADED_ON_DEMAND = "serve."
_SERVER, _PROTOCOL = "serve.openai_server:OpenAIServer", "serve.openai_protocol"
_GENERATING_PATHS = ("/v1/completions", "/v1/chat/completions")
_threads = ThreadPoolExecutor(thread_name_prefix="request reader")

Value = TypeVar("Value")

#: Before its routes exist.
ADDING_ROUTES: Hook[Callable[[Server], None]] = Hook()
SERVER_BUILT: Hook[Callable[[Server], None]] = Hook(
    needs=(Site(f"{_SERVER}.create_error_response", ("message", "err_type", "status_code")),)
)
#: The format to make a guide of.
RESPONSE_FORMAT: Hook[Callable[[ResponseFormat], ResponseFormat]] = Hook()
#: With the params that a completion or a chat has been turned into, which a handler may change.
PARAMS_READ: Hook[Callable[[HttpRequest, Params], None]] = Hook()
#: Stands for the route of a completion or a chat. A handler may change the body before it calls that.
ANSWERING: Hook[Callable[[Server, Body, Callable[[], Awaitable[Response]]], Awaitable[Response]]] = Hook(
    # A router in another module would make its routes without us.
    needs=(Site(f"{_SERVER}.register_routes", mentions=("add_api_route", *_GENERATING_PATHS)),)
)
#: Within that route: the prompt to submit, and the formatter of its result.
PROMPT_READ: Hook[Callable[[object], object]] = Hook()
FORMATTER: Hook[Callable[[Formatter], Formatter]] = Hook()


def in_thread(work: Callable[..., Value], *args: object) -> Awaitable[Value]:
    """For work whose cost a client chooses. Upstream tokenizes plain prompts in asyncio's own threads."""
    return asyncio.get_running_loop().run_in_executor(_threads, work, *args)


def prometheus_page(server: Server) -> Mount | None:
    """There is one under `return_perf_metrics`."""
    from starlette.routing import Mount

    mounts = (route for route in server.app.routes if isinstance(route, Mount))
    return next((mount for mount in mounts if mount.path == "/prometheus/metrics"), None)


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


@wraps(Site(f"{_SERVER}.register_routes"), ADDING_ROUTES, ANSWERING)
def _add_routes(add: Callable[[], None], server: Server) -> None:
    from fastapi.routing import APIRoute

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Any]:
            route = super().get_route_handler()
            return functools.partial(_answer, server, route) if self.path in _GENERATING_PATHS else route

    if ANSWERING.handlers:
        theirs = server.app.router.route_class  # later versions have one, which decodes the body first
        server.app.router.route_class = Route if theirs is APIRoute else type("Route", (theirs, Route), {})
    tell(ADDING_ROUTES, server)
    add()


async def _answer(
    server: Server, route: Callable[[Request], Awaitable[Response]], request: Request
) -> Response:
    try:
        body = await request.json()  # the request keeps it, so the route reads this very object
    except Exception:  # the route meets the same fault, and reports it
        body = None
    call: Callable[[], Awaitable[Response]] = functools.partial(route, request)
    for around in reversed(ANSWERING.handlers) if isinstance(body, dict) else ():
        call = functools.partial(around, server, body, call)
    return await call()


@wraps(Site("serve.openai_server:prompt_inputs"), PROMPT_READ)
def _read_prompt(read: Callable[[object], object], _: None, inputs: object) -> object:
    prompt = read(inputs)
    for change in PROMPT_READ.handlers:
        prompt = change(prompt)
    return prompt


@wraps(Site("serve.openai_server:PostprocParams"), FORMATTER)
def _choose_formatter(make: Callable[..., Any], _: None, *args: object, **kwargs: object) -> object:
    params = make(*args, **kwargs)
    for change in FORMATTER.handlers:
        params.post_processor = change(params.post_processor)
    return params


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
