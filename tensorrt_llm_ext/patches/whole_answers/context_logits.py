"""Has every row of a prompt's logits computed, and brings them to the rank that answers."""

from __future__ import annotations

import contextlib
import copy
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from ...seams import prompt_logprobs, sample, submit
from ...seams.requests import gets_token
from ...seams.scopes import NOTHING, Scope
from . import PATCH

if TYPE_CHECKING:
    from torch import Tensor

    from ...seams.api import Submission
    from ...seams.engine import Batch, Executor, Request
    from ...seams.state import StepResults


@PATCH.on(submit.HANDING_OVER)
def without_reuse(executor: Executor, request: submit.WholeSubmission) -> Submission:
    """A reused block has no logits. No block in the cache has this salt."""
    params = cast("submit.AllParams", request.sampling_params)
    needs_logits = params.prompt_logprobs or params.return_context_logits
    if needs_logits and executor.ext.served and executor.enable_kv_cache_reuse:
        request = copy.copy(request)
        request.cache_salt_id = secrets.randbits(63)
    return request


@PATCH.on(prompt_logprobs.LEFT_OUT)
def only_once(were_sent: bool) -> bool:
    """The caller keeps them. Upstream pickles them for each token, in the thread that answers everyone."""
    return were_sent


@PATCH.on(sample.SAMPLING)
def send_for_streams(executor: Executor, batch: Batch, outputs: dict[str, Tensor]) -> Scope:
    """Upstream sends logits to the first stage when a request ends, but needs them for its first response."""
    if not batch.context_requests or not executor.ext.served or executor.dist.mapping.pp_size == 1:
        return NOTHING
    asking = (request for request in batch.context_requests if request.py_return_context_logits)
    streams = [request for request in asking if request.streaming and gets_token(request)]
    return _sending(streams, executor.ext.next_results()) if streams else NOTHING


@contextlib.contextmanager
def _sending(streams: list[Request], results: StepResults) -> Iterator[None]:
    yield
    for request in streams:
        if (logits := request.py_result.context_logits) is not None:
            results.context_logits[request.py_request_id] = logits.cpu()
