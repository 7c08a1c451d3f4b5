from scripts.upstreaming.edits import LAST_RETURN, Before, Include, InPlace

EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"

EDITS = [
    InPlace(
        "schedule",
        "3440f43e3bfb",
        [
            Include(EXECUTOR, "trtllm.skipped_steps:note_skipped_steps"),
            Before(
                f"{EXECUTOR}._schedule",
                LAST_RETURN,
                """
                if self.previous_batch is not None:
                    note_skipped_steps(self, self.previous_batch.all_requests,
                                       scheduled_requests)

                """,
            ),
        ],
        needs=("_torch.pyexecutor.py_executor:BatchState.all_requests",),
    ),
]
