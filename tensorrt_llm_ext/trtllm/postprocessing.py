"""Gets a request's error, or all of its outputs, through a postprocess worker."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from tensorrt_llm.executor.postproc_worker import PostprocWorker
from tensorrt_llm.executor.result import CompletionOutput
from tensorrt_llm.executor.utils import ErrorResponse

#: What is sent to the client, then three kinds of metadata.
Outcome = tuple[Any, Any, Any, Any]


class _Outputs(list[CompletionOutput]):
    """Every output of a request, in the place of its first."""


# In the postprocess worker.


async def outcome(
    records: dict[int, Any], response: Any, handle: Callable[[], Awaitable[Outcome]]
) -> Outcome:
    """What `handle` makes of a response. A failed request's error takes the place of its record."""
    client_id = response.client_id
    if isinstance(response, ErrorResponse):
        records[client_id] = response
    if not isinstance(records.get(client_id), ErrorResponse):
        try:
            made, *metadata = await handle()
        except Exception as error:
            records[client_id] = ErrorResponse(client_id, f"Postprocessing failed: {error}", client_id)
        else:
            record = records[client_id]
            if isinstance(made, CompletionOutput) and record.sampling_params.best_of > 1:
                made = _Outputs(record._outputs)
            return (made, *metadata)
    return records[client_id], None, None, None


async def with_errors(batches: AsyncIterator[list[Any] | None]) -> AsyncIterator[list[Any] | None]:
    """Sends an error as it is sent without these workers, and last: the client forgets the request then."""
    async for batch in batches:
        yield batch and [
            output.res if isinstance(output.res, ErrorResponse) else output
            for output in batch
            if output.is_final or not isinstance(output.res, ErrorResponse)
        ]


# In the client.


def take_outputs(result: Any, response: Any) -> Any:
    """Gives `result` the outputs that came with `response`. Returns the response for upstream to read."""
    if not (isinstance(response, PostprocWorker.Output) and isinstance(response.res, _Outputs)):
        return response
    result._outputs[:] = response.res
    return response._replace(res=response.res[0])
