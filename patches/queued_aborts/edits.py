from scripts.upstreaming.edits import Include, InPlace, Prepend

EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"

EDITS = [
    InPlace(
        "handle_canceled_requests",
        "61b3bc2afe2e",
        [
            Include(EXECUTOR, "trtllm.queued_aborts:activate_aborted"),
            Prepend(
                f"{EXECUTOR}._handle_canceled_requests",
                """
                if self.canceled_req_ids and serving.sampler.sampler_of(self):
                    activate_aborted(self)

                """,
            ),
        ],
    ),
]
