"""A pass that would overrun a buffer loses the requests concerned, and nothing else."""

from ..record import Patch
from ..trial import BATCH, WIDTH, Ask, Failed, Skipped, Trial

PATCH = Patch(
    name="launch_guards",
    fault="Nothing checks a pass of beams against the buffers that it indexes.",
    report="TensorRT-LLM issue 7368",
    remove_when="the executor checks each pass against its buffers",
    requires=("mixed_widths",),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    trial.serve([Ask(trial.prompt(seed), WIDTH) for seed in range(BATCH)])
    if trips := trial.count("guard_trips"):
        raise Failed(f"the guards have stopped {trips} sound requests")
    raise Skipped("a full batch of beams gets through, but no overrun is provoked")
