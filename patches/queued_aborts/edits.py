import ast

EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
CANCEL = f"{EXECUTOR}._handle_canceled_requests"

PIN = "162da06b1dc5"


def apply(draft):
    draft.need(EXECUTOR, "from .request_utils import merge_requests_to_llm_requests")
    draft.edit(
        f"{EXECUTOR}._try_cancel_request",
        None,
        """
        # All of a prompt's blocks are offered for reuse after its first chunk,
        # so the other chunks must follow.
        if (self.ext.served and self.enable_kv_cache_reuse
                and request.is_context_init_state
                and not request.is_first_context_chunk):
            return False

        """,
    )
    draft.edit(
        CANCEL,
        (ast.Assign, "waiting_queue"),
        """
        if self.ext.served:
            self._activate_aborted(canceled_req_ids_set)

        ...
        """,
    )
    draft.edit(
        CANCEL,
        None,
        '''
        ...

        def _activate_aborted(self, aborted: set):
            """As active requests they are then answered, and never scheduled."""
            requests = merge_requests_to_llm_requests(
                [item for item in self.waiting_queue if item.id in aborted],
                self._should_exclude_last_generation_logits())
            for request in requests:
                try:
                    # This sets up what its answer is made from.
                    self._validate_request(request)
                except Exception as error:
                    # Its samples fail alike, and the client takes one error.
                    if not request.is_child:
                        self._handle_errors(str(error), requests=[request])
                else:
                    self.active_requests.append(request)
            for request in self.active_requests:
                req_id = (request.parent_request_id
                          if request.is_child else request.py_request_id)
                if req_id not in aborted:
                    continue
                # Reading an answer raises if what it asked for is absent.
                result = request.py_result
                if request.py_return_log_probs and not result.log_probs:
                    result.set_log_probs([[]], [0.0])
                if result._context_logits and result.context_logits is None:
                    config = self.model_engine.model.config.get_text_config()
                    result._context_logits.seq_length = 0
                    result.append_context_logits(torch.empty(0, config.vocab_size))
        ''',
    )
