"""A request's beams read their prompt once, wherever that is faster than the engine's own attention."""

from ..record import Patch
from ..trial import BATCH, WIDTH, Ask, Failed, Skipped, Trial

PATCH = Patch(
    name="shared_prompt",
    fault="Every beam reads the whole prompt for itself, which is most of a step of wide beams.",
    report="none known",
    remove_when="the attention op reads a prefix once for all the rows that share it",
    requires=("mixed_widths",),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    if trial.count("shared_prompt_faults"):
        raise Failed("at start-up its kernel failed, or disagreed with the engine's attention, so it is off")
    before, widths = trial.count("steps.shared_prompt"), [1] + [WIDTH] * (BATCH - 1)
    trial.serve([Ask(trial.prompt(seed, 346), width) for seed, width in enumerate(widths)])
    if not (steps := trial.count("steps.shared_prompt") - before):
        raise Skipped("its kernel doesn't serve this model and device, or is no faster on these requests")
    return f"{steps} steps in which beams read their prompt once"
