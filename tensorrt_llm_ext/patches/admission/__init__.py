"""What fits waits for room, and what never can is refused at once."""

from ..record import Patch
from ..trial import LENGTH, WIDTH, Ask, Trial

PATCH = Patch(
    name="admission",
    fault=(
        "A request that can never fit blocks the queue for good, and a beam request that finds no free "
        "block, is paused or outgrows a sliding window ends the event loop."
    ),
    report="TensorRT-LLM issue 1339",
    remove_when="the executor refuses what can never fit, and reserves every block that a beam request takes",
    requires=("beam_sampler",),
)


@PATCH.verified_on(needs=("mixed_widths", "startup"))
def case(trial: Trial) -> str:
    too_large = Ask(trial.prompt(0), WIDTH, max_tokens=LENGTH - 16)
    trial.serve([Ask(trial.prompt(1), 2)], beside=too_large, fails_with="The request")
    return "a request that can never fit is refused"
