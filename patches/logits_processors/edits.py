"""The patch's other wrappers enclose their functions, and so are staged as decorators."""

from scripts.upstreaming.edits import InPlace, Prepend, Returning

ENQUEUE = "executor.base_worker:BaseWorker._enqueue_request"
PREPARE_PARAMS = "llmapi.llm:BaseLLM._prepare_sampling_params"

EDITS = [
    InPlace(
        "prepare_sampling_params",
        "36fc50d05ab4",
        [
            Returning(
                PREPARE_PARAMS,
                "sampling_params",
                """
                sampling_params = serving.processing_submit.with_packed_processors(
                    sampling_params, self)
                """,
            ),
        ],
    ),
    InPlace(
        "enqueue_request",
        "1b8e3fe831aa",
        [
            Prepend(
                ENQUEUE,
                """
                request = serving.processing_requests.with_plan(request, self.engine)
                """,
            ),
        ],
    ),
]
