"""Where an `LLM` builds its engine, and what it takes to try that engine unseen, and to build it again."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from . import names
from .hooks import Hook, shape, within, wraps
from .scopes import Scope, Swapped, shadowed
from .source import SAMPLER, Site
from .workers import holds_on_every_rank

if TYPE_CHECKING:
    from .api import Llm, LlmArgs

#: Callers' requests count from 2, and no client chooses its own id. Later, bits from 48 up name a frontend.
UNSEEN_IDS = range(1 << 47, (1 << 47) + 1000)

#: In the caller's process: stands for the building of an `LLM`'s engine.
BUILDING: Hook[Callable[[Llm, Callable[[], None]], None]] = Hook(
    needs=(
        Site("executor.executor:GenerationExecutor._get_next_client_id", mentions=("_last_client_id",)),
        Site("llmapi.llm:BaseLLM.generate_async", mentions=("cache_salt",)),
        Site("llmapi.mpi_session:MpiSession.is_comm_session"),
        Site("llmapi.mpi_session:MpiPoolSession._start_mpi_pool"),
    )
)
#: On each rank, round its part of that.
SETTING_UP: Hook[Callable[[LlmArgs | None], Scope]] = Hook()


class Attempt:
    """The first engine of an `LLM`. Within it, ranks that others have started outlive that engine."""

    def __init__(self, llm: Any) -> None:
        self._llm, self._session, self._scopes = llm, llm.mpi_session, contextlib.ExitStack()
        # A worker in this process writes what it has measured, such as the cache's size, into these.
        sections = {name: copy.copy(value) for name, value in llm.args if hasattr(value, "model_copy")}
        self._arguments = llm.args.model_copy(update=sections)

    def __enter__(self) -> Attempt:
        if self._session is not None and self._session.is_comm_session():
            self._scopes.enter_context(shadowed(self._session, shutdown=_nothing, shutdown_abort=_nothing))
        return self

    def __exit__(self, *_: object) -> None:
        self._scopes.close()

    def undo(self) -> None:
        """Ends the engine and frees its memory. It does not return while a rank is stuck."""
        llm, session = self._llm, self._session
        front, llm._executor, llm.args = llm._executor, None, self._arguments
        if front is not None:
            with contextlib.suppress(Exception):  # it raises what its threads have died of
                front.shutdown()
        _free_memory()  # first: a proxy that failed to start shuts the session down when it is collected
        if session is not None and session.is_comm_session():
            holds_on_every_rank(session, _free_memory)
        elif session is not None:  # new processes, since a CUDA error lasts as long as its process
            vars(session).pop("_pool_dead", None)  # with it, later versions would not wait for the memory
            session.shutdown()
            session._start_mpi_pool()

    def abort(self) -> None:
        """As upstream does when a start fails: MPI aborts ranks that won't end, and this process too."""
        self._scopes.close()
        if self._session is not None:
            self._session.shutdown_abort(grace=5)


@contextlib.contextmanager
def unseen_by_caller(llm: Any) -> Iterator[None]:
    """Requests made within it have `UNSEEN_IDS`, and leave the caller's side as it was."""
    front, counts = llm._executor, llm.ext.counts.copy()
    # The first request makes the queues of statistics and events, for the event loop of its own thread.
    with (
        shadowed(front, _maybe_initialize_iteration_results=_nothing),
        Swapped(front, _last_client_id=UNSEEN_IDS.start),
        Swapped(llm.ext, counts=counts),
    ):
        yield


@contextlib.contextmanager
def unseen_by_executor(executor: Any) -> Iterator[None]:
    """On the first rank: what runs within it is in no counter and no statistics, and uses up no ids."""
    queue, counts, before = executor.executor_request_queue, executor.ext.counts, executor.ext.counts.copy()
    ids = {"next_request_id": queue.next_request_id + (1 << 32)} if hasattr(queue, "next_request_id") else {}
    with Swapped(queue, **ids), shadowed(executor, _append_iter_stats=_nothing):
        yield
    counts.clear()
    counts.update(before)


def starts_no_loop(llm: Any) -> bool:
    """Later versions can attach to an engine that another process has started, or build an encoder alone."""
    return bool(getattr(llm, "_is_attached_frontend", False) or getattr(llm.args, "encode_only", False))


def generates(llm: Any) -> bool:
    """False for a model that classifies, scores or embeds."""
    return names.is_generator(getattr(llm._hf_model_config, "architectures", None))


def what_bars_probes(llm: Any) -> str | None:
    """Names what keeps prompts of random token ids from showing whether this engine is sound."""
    load_format = getattr(llm.args, "load_format", None)
    features = {
        "dummy weights": getattr(load_format, "name", None) == "DUMMY",  # their logits are all but equal
        # It ignores salts, so it would keep the probes' blocks, and a plain pass would lack their logits.
        "a KV cache connector": llm.args.kv_connector_config is not None,
        # Only text brings such positions, and a graph's padding fails beside a request that has none.
        "multimodal rotary positions": "mrope_section" in str(getattr(llm._hf_model_config, "__dict__", "")),
    }
    return next((name for name, used in features.items() if used), None)


@shape(Site(f"{SAMPLER}:SampleStateTensorsHostTorch.logprobs_state"))
def gives_logprobs(llm_args: LlmArgs) -> bool:
    """Whether a plain request may ask for them."""
    return True


@gives_logprobs.otherwise()
def _on_one_rank(llm_args: LlmArgs) -> bool:
    """`beam_sampler` mends that on several, but the check also runs without it."""
    return llm_args.parallel_config.world_size == 1


def model_size(llm: Any, name: str) -> int | None:
    """A field of the decoder's config, such as `vocab_size`."""
    config = llm._hf_model_config and llm._hf_model_config.get_text_config()
    return (getattr(llm.args, "model_kwargs", None) or {}).get(name, getattr(config, name, None))


def _nothing(*_: object, **__: object) -> None:
    pass


def _free_memory() -> bool:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    return True


@wraps(Site("llmapi.llm:_TorchLLM._build_model", (), ("_executor", "mpi_session")), BUILDING)
def _build(build: Callable[[], None], llm: Llm) -> None:
    return BUILDING.handlers[0](llm, build) if BUILDING.handlers else build()


@wraps(Site("executor.base_worker:BaseWorker.setup_engine", mentions=("llm_args",)), SETTING_UP)
def _set_up(set_up: Callable[[], object], worker: Any) -> object:
    with within(SETTING_UP, worker.llm_args):
        return set_up()
