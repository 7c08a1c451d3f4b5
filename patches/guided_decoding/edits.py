from scripts.upstreaming.edits import InPlace, Prepend, Returning

ENQUEUE = "executor.base_worker:BaseWorker._enqueue_request"
CREATE = "_torch.pyexecutor.py_executor_creator:create_py_executor"

EDITS = [
    InPlace(
        "create_py_executor",
        "aa51db4d79b0",
        [
            Returning(
                CREATE,
                "py_executor",
                """
                if sampler := serving.sampler.sampler_of(py_executor):
                    serving.processing_guide.take_over(py_executor, sampler.vocabulary)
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
