"""The model engine reads one row of each request, and none where a pass only goes on from the last."""

from ...seams import inputs
from ..record import Finding, Patch, State
from ..trial import WIDTH, Ask, Skipped, Trial

PATCH = Patch(
    name="beam_inputs",
    fault="The model engine spends Python on every beam in every pass, which sets the pace of wide searches.",
    report="none known",
    remove_when="the model engine fills a pass's inputs without a loop over its rows",
    requires=("mixed_widths",),
    probe=lambda tree: (
        None
        if inputs.are_filled_as_known(tree)
        else Finding(State.NOT_NEEDED, "this version fills its inputs in another way, and is left to it")
    ),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    before = trial.count("steps.beam_inputs")
    trial.serve([Ask(trial.prompt(width, 28), width, max_tokens=6 + width) for width in (1, 3, WIDTH)])
    if not (steps := trial.count("steps.beam_inputs") - before):
        raise Skipped("this engine reads every row, as it does without the overlap scheduler")
    return f"{steps} steps whose inputs were filled by request"
