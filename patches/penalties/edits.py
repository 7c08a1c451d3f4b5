from scripts.upstreaming.edits import InPlace, Prepend, Returning

ENQUEUE = "executor.base_worker:BaseWorker._enqueue_request"
PREPARE_PARAMS = "llmapi.llm:BaseLLM._prepare_sampling_params"

EDITS = [
    InPlace(
        "prepare_sampling_params",
        "386f0978be3b",
        [
            Returning(
                PREPARE_PARAMS,
                "sampling_params",
                """
                sampling_params = serving.processing_submit.with_bad_word_ids(
                    sampling_params, self)
                """,
            ),
        ],
    ),
    InPlace(
        "enqueue_request",
        "954044740c67",
        [
            Prepend(
                ENQUEUE,
                """
                if serving.sampler.sampler_of(self.engine):
                    request = serving.processing_requests.with_penalties(request)
                """,
            ),
        ],
    ),
]
