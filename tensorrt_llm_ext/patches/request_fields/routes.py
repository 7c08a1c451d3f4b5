"""Reads our fields ahead of upstream's routes, which then see a body that they know.

A thread does the reading, since a client chooses what it costs. The result waits in a context variable for
the route to make its params and its prompt.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TYPE_CHECKING

from ...processors import Choice, registry
from ...seams import features, names, serve, submit
from ...seams.refusals import refusing
from ..logits_processors.requests import packed
from . import PATCH, embeddings, scores
from .fields import CatalogueChange, Fields

if TYPE_CHECKING:
    from fastapi import Request, Response

    from ...seams.api import HttpRequest, Llm, Params, Result, Server
    from ...seams.serve import Body, Formatter

_NAMES = frozenset(Fields.model_fields)


@dataclass
class _Extras:
    """What one HTTP request asks for beyond upstream's fields."""

    #: Values for `SamplingParams`.
    settings: dict[str, object] = field(default_factory=dict)
    prompt: object = None
    has_beams: bool = False
    results: list[Result] = field(default_factory=list)


_extras: ContextVar[_Extras | None] = ContextVar("extras", default=None)


@PATCH.on(serve.ANSWERING)
async def answer(server: Server, body: Body, route: Callable[[], Awaitable[Response]]) -> Response:
    extras = _Extras()
    if (
        not _NAMES.isdisjoint(body)
        or any(key in body for key in embeddings.KEYS)
        or embeddings.parts_in(body)
    ):
        try:
            extras = await serve.in_thread(_take_fields, server, body)
        except names.RequestError as error:
            return server.create_error_response(str(error))
    extras.has_beams = bool(body.get("use_beam_search")) and features.samples_our_way(server.llm.args)
    token = _extras.set(extras)
    try:
        response = await route()
    finally:
        _extras.reset(token)
    # A route that shuts the server down returns nothing, which FastAPI sends as null.
    if (
        extras.results
        and response.status_code == HTTPStatus.OK
        and getattr(response, "body", b"")[:1] == b"{"
    ):
        response.body = scores.scored_body(bytes(response.body), extras.results)
        response.headers["content-length"] = str(len(response.body))
    return response


def _take_fields(server: Server, body: Body) -> _Extras:
    llm, extras = server.llm, _Extras()
    with refusing(llm.ext):
        fields = Fields.read({name: body.pop(name, None) for name in sorted(_NAMES)})
        if guide := fields.structured_outputs:
            if (given := body.get("response_format")) and not (
                isinstance(given, dict) and given.get("type") == "text"
            ):
                raise ValueError("Send structured_outputs or response_format, not both")
            body["response_format"] = guide.response_format()
        if fields.beam_width_array:
            if not body.get("use_beam_search"):
                raise ValueError("beam_width_array needs use_beam_search")
            _require_our_sampler("beam_width_array", llm)
            extras.settings["beam_width_array"] = fields.beam_width_array
        if fields.no_repeat_ngram_size:
            _require_our_sampler("no_repeat_ngram_size", llm)
            extras.settings["no_repeat_ngram_size"] = fields.no_repeat_ngram_size
        if recipes := fields.recipes(_tokenizer(server)):
            _require_our_sampler("logits processors, choices, catalogues or bad_words", llm)
            extras.settings["logits_processor"] = packed(llm, recipes)
        if fields.catalogue and body.get("use_beam_search"):
            body.setdefault("length_penalty", 0.0)  # the server's own default would rank by a token's mean
        is_chat = "messages" in body
        extras.prompt = (
            embeddings.take_from_chat(body, server) if is_chat else embeddings.take_from_completion(body)
        )
    return extras


def _require_our_sampler(what: str, llm: Llm) -> None:
    if not features.samples_our_way(llm.args):
        cause = llm.args.backend == "pytorch" and features.unserved_feature(llm.args)
        raise ValueError(f"This server takes no {what}, because of {cause or 'its backend or sampler_type'}")


@PATCH.on(serve.PARAMS_READ)
def set_params(request: HttpRequest, params: Params) -> None:
    for name, value in extras.settings.items() if (extras := _extras.get()) else ():
        setattr(params, name, value)


@PATCH.on(serve.PROMPT_READ)
def with_embeddings(prompt: object) -> object:
    return extras.prompt if (extras := _extras.get()) and extras.prompt is not None else prompt


@PATCH.on(serve.FORMATTER)
def with_scores(format: Formatter) -> Formatter:
    extras = _extras.get()
    return functools.partial(scores.format_with_scores, format) if extras and extras.has_beams else format


@PATCH.on(submit.SUBMITTED)
def note_beams(llm: Llm, prompt: object, result: Result) -> None:
    if (extras := _extras.get()) and extras.has_beams and result.sampling_params.use_beam_search:
        extras.results.append(result)


@PATCH.on(serve.SERVER_BUILT)
def serve_registered(server: Server) -> None:
    """The operator learns of a bad object now, and no request waits for a trie or a pickle."""
    for name, recipe in registry.objects().items():
        try:
            if isinstance(recipe, Choice):
                _check_ids(recipe.tokenized(_tokenizer(server)).catalogue.highest_id(), server)
            if features.samples_our_way(server.llm.args):
                packed(server.llm, [recipe])
        except ValueError as error:
            raise ValueError(f"The registered {recipe.name} {name!r} can't be served: {error}") from None
    server.app.add_route("/ext/catalogues/{name:path}", _catalogue_route(server), methods=["POST"])


def _catalogue_route(server: Server) -> Callable[[Request], Awaitable[Response]]:
    from fastapi.responses import JSONResponse

    async def change_catalogue(request: Request) -> Response:
        name = request.path_params["name"]
        if name in registry.catalogues() and not registry.is_changeable(name):
            message = f"The catalogue {name} can't be changed: the server lacks --allow_catalogue_changes"
            return server.create_error_response(message, "PermissionDeniedError", HTTPStatus.FORBIDDEN)
        # A page in a browser can post any other type to a server on its user's machine.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            return server.create_error_response("The Content-Type must be application/json")
        try:
            body = await request.json()
        except (ValueError, RecursionError) as error:
            return server.create_error_response(f"The body is not valid JSON: {error}")
        try:
            return JSONResponse({"name": name, "items": await serve.in_thread(_change, server, name, body)})
        except names.RequestError as error:
            return server.create_error_response(str(error))

    return change_catalogue


def _change(server: Server, name: str, body: object) -> int:
    with refusing(server.llm.ext):
        change = CatalogueChange.read(body)
        _check_ids(max((max(item) for item in change.add if isinstance(item, list)), default=0), server)
        return registry.change(name, change.add, change.remove, _tokenizer(server)).catalogue.size


def _check_ids(highest: int, server: Server) -> None:
    """One item that the model can't spell would fail every request for its catalogue."""
    config = getattr(server.model_config, "text_config", server.model_config)  # of a vision model
    if highest >= (size := getattr(config, "vocab_size", 2**31)):
        raise ValueError(f"token id {highest} is outside the vocabulary of {size}")


def _tokenizer(server: Server) -> object:
    return features.inner_tokenizer(server.llm.tokenizer)
