from scripts.upstreaming.edits import InPlace, Prepend

EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"

EDITS = [
    InPlace(
        "can_queue",
        "6a0ebe49baaa",
        [
            Prepend(
                f"{EXECUTOR}._can_queue",
                """
                # The batch is final on every rank, and has taken no resource yet.
                if guard := getattr(self, "launch_guard", None):
                    guard.screen(self, scheduled_batch)

                """,
            ),
        ],
    ),
]
