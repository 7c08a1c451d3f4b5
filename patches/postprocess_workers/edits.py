"""The patch's other wrappers enclose their functions, and so are staged as decorators."""

from scripts.upstreaming.edits import InPlace, Prepend

EDITS = [
    InPlace(
        "read_response",
        "d83f54e246a1",
        [
            Prepend(
                "executor.result:GenerationResultBase._handle_response",
                "response = serving.postprocessing.take_outputs(self, response)",
            ),
        ],
    ),
]
