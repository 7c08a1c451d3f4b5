"""Every width in one pass: the model engine is built at width 1, and each beam is one of its rows."""

from ..record import Patch
from ..trial import WIDTH, Ask, Trial

PATCH = Patch(
    name="mixed_widths",
    fault="An engine refuses every request whose beam width is not max_beam_width, plain ones included.",
    report="TensorRT-LLM issue 7368",
    remove_when="the executor schedules, and the engine runs, requests of any width up to max_beam_width",
    requires=("beam_sampler", "pinned_inputs"),
    guarded_by=("admission",),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    # Their beams part in one block of the cache, and go on in the next.
    trial.serve([Ask(trial.prompt(width, 28), width) for width in (1, 2, 5, WIDTH)])
    return f"widths 1, 2, 5 and {WIDTH} together"
