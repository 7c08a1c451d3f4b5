"""The patch's other wrappers enclose their functions, and so are staged as decorators."""

from scripts.upstreaming.edits import AlsoRequire, InPlace, Prepend, Returning, condition

EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
CREATE_INSTANCE = "_torch.pyexecutor._util:create_py_executor_instance"

EDITS = [
    InPlace(
        "create_executor",
        "534e6be05a6d",
        [
            Prepend(
                CREATE_INSTANCE,
                """
                mixes_widths = (isinstance(sampler, serving.sampler.MixedWidthSampler)
                                and sampler.max_beam_width > 1)
                if mixes_widths:
                    model_engine.width_passes = serving.width_passes.WidthPasses(
                        model_engine)

                """,
            ),
            Returning(
                CREATE_INSTANCE,
                "executor",
                """
                if mixes_widths:
                    scheduler.micro_batch_scheduler = serving.width_turns.RotatingScheduler(
                        scheduler.micro_batch_scheduler)
                """,
            ),
        ],
    ),
    InPlace(
        "validate_request",
        "5d6c77d0e7b0",
        [
            AlsoRequire(
                f"{EXECUTOR}._validate_request",
                condition("beam_width", "max_beam_width"),
                """
                (sampling_config.beam_width > self.max_beam_width
                     or not hasattr(self.model_engine, "width_passes"))
                """,
            ),
        ],
        in_any_order=True,
    ),
    InPlace(
        "graph_key",
        "d39db75acb9c",
        [
            Returning(
                "_torch.pyexecutor.cuda_graph_runner:CUDAGraphRunner.get_graph_key",
                "key",
                """
                if self.config.max_beam_width > 1:
                    key = (*key, self.max_beam_width)
                """,
            ),
        ],
        needs=("_torch.pyexecutor.py_executor:BatchState.all_requests",),
    ),
]
