from scripts.upstreaming.edits import LAST_RETURN, Before, InPlace, Prepend, Returning

EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
CREATE_INSTANCE = "_torch.pyexecutor._util:create_py_executor_instance"
ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"

EDITS = [
    InPlace(
        "create_executor",
        "12e8a546797a",
        [
            Returning(
                CREATE_INSTANCE,
                "executor",
                """
                if hasattr(model_engine, "width_passes"):
                    executor.launch_guard = serving.launch_guards.LaunchGuard(executor)
                """,
            ),
        ],
    ),
    InPlace(
        "set_up_attention",
        "9be01275ed3c",
        [
            Before(
                f"{ENGINE}._set_up_attn_metadata",
                LAST_RETURN,
                """
                if hasattr(self, "width_passes"):
                    serving.launch_guards.size_attention_for_beams(self.attn_metadata)

                """,
            ),
        ],
    ),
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
