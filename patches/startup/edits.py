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
]
