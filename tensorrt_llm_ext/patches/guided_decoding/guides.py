"""Keeps the work that a new guide brings out of the engine's loop, and out of the server's."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import TYPE_CHECKING

from ...processors.compiler import compiler_for
from ...processors.grammars import Constraint, guide
from ...seams import envelope, features, names, serve, startup, submit
from ..logits_processors.requests import Guided
from . import PATCH

if TYPE_CHECKING:
    from fastapi import Request as HttpRequest

    from ...seams.api import Guide, Llm, Params, Server, Submission
    from ...seams.engine import Executor


class CompiledGuide(names.GuidedDecodingParams):
    """Still a plain guide to an engine that keeps upstream's sampler."""

    compiled: Constraint


@PATCH.on(startup.READY)
def take_over(executor: Executor, tokenizer: object) -> None:
    """Guides run on the configured library, whose tokenizer is built now."""
    state = executor.ext
    library = executor.llm_args.guided_decoding_backend
    if state.served and library and executor.guided_decoder is not None and state.vocabulary is not None:
        executor.guided_decoder = None
        compiler_for(state.vocabulary.tokenizer).lexicon.prepare(library)


@PATCH.on(serve.ADDING_ROUTES)
def compile_ahead_of_routes(server: Server) -> None:
    """Routes submit on the event loop, where a trial would stall every stream. So a thread has it first."""
    import fastapi

    async def compile_ahead(request: HttpRequest) -> None:
        with contextlib.suppress(Exception):  # the route meets the same fault, and reports it
            body = await request.json()
            if body.get("response_format") or body.get("text"):
                await serve.in_thread(lambda: compile_guide(serve.guide_of(server, body), server.llm))

    compile_ahead.__annotations__["request"] = fastapi.Request  # which is how FastAPI knows what to pass
    server.app.router.dependencies.append(fastapi.Depends(compile_ahead))


@PATCH.on(submit.PARAMS)
def with_compiled_guide(llm: Llm, params: Params) -> Params:
    if (compiled := compile_guide(given := params.guided_decoding, llm)) is None:
        return params
    params, fields = copy.copy(params), dataclasses.fields(names.GuidedDecodingParams)
    params.guided_decoding = ours = CompiledGuide(
        **{field.name: getattr(given, field.name) for field in fields}
    )
    ours.compiled = compiled
    return params


@PATCH.on(submit.ENQUEUE)
def with_guide(executor: Executor, request: Submission) -> Submission:
    """Moves a guide into the envelope. Upstream's decoder, which compiles in the loop, gets none."""
    if not executor.ext.served or (given := request.sampling_params.guided_decoding) is None:
        return request
    recipe = (
        given.compiled
        if isinstance(given, CompiledGuide)
        else guide(given, executor.llm_args.guided_decoding_backend)
    )
    return envelope.enclose(request, Guided(recipe), guided_decoding=None) if recipe else request


def compile_guide(guided: Guide | None, llm: Llm) -> Constraint | None:
    """Blocks its caller for a new guide's trial. Without a tokenizer here, that is left to the worker."""
    if guided is None or not features.reaches_workers(llm.args):
        return None
    if (tokenizer := features.inner_tokenizer(llm.tokenizer)) is None:
        return None
    constraint = guide(guided, llm.args.guided_decoding_backend)
    return constraint and constraint.tokenized(tokenizer)
