"""The calls that run in the engine's process, where `tensorrt_llm` is imported. They return plain data."""

from __future__ import annotations

import asyncio
import functools
import inspect
import json
from collections import Counter
from typing import TYPE_CHECKING, Any, cast

import torch

from .. import counters, status
from ..overlay.report import Status
from ..patches.trial import Answer, Ask, Output
from ..prompts.forms import mixed_prompt
from ..seams import attempt, names
from ..seams.scopes import Swapped

if TYPE_CHECKING:
    from fastapi import FastAPI
    from starlette.types import Message

    from ..seams.api import Llm, Params, Result, Server

#: Holds the engine, if there is one.
_engines: list[Llm] = []


def describe() -> tuple[Status, dict[str, Any]]:
    """The patch states, and what they apply to."""
    version = names.VERSION  # this imports TensorRT-LLM, and so applies the patches
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return status(), {"tensorrt_llm": version, "cuda": torch.version.cuda, "gpus": gpus}


def start(model: str, arguments: dict[str, object] | None) -> None:
    """Replaces the engine by one with these arguments, or by none."""
    while _engines:
        _engines.pop().shutdown()
    if arguments is not None:
        cls = names.LLM  # this applies the patches
        # A failed start-up check would take them away from every case. It has a case of its own.
        with Swapped(attempt.BUILDING, handlers=()):
            _engines.append(cls(model, **arguments))


def check_itself() -> str | None:
    from ..patches.self_check.check import find_fault

    return find_fault(_engines[0])


def generate(requests: list[Ask], abort_last: bool = False) -> list[Answer]:
    """Submits all the requests at once."""
    pending: list[Result | Answer] = []
    for request in requests:
        try:
            pending.append(_engines[0].generate_async(_prompt(request), _sampling_params(request)))
        except names.RequestError as error:
            pending.append(Answer(error=str(error)))
    if abort_last and not isinstance(last := pending[-1], Answer):
        last.abort()
    return [entry if isinstance(entry, Answer) else _wait_for(entry) for entry in pending]


def counts() -> Counter[str]:
    return counters(_engines[0])


def has_workers() -> bool:
    return not hasattr(_engines[0]._executor, "engine")


def overlaps() -> bool:
    return not _engines[0].args.disable_overlap_scheduler and _engines[0].args.pipeline_parallel_size == 1


def server_for(llm: Llm) -> Server:
    """With none of its options, of which 1.2.0rc1 requires fewer."""
    _, _, *options = inspect.signature(names.OpenAIServer).parameters.values()
    return names.OpenAIServer(llm, "model", *(None for each in options if each.default is each.empty))


def complete(bodies: list[dict[str, object]], llm: Llm | None = None) -> list[tuple[int, str]]:
    """The status and body that upstream's server gives each completion request. It opens no socket."""
    server = server_for(llm or _engines[0])

    async def in_turn() -> list[tuple[int, str]]:
        return [await _ask(server.app, "/v1/completions", {"model": "model", **body}) for body in bodies]

    return asyncio.run(in_turn())


def get(path: str) -> tuple[int, str]:
    return asyncio.run(_ask(server_for(_engines[0]).app, path))


def all_reduce(ranks: int, shapes: list[tuple[int, ...]]) -> list[list[bool]]:
    """For each rank and shape, whether the sum is right when the custom kernel is asked for."""
    session = names.MpiPoolSession(n_workers=ranks)
    found = session.submit_sync(functools.partial(_reduce_on_this_rank, ranks, shapes))
    session.shutdown()
    return cast("list[list[bool]]", found)


def _reduce_on_this_rank(ranks: int, shapes: list[tuple[int, ...]]) -> list[bool]:
    names.mpi_barrier()  # or a quick rank would take a slow one's copy of this task too
    rank = names.mpi_rank()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    reduce = names.AllReduce(
        names.RankMapping(world_size=ranks, tp_size=ranks, rank=rank), names.AllReduceStrategy["TWOSHOT"]
    )
    sums = [reduce(torch.full(shape, rank + 1.0, device="cuda")) for shape in shapes]
    return [bool((total == ranks * (ranks + 1) / 2).all()) for total in sums]


def _prompt(request: Ask) -> object:
    return request.prompt if request.rows is None else mixed_prompt(request.prompt, request.rows)


def _sampling_params(request: Ask) -> Params:
    search = {"use_beam_search": True, "n": request.width, "length_penalty": request.length_penalty}
    return names.SamplingParams(
        max_tokens=request.max_tokens,
        end_id=request.end_id,
        ignore_eos=request.end_id is None and request.regex is None,
        repetition_penalty=request.repetition_penalty,
        bad_token_ids=request.bad_token_ids,
        stop=request.stop,
        logits_processor=request.processor,
        guided_decoding=names.GuidedDecodingParams(regex=request.regex) if request.regex else None,
        **(search if request.width > 1 else {}),
    )


def _wait_for(result: Result) -> Answer:
    try:
        outputs = result.result().outputs
    except names.RequestError as error:
        return Answer(error=str(error))
    return Answer([Output(list(o.token_ids), o.cumulative_logprob, o.text, o.finish_reason) for o in outputs])


async def _ask(app: FastAPI, path: str, body: dict[str, object] | None = None) -> tuple[int, str]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    method = "GET" if body is None else "POST"
    scope = {"type": "http", "method": method, "path": path, "headers": headers, "query_string": b""}
    await app(scope, incoming.get, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent[1:]).decode()
