import ast

SCHEDULE = "_torch.pyexecutor.py_executor:PyExecutor._schedule"

PIN = "ca9f21c557aa"


def apply(draft):
    draft.need("_torch.pyexecutor.py_executor:BatchState.all_requests")
    draft.edit(SCHEDULE, (ast.Return,), "self._note_skipped_steps(scheduled_requests)\n...\n")
    draft.edit(
        SCHEDULE,
        None,
        """
        ...

        def _note_skipped_steps(self, batch: ScheduledRequests):
            # Drafters and attention DP use py_batch_idx in their own ways.
            if (self.previous_batch is None or self.dist.mapping.pp_size > 1
                    or self.model_engine.spec_config is not None
                    or self.enable_attention_dp):
                return
            scheduled = set(map(id, batch.generation_requests))
            for request in self.previous_batch.all_requests:
                runs_again = id(request) in scheduled
                if not runs_again:
                    # Its newest token will have reached the host by its next pass.
                    request.py_batch_idx = None
                if (request.py_return_generation_logits and request.state
                        == LlmRequestState.GENERATION_IN_PROGRESS):
                    request.set_exclude_last_generation_logits(runs_again)
        """,
    )
