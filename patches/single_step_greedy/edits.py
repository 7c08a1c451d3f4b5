from scripts.upstreaming.edits import InPlace, Prepend, Returning

SAMPLER = "_torch.pyexecutor.sampler:TorchSampler"

EDITS = [
    InPlace(
        "sample_async",
        "65dbd95107c6",
        [
            Returning(f"{SAMPLER}.sample_async", "state", "serving.host_state.pack(self, state)"),
        ],
    ),
    InPlace(
        "update_requests",
        "74e716342245",
        [
            Prepend(f"{SAMPLER}.update_requests", "serving.host_state.unpack(self, state)"),
        ],
    ),
]
