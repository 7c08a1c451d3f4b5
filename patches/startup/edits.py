"""The patch's other wrappers enclose their functions, and so are staged as decorators."""

from scripts.upstreaming.edits import InPlace, Prepend

EDITS = [
    InPlace(
        "longest_window",
        "639892d7b144",
        [
            Prepend(
                "_torch.pyexecutor.resource_manager:KVCacheManager.get_max_atten_window_upper_bound",
                "max_beam_width = serving.startup.width_for_window(max_beam_width)",
            ),
        ],
    ),
    InPlace(
        "estimate_memory",
        "6b5742f42df3",
        [
            Prepend(
                "_torch.pyexecutor._util:KvCacheCreator.configure_kv_cache_capacity",
                """
                if hasattr(py_executor, "capacity"):
                    serving.startup.fit_estimation_requests(self, py_executor)

                """,
            ),
        ],
    ),
]
