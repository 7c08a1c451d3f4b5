"""Where a worker turns a prompt's logits into the log-probabilities that it sends."""

from __future__ import annotations

from collections.abc import Callable

from .hooks import Hook, wraps
from .source import Site

#: Whether a response goes without them, given whether an earlier one of its stream has had them.
LEFT_OUT: Hook[Callable[[bool], bool]] = Hook()

_KEPT = "_cached_prompt_logprobs"


@wraps(
    Site("executor.base_worker:_compute_pytorch_prompt_logprobs", ("generation_result",), (_KEPT,), _KEPT),
    LEFT_OUT,
)
def _compute(compute: Callable[..., object], _: None, result: object, *args: object) -> object:
    were_sent = getattr(result, _KEPT, None) is not None
    return None if any(handler(were_sent) for handler in LEFT_OUT.handlers) else compute(result, *args)
