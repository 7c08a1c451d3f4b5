from scripts.upstreaming.edits import InPlace, Prepend, Returning

ENQUEUE = "executor.base_worker:BaseWorker._enqueue_request"
CREATE = "_torch.pyexecutor.py_executor_creator:create_py_executor"

EDITS = [
    InPlace(
        "create_py_executor",
        "0ba280eb90bf",
        [
            Returning(
                CREATE,
                "py_executor",
                """
                if (serving.sampler.sampler_of(py_executor)
                        and py_executor.guided_decoder is not None):
                    py_executor.guided_decoder = serving.processing_guide.DeferredGuide(
                        py_executor.guided_decoder)
                """,
            ),
        ],
    ),
    InPlace(
        "enqueue_request",
        "cd74a81a4b7f",
        [
            Prepend(
                ENQUEUE,
                """
                if serving.sampler.sampler_of(self.engine):
                    request = serving.processing_requests.with_guide(
                        request, self.llm_args.guided_decoding_backend)
                """,
            ),
        ],
    ),
]
