import ast

from scripts.upstreaming.edits import Edit, Statement

ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"

PIN = "5f091f0f57f0"
EDITS = [
    Edit(
        f"{ENGINE}.__init__",
        None,
        """
        # Recorded once the copies from a pass's pinned inputs are queued.
        _inputs_sent: Optional[torch.cuda.Event] = None

        ...
        """,
    ),
    Edit(
        f"{ENGINE}._prepare_inputs",
        Statement(ast.Return, "_prepare_tp_inputs"),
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
    ),
]
