"""The patch's other wrappers enclose their functions, and so are staged as decorators."""

from scripts.upstreaming.edits import InPlace, Prepend, Returning

EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
ENQUEUE = "executor.base_worker:BaseWorker._enqueue_request"
CREATE_INSTANCE = "_torch.pyexecutor._util:create_py_executor_instance"

EDITS = [
    InPlace(
        "create_executor",
        "3ce126a1a856",
        [
            Returning(
                CREATE_INSTANCE,
                "executor",
                """
                if serving.sampler.sampler_of(executor):
                    serving.admission.attach(executor, ctx_chunk_config)
                """,
            ),
        ],
    ),
    InPlace(
        "enqueue_request",
        "a20912aed224",
        [
            Prepend(
                ENQUEUE,
                """
                if capacity := getattr(self.engine, "capacity", None):
                    request = serving.admission.admitted(request, capacity)
                """,
            ),
        ],
    ),
    InPlace(
        "activate_requests",
        "3167cc24cc21",
        [
            Returning(
                f"{EXECUTOR}._fetch_and_activate_new_requests",
                "validated_requests",
                """
                if loan := getattr(self, "padding_loan", None):
                    loan.update(validated_requests, self.active_requests)
                """,
            ),
        ],
    ),
]
