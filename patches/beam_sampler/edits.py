"""The patch's other wrappers enclose their functions, and so are staged as decorators."""

from scripts.upstreaming.edits import InPlace, Prepend, Returning

EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
ENQUEUE = "executor.base_worker:BaseWorker._enqueue_request"
CREATE = "_torch.pyexecutor.py_executor_creator:create_py_executor"

EDITS = [
    InPlace(
        "prepare_sampling_params",
        "38a72ffb82e1",
        [
            Returning(
                "llmapi.llm:BaseLLM._prepare_sampling_params",
                "sampling_params",
                """
                sampling_params = serving.beam_results.readable_params(
                    sampling_params, self)
                """,
            ),
        ],
    ),
    InPlace(
        "create_py_executor",
        "0989578e6bc1",
        [
            Returning(
                CREATE,
                "py_executor",
                """
                if serving.sampler.sampler_of(py_executor):
                    py_executor.sampler.use_tokenizer(tokenizer)
                """,
            ),
        ],
    ),
    InPlace(
        "enqueue_request",
        "86e3f938d08c",
        [
            Prepend(
                ENQUEUE,
                """
                if serving.sampler.sampler_of(self.engine):
                    request = serving.beam_requests.with_search_options(
                        request, self.engine)
                """,
            ),
        ],
    ),
    InPlace(
        "handle_responses",
        "bf4f4e45d97c",
        [
            Prepend(
                f"{EXECUTOR}._handle_responses",
                """
                if sampler := serving.sampler.sampler_of(self):
                    serving.failures.answer_failed(self, sampler.failed)

                """,
            ),
        ],
    ),
    InPlace(
        "create_response",
        "552e7c3195f8",
        [
            Returning(
                "_torch.pyexecutor.llm_request:LlmRequest.create_response",
                "response",
                """
                if response is not None and hasattr(self, "py_search"):
                    response = serving.beam_responses.with_hypotheses(self, response)
                """,
            ),
        ],
    ),
]
