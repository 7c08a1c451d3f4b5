from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

PATCH = Patch(
    name="openai_server",
    fault=(
        "The server answers a streamed request that fails with 200 and a broken or endless stream, and "
        "takes the wrapper round an OpenAI client's JSON schema for the schema."
    ),
    report="none known",
    remove_when="the server reports a stream's error, and reads response_format.json_schema.schema",
    requires=("worker_startup",),
    relies_on=(
        Seam("serve.openai_server:OpenAIServer.create_error_response", ("message",)),
        Seam("executor.result:GenerationResult._aresult_step", mentions=("_handle_response",)),
    ),
    modules=("response_format", "stream_errors"),
)


@PATCH.wraps("serve.openai_server:OpenAIServer.__init__", mentions=("app", "add_middleware"))
def create_server(original: Callable[..., Any], server: Any, *args: Any, **kwargs: Any) -> None:
    original(server, *args, **kwargs)
    server.app.add_middleware(trtllm.stream_errors.StreamErrors, respond=server.create_error_response)


@PATCH.wraps("executor.executor:GenerationExecutor._handle_background_error", ("error",), ("RequestError",))
def raise_error(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(executor, *args, **kwargs)
    except Exception as error:
        trtllm.stream_errors.end_stream(error)
        raise


@PATCH.wraps(
    "serve.openai_protocol:_response_format_to_guided_decoding_params", ("response_format",), ("json_schema",)
)
def read_response_format(
    original: Callable[..., Any], response_format: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(trtllm.response_format.with_bare_schema(response_format), *args, **kwargs)
