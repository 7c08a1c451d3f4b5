"""A request gets all that it asked for, and its text ends where the user would see a stop string."""

from ..record import Patch
from ..trial import Ask, Failed, Skipped, Trial

PATCH = Patch(
    name="whole_answers",
    fault=(
        "The sampler compares each stop on the device at each step, by its tokens and whatever min_tokens "
        "says; streamed samples repeat text, and can end the thread that reads them; block reuse drops "
        "prompt_logprobs; and under pipeline parallelism streaming them loses other requests' responses."
    ),
    report="none known",
    remove_when="stop strings are judged on the text, and context logits are whole on the first response",
    requires=("beam_sampler", "logits_processors"),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    answers = trial.generate([Ask(trial.prompt(1), max_tokens=count) for count in range(1, 17)])
    texts = [answer.sound_outputs()[0].text for answer in answers]
    # Upstream finds a stop that is a whole token, so this one ends a longer token, and is new to the text.
    inside = (
        (count, text[-1])
        for count, (before, text) in enumerate(zip(["", *texts], texts[:-1], strict=False), 1)
        if len(added := text.removeprefix(before)) > 1 and added.isascii() and text[-1] not in text[:-1]
    )
    if (found := next(inside, None)) is None:
        raise Skipped("the model's text has no character that only a longer token brings")
    count, stop = found
    (cut,) = trial.generate([Ask(trial.prompt(1), max_tokens=16, stop=stop)])[0].sound_outputs()
    if (cut.text, len(cut.token_ids)) != (texts[count - 1][:-1], count):
        raise Failed(f"with the stop string {stop!r}, {texts[-1]!r} became {cut.text!r}, of {cut.token_ids}")
    return "a stop string ends a request of width 1, however it is tokenized"
