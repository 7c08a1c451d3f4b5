"""Where the caller's process starts an engine's workers, and how it reaches them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import names
from .hooks import Hook, tell, wraps
from .scopes import Swapped
from .source import Site

if TYPE_CHECKING:
    from .api import LlmArgs, Session, Worker

#: Before any worker starts, with the arguments of an engine that has them.
STARTING: Hook[Callable[[LlmArgs | None], None]] = Hook("worker_startup", "beam_sampler")
#: Before the ranks are given their main task.
RANKS_READY: Hook[Callable[[Session], None]] = Hook(
    "worker_startup", needs=(Site("llmapi.mpi_session:MpiSession.submit_sync", ("task",)),)
)
#: In a worker: its part of `counts_of`.
ASKED: Hook[Callable[[Worker], Counter[str]]] = Hook(
    needs=(
        Site(
            "executor.rpc.rpc_server:RPCServer.register_function",
            ("func", "name"),
            only_with="orchestrator_type",
        ),
    )
)

_RPC_NAME = "tensorrt_llm_ext_counts"


def counts_of(llm: Any, seconds: float) -> list[Counter[str]]:
    """The caller's, then the first rank's, over the server that upstream runs for its own statistics."""
    if (proxy := llm._executor) is None:
        raise RuntimeError("The engine has been shut down, and its counters went with it.")
    own = [llm.ext.counts] if hasattr(llm, "ext") else []
    if ASKED.handlers and (client := getattr(proxy, "rpc_client", None)) is not None:
        return own + getattr(client, _RPC_NAME)().remote(timeout=seconds)
    return own + (_answers(proxy) if hasattr(proxy, "engine") else [])  # a worker in this process


def session_of(llm: Any) -> Session | None:
    """None for a worker in this process."""
    return getattr(llm._executor, "mpi_session", None)


def holds_on_every_rank(session: Session, test: Callable[..., bool], *args: object) -> bool:
    found = session.submit_sync(functools.partial(_test_here, test, *args))
    return isinstance(found, list) and all(answer is True for answer in found)


def _test_here(test: Callable[..., bool], *args: object) -> bool:
    names.mpi_barrier()  # or a quick rank would take a slow one's copy of this task too
    return test(*args)


def _answers(worker: Any) -> list[Counter[str]]:
    return [answer(worker) for answer in ASKED.handlers]


@wraps(
    Site(
        "executor.executor:GenerationExecutor.create", mentions=("llm_args",), only_with="orchestrator_type"
    ),
    STARTING,
)
def _create(create: Callable[..., object], _: None, *args: object, **kwargs: Any) -> object:
    tell(STARTING, kwargs.get("llm_args"))
    return create(*args, **kwargs)


@wraps(
    Site("executor.proxy:GenerationExecutorProxy._start_executor_workers", mentions=("mpi_session",)),
    RANKS_READY,
)
@wraps(
    Site(
        "executor.rpc_proxy:GenerationExecutorRpcProxy.launch_workers",
        (),
        ("mpi_session",),
        "orchestrator_type",
    ),
    RANKS_READY,
)
def _start_workers(start: Callable[..., object], proxy: Any, *args: object, **kwargs: object) -> object:
    session = proxy.mpi_session
    # The launcher's session would sleep for 8 s between looks at its socket.
    with Swapped(session, **({"SYNC_IDLE_INTERVAL": 0.05} if hasattr(session, "SYNC_IDLE_INTERVAL") else {})):
        tell(RANKS_READY, session)
    return start(*args, **kwargs)


@wraps(
    Site("executor.rpc.rpc_server:RPCServer.__init__", ("instance",), only_with="orchestrator_type"), ASKED
)
def _rpc_server(
    init: Callable[..., None], server: Any, instance: object, *args: object, **kwargs: object
) -> None:
    init(instance, *args, **kwargs)
    server.register_function(lambda: _answers(instance), _RPC_NAME)
