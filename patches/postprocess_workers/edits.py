import ast

WORKER = "executor.postproc_worker:PostprocWorker"

PIN = "b74624c3ba06"


def apply(draft):
    draft.need(WORKER, "import copy")
    draft.need(WORKER, "from ..logger import logger")
    draft.need(WORKER, "from .utils import ErrorResponse")
    draft.edit(
        f"{WORKER}.Output",
        None,
        '''
        ...

        class AllOutputs(list):
            """Every output of a request, in the place of its first."""
        ''',
    )
    draft.edit(
        f"{WORKER}._handle_input",
        (ast.Assign, "out", "outputs"),
        """
        ...
        # Later responses change the outputs before the batch is sent,
        # and a stream's decoder can't be pickled.
        out = self.AllOutputs(map(copy.copy, record._outputs))
        for sent in out:
            sent.token_ids, sent.logprobs = sent.token_ids[:], sent.logprobs[:]
            sent._incremental_states = None
        """,
    )
    draft.edit(
        f"{WORKER}._mainloop",
        (ast.Assign, "_handle_input"),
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
    )
    draft.edit(
        "executor.result:GenerationResultBase._handle_response",
        (ast.If, "res", "CompletionOutput"),
        """
        if isinstance(response.res, PostprocWorker.AllOutputs):
            self._outputs[:] = response.res
            response = response._replace(res=response.res[0])
        ...
        """,
    )
