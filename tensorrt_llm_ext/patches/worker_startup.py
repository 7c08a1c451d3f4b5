from collections.abc import Callable
from typing import Any

from ..overlay import counters, workers
from ..overlay.patch import Patch, Seam

PATCH = Patch(
    name="worker_startup",
    fault="The executor runs in other processes, which never run the user's import.",
    report="none: only an overlay needs this",
    remove_when="the other patches are gone",
    relies_on=(
        Seam("llmapi.mpi_session:MpiSession.submit_sync", ("task",)),
        Seam("_utils:mpi_comm"),
        Seam("executor.rpc.rpc_server:RPCServer.register_function", ("func", "name")),
    ),
)


@PATCH.wraps("executor.executor:GenerationExecutor.create", mentions=("llm_args",))
def create_executor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    workers.announce()
    return original(*args, **kwargs)


@PATCH.wraps("executor.proxy:GenerationExecutorProxy._start_executor_workers", mentions=("mpi_session",))
@PATCH.wraps("executor.rpc_proxy:GenerationExecutorRpcProxy.launch_workers", mentions=("mpi_session",))
def start_workers(original: Callable[..., Any], proxy: Any, *args: Any, **kwargs: Any) -> Any:
    workers.call_the_roll(proxy.mpi_session)
    return original(proxy, *args, **kwargs)


@PATCH.wraps("executor.rpc.rpc_server:RPCServer.__init__")
def create_rpc_server(original: Callable[..., Any], server: Any, *args: Any, **kwargs: Any) -> None:
    original(server, *args, **kwargs)
    counters.offer_counts(server)
