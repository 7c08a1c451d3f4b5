"""Lets an engine with a wide `max_beam_width` start on a small cache."""

from ..seams import startup
from ..seams.state import EngineState
from .record import Patch
from .trial import Ask, Trial

PATCH = Patch(
    name="startup",
    fault=(
        "With a wide max_beam_width on a small cache, the engine fails to start, or every request's length "
        "is cut to what that many unshared beams could hold."
    ),
    report="none known",
    remove_when="the attention window and the memory estimate are sized by what really fits",
    requires=("mixed_widths", "admission"),
)


@PATCH.on(startup.CACHE_WIDTH)
def one_beam(state: EngineState, max_beam_width: int) -> int:
    """Admission counts a wider request's blocks itself, and the estimate has a block for each row already."""
    return 1 if state.has_rows else max_beam_width


@PATCH.verified_on()
def case(trial: Trial) -> str:
    trial.serve([Ask(trial.prompt(0, 300))])
    return "a long request on a wide engine's small cache"
