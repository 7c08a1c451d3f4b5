"""A request gets all that it asked for, and its text ends where the user would see a stop string."""

from ..record import Patch
from ..trial import Ask, Failed, Trial

PATCH = Patch(
    name="whole_answers",
    fault=(
        "The sampler compares each stop on the device at each step, by its tokens and whatever min_tokens "
        "says; streamed samples repeat text; block reuse drops prompt_logprobs; and under pipeline "
        "parallelism streaming them loses other requests' responses."
    ),
    report="none known",
    remove_when="stop strings are judged on the text, and context logits are whole on the first response",
    requires=("beam_sampler", "logits_processors"),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    (whole,) = trial.generate([Ask(trial.prompt(1), max_tokens=16)])[0].sound_outputs()
    stop = next((character for character in whole.text if character.isascii()), None)
    asked = Ask(trial.prompt(1), max_tokens=16, stop=stop)
    (cut,) = trial.generate([asked])[0].sound_outputs()
    if stop and (cut.text != whole.text.partition(stop)[0] or len(cut.token_ids) == len(whole.token_ids)):
        raise Failed(f"with the stop string {stop!r}, {whole.text!r} became {cut.text!r}, of {cut.token_ids}")
    return "a stop string ends a request of width 1, however it is tokenized"
