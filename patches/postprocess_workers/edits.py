import ast

from scripts.upstreaming.edits import Edit, Needs, Statement

WORKER = "executor.postproc_worker:PostprocWorker"

PIN = "b19cea82c3cb"
EDITS = [
    Needs(WORKER, "import copy"),
    Needs(WORKER, "from ..logger import logger"),
    Needs(WORKER, "from .utils import ErrorResponse"),
    Edit(
        f"{WORKER}.Output",
        None,
        '''
        ...

        class AllOutputs(list):
            """Every output of a request, in the place of its first."""
        ''',
    ),
    Edit(
        f"{WORKER}._handle_input",
        Statement(ast.Assign, "out", "outputs"),
        """
        ...
        # Later responses change the outputs before the batch is sent,
        # and a stream's decoder can't be pickled.
        out = self.AllOutputs(map(copy.copy, record._outputs))
        for sent in out:
            sent.token_ids, sent.logprobs = sent.token_ids[:], sent.logprobs[:]
            sent._incremental_states = None
        """,
    ),
    Edit(
        f"{WORKER}._mainloop",
        Statement(ast.Assign, "_handle_input"),
        """
        # A failed request's error takes the place of its record.
        if isinstance(inp.rsp, ErrorResponse):
            self._records[client_id] = inp.rsp
        if not isinstance(self._records.get(client_id), ErrorResponse):
            try:
                ...
            except Exception as error:
                message = f"Postprocessing failed: {error}"
                logger.error(message)
                self._records[client_id] = ErrorResponse(
                    client_id, message, client_id)
        if isinstance(self._records[client_id], ErrorResponse):
            # It goes last, since the client then forgets the request.
            if is_final:
                batch.append(self._records.pop(client_id))
            return
        """,
    ),
    Edit(
        "executor.result:GenerationResultBase._handle_response",
        Statement(ast.If, "res", "CompletionOutput"),
        """
        if isinstance(response.res, PostprocWorker.AllOutputs):
            self._outputs[:] = response.res
            response = response._replace(res=response.res[0])
        ...
        """,
    ),
]
