import ast

ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"

PIN = "f466d543e8d0"


def apply(draft):
    draft.edit(
        f"{ENGINE}.__init__",
        None,
        """
        # Recorded once the copies from a pass's pinned inputs are queued.
        _inputs_sent: Optional[torch.cuda.Event] = None

        ...
        """,
    )
    draft.edit(
        f"{ENGINE}._prepare_inputs",
        (ast.Return, "_prepare_tp_inputs"),
        """
        if self._inputs_sent is not None:
            # Long over, unless something has held the GPU up.
            self._inputs_sent.synchronize()
        elif self.spec_config is None:  # a drafter queues passes ahead
            self._inputs_sent = torch.cuda.Event()
        try:
            ...
        finally:
            if self._inputs_sent is not None:
                self._inputs_sent.record()
        """,
    )
