from collections.abc import Callable
from typing import Any

from ..overlay.patch import Patch
from ..overlay.workers import OverlaidTask

PATCH = Patch(
    name="worker_startup",
    fault="The executor runs in other processes, which never run the user's import.",
    report="none: only an overlay needs this",
    remove_when="the other patches are gone",
)


@PATCH.wraps("llmapi.mpi_session:MpiPoolSession.submit", takes=("task",))
@PATCH.wraps("llmapi.mpi_session:MpiCommSession.submit", takes=("task",))
@PATCH.wraps("llmapi.mpi_session:RemoteMpiCommSessionClient.submit", takes=("task",))
def submit_with_overlay(
    original: Callable[..., Any], session: Any, task: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return original(session, OverlaidTask(task), *args, **kwargs)
