"""The calls that run in the engine's process, where `tensorrt_llm` is imported. They return plain data."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from typing import Any

import torch

from .. import counters, status, telemetry
from ..overlay.report import Status
from .request import Answer, Output, Request

_llm: Any = None


def describe() -> tuple[Status, dict[str, Any]]:
    """The patch states, and what they apply to."""
    import tensorrt_llm

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return status(), {"tensorrt_llm": tensorrt_llm.__version__, "cuda": torch.version.cuda, "gpus": gpus}


def start(model: str, arguments: dict[str, Any] | None) -> None:
    """Replaces the engine by one with these arguments, or by none."""
    global _llm
    from tensorrt_llm import LLM

    if _llm is not None:
        _llm.shutdown()
    _llm = None if arguments is None else LLM(model, **arguments)


def generate(requests: list[Request], abort_last: bool = False) -> list[Answer]:
    """Submits all the requests at once."""
    from tensorrt_llm.executor.utils import RequestError

    pending: list[Any] = []
    for request in requests:
        try:
            pending.append(_llm.generate_async(_prompt(request), _sampling_params(request)))
        except RequestError as error:
            pending.append(Answer(error=str(error)))
    if abort_last:
        pending[-1].abort()
    return [entry if isinstance(entry, Answer) else _wait_for(entry) for entry in pending]


def counts() -> tuple[Counter[str], Counter[str]]:
    """The events of the whole engine, and those of this process alone."""
    return counters(_llm), Counter(telemetry.counts)


def overlaps() -> bool:
    return not _llm.args.disable_overlap_scheduler and _llm.args.pipeline_parallel_size == 1


def complete(bodies: list[dict[str, Any]], llm: Any = None) -> list[tuple[int, str]]:
    """The status and body that upstream's server gives each completion request. It opens no socket."""
    from tensorrt_llm.serve import OpenAIServer

    server = OpenAIServer(llm or _llm, "model", None, None, None)

    async def in_turn() -> list[tuple[int, str]]:
        return [await _post(server.app, "/v1/completions", {"model": "model", **body}) for body in bodies]

    return asyncio.run(in_turn())


def all_reduce(ranks: int, shapes: list[tuple[int, ...]]) -> list[list[bool]]:
    """For each rank and shape, whether the sum is right when the custom kernel is asked for."""
    from tensorrt_llm.llmapi.mpi_session import MpiPoolSession

    session = MpiPoolSession(n_workers=ranks)
    found = session.submit_sync(_reduce_on_this_rank, ranks, shapes)
    session.shutdown()
    return found


def _reduce_on_this_rank(ranks: int, shapes: list[tuple[int, ...]]) -> list[bool]:
    from tensorrt_llm._torch.distributed import AllReduce
    from tensorrt_llm._utils import mpi_barrier, mpi_rank
    from tensorrt_llm.functional import AllReduceStrategy
    from tensorrt_llm.mapping import Mapping

    mpi_barrier()  # or a quick rank would take a slow one's copy of this task too
    rank = mpi_rank()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    reduce = AllReduce(Mapping(world_size=ranks, tp_size=ranks, rank=rank), AllReduceStrategy.TWOSHOT)
    sums = [reduce(torch.full(shape, rank + 1.0, device="cuda")) for shape in shapes]
    return [bool((total == ranks * (ranks + 1) / 2).all()) for total in sums]


def _prompt(request: Request) -> Any:
    if request.rows is None:
        return request.prompt
    return {
        "prompt_token_ids": request.prompt + [0] * len(request.rows),
        "prompt_embeds": request.rows,
        "prompt_embeds_mask": [False] * len(request.prompt) + [True] * len(request.rows),
    }


def _sampling_params(request: Request) -> Any:
    from tensorrt_llm.sampling_params import GuidedDecodingParams, SamplingParams

    search = {"use_beam_search": True, "n": request.width, "length_penalty": request.length_penalty}
    return SamplingParams(
        max_tokens=request.max_tokens,
        end_id=request.end_id,
        ignore_eos=request.end_id is None and request.regex is None,
        repetition_penalty=request.repetition_penalty,
        bad_token_ids=request.bad_token_ids,
        logits_processor=request.processor,
        guided_decoding=GuidedDecodingParams(regex=request.regex) if request.regex else None,
        **(search if request.width > 1 else {}),
    )


def _wait_for(result: Any) -> Answer:
    from tensorrt_llm.executor.utils import RequestError

    try:
        outputs = result.result().outputs
    except RequestError as error:
        return Answer(error=str(error))
    return Answer([Output(list(o.token_ids), o.cumulative_logprob, o.text, o.finish_reason) for o in outputs])


async def _post(app: Any, path: str, body: dict[str, Any]) -> tuple[int, str]:
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    sent: list[dict[str, Any]] = []

    async def send(message: dict[str, Any]) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "query_string": b""}
    await app(scope, incoming.get, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent[1:]).decode()
