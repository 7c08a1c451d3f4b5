"""The search of `transformers`, at any width and on every rank."""

from dataclasses import replace

from ..record import Patch
from ..trial import WIDTH, Ask, Trial

PATCH = Patch(
    name="beam_sampler",
    fault=(
        "TorchSampler's beam search ignores length_penalty, early_stopping and the diversity rate, and its "
        "beams don't reach earlier pipeline ranks; the C++ sampler serves one width only."
    ),
    report="TensorRT-LLM issue 7368",
    remove_when="a sampler of upstream's searches as transformers does, at any width and on every rank",
    requires=("worker_startup", "skipped_steps", "single_step_greedy", "pipeline_reuse"),
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    endless = Ask(trial.prompt(1), WIDTH)
    end_id = trial.expected_tokens(endless)[3]
    trial.serve([endless, *(replace(endless, end_id=end_id, length_penalty=value) for value in (0.0, 2.0))])
    return "beams end early and rank by length_penalty"
