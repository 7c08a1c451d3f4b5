"""Keeps the work that a new guide brings out of the engine's loop, and out of the server's."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

import torch

from ..processors.compiler import compiler_for
from ..processors.edits import row_index
from ..vocabulary import Vocabulary
from .processing_submit import compile_guide


def take_over(executor: Any, vocabulary: Vocabulary | None) -> None:
    """Guides of every width run as processors, on the configured library, whose tokenizer is built now."""
    if executor.guided_decoder is not None and vocabulary is not None:
        executor.guided_decoder = None
        compiler_for(vocabulary.tokenizer).lexicon.prepare(executor.llm_args.guided_decoding_backend)


def compile_ahead_of_routes(server: Any) -> None:
    """Routes submit on the event loop, where a trial would stall every stream. So a thread has it first."""
    from fastapi import Depends, Request
    from tensorrt_llm.serve import openai_protocol as protocol

    def compile_guide_of(body: dict[str, Any]) -> None:
        parser = "gpt_oss" if server.use_harmony else server.llm.args.reasoning_parser
        if body.get("response_format"):
            given = protocol.ResponseFormat.model_validate(body["response_format"])
            guided = protocol._response_format_to_guided_decoding_params(
                given, parser if "messages" in body else None
            )
        else:
            given = protocol.ResponsesRequest.model_validate(body).text.format
            guided = protocol._response_format_text_config_to_guided_decoding_params(given, parser)
        compile_guide(guided, server.llm)

    async def compile_ahead(request: Any) -> None:
        with contextlib.suppress(Exception):  # the route meets the same fault, and reports it
            body = await request.json()
            if body.get("response_format") or body.get("text"):
                await asyncio.to_thread(compile_guide_of, body)

    compile_ahead.__annotations__["request"] = Request  # which is how FastAPI knows what to pass
    server.app.router.dependencies.append(Depends(compile_ahead))


class DeferredGuide:
    """Takes the `GuidedDecoder`'s place and runs it later, so that its mask still follows the processors."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def execute(self, logits: torch.Tensor) -> list[tuple[int, str]]:
        return []

    def mask(self, logits: torch.Tensor, rows: list[tuple[Any, int]]) -> list[tuple[Any, str]]:
        """Masks the rows of the batch that was added last. Returns the requests that failed, and why."""
        if rows[-1][1] == len(rows) - 1 or not any(request.guided_decoding_params for request, _ in rows):
            failures = self._decoder.execute(logits)
        else:  # the decoder counts one row per request
            with torch.inference_mode():
                index = row_index([range(row, row + 1) for _, row in rows], logits.device)
                one_row_each = logits[index]
                failures = self._decoder.execute(one_row_each)
                logits[index] = one_row_each
        messages = dict(failures or ())
        return (
            [(r, messages[r.py_request_id]) for r, _ in rows if r.py_request_id in messages]
            if messages
            else []
        )
