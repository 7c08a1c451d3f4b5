"""The process that a TensorRT-LLM engine runs in: `python -m tests.harness.child SOCKET OVERLAY`.

The stand-in replaces parts of torch, and a broken engine can hang, so neither belongs in pytest's process.
"""

import gc
import os
import runpy
import sys
import traceback
from multiprocessing.connection import Client

import cloudpickle

from . import ranks, requests

MOST_ENGINES = 6


class Engines:
    """Engines that run under the same overlay settings, least recently used first."""

    def __init__(self):
        self._alive = {}
        self._settings = (True, {})

    def get(self, spec):
        if (spec.overlay, spec.env) != self._settings:
            self.shut_down()
            self._switch(spec.overlay, spec.env)
        llm = self._alive.pop(spec.key, None)
        if llm is None:
            from tensorrt_llm import LLM

            self.shut_down(keep=MOST_ENGINES - 1 if spec.in_process else 0)
            under_mpirun = spec.ranks > 1 and not spec.spawn
            session = {"_mpi_session": session_over(spec.ranks)} if under_mpirun else {}
            llm = LLM(spec.model, **spec.arguments, **session)
        self._alive[spec.key] = llm
        return llm

    def shut_down(self, keep=0):
        while len(self._alive) > keep:
            self._alive.pop(next(iter(self._alive))).shutdown()
            if "OMPI_COMM_WORLD_SIZE" in os.environ:
                for queue in open_result_queues():
                    queue.socket.close(linger=0)

    def _switch(self, overlay, env):
        for name in self._settings[1]:
            del os.environ[name]
        os.environ.update({"TLLM_EXT_CHECK": "1", **env})
        self._settings = (overlay, env)
        if package := sys.modules.get("tensorrt_llm_ext"):
            package.uninstall()
            if overlay:
                package.install()


def open_result_queues():
    """A rank keeps its ended engines' sockets, which go on dialling their ports.

    If a new engine of any process is given such a port, the old socket takes its one connection: it hangs.
    """
    queues = (item for item in gc.get_objects() if type(item).__name__ == "ZeroMqQueue")
    return [q for q in queues if q.name == "worker_result_queue" and q.socket and not q.socket.closed]


def session_over(size):
    """The session of the ranks that mpirun has started."""
    from tensorrt_llm.llmapi.mpi_session import MpiCommSession

    class Session(MpiCommSession):
        def __reduce__(self):  # it stays in the arguments that upstream sends to the ranks
            return type(None), ()

    session = ranks.sessions.get(size) or Session(n_workers=size)
    if not hasattr(session, "owns_mpi_pool"):  # shutting it down would end the ranks
        session.shutdown, ranks.sessions[size] = lambda wait=True: None, session
    return session


def note_reused_tokens():
    from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest
    from tensorrt_llm._torch.pyexecutor.py_executor import PyExecutor

    if hasattr(LlmRequest, "cached_tokens"):
        return
    update = PyExecutor._update_request_states_tp

    def note_and_update(executor, batch):
        for request in batch.context_requests:
            requests.REUSED[request.py_client_id] = request.prepopulated_prompt_len
        update(executor, batch)

    PyExecutor._update_request_states_tp = note_and_update


def serve(connection):
    note_reused_tokens()
    engines = Engines()
    while message := cloudpickle.loads(connection.recv_bytes()):
        spec, function, args = message
        try:
            payload = cloudpickle.dumps((True, function(engines.get(spec), *args)))
        except Exception:
            payload = cloudpickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(payload)
    engines.shut_down()


def main(address, overlay):
    rank = ranks.number()
    ranks.listen(os.path.dirname(address))
    # Only rank 0 imports the overlay, and only here: it has to reach the others by itself.
    if overlay == "overlay" and rank == 0:
        import tensorrt_llm_ext  # noqa: F401
    import tensorrt_llm  # noqa: F401

    if rank == 0:
        serve(Client(address))
    else:
        runpy.run_module("tensorrt_llm.llmapi.mgmn_worker_node")  # runs rank 0's tasks until it ends


if __name__ == "__main__":
    main(*sys.argv[1:])
