"""One case for each patch, named after it. A case raises `Failed` or `Skipped`, or returns what it showed."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from . import in_engine
from .judge import Failed, Skipped, outputs_of, problem
from .request import Faulty, OddThenEven, Request
from .trial import Trial

WIDTH, BATCH, LENGTH = 8, 4, 384
#: Small enough that upstream would cut every request to 256 tokens, and that one of the widest can't fit.
SMALL_CACHE = 2048

_LIMITS = {"max_batch_size": BATCH, "max_seq_len": LENGTH, "max_num_tokens": LENGTH}
WIDE = {**_LIMITS, "max_beam_width": WIDTH}
NARROW = {**_LIMITS, "max_beam_width": 1}
#: Not all beams fit in one pass, and prompts go in chunks.
TIGHT = {**WIDE, "max_batch_size": 6, "max_num_tokens": 32, "enable_chunked_prefill": True}
POSTPROCESSING = {**WIDE, "num_postprocess_workers": 1, "cuda_graph_config": None}


@dataclass(frozen=True)
class Case:
    run: Callable[[Trial], str]
    #: Arguments of `LLM(...)`, or None for no engine.
    engine: dict[str, Any] | None
    #: Other patches that the case itself relies on.
    needs: tuple[str, ...]
    #: "tp" or "pp", if the fault shows only on several ranks of that kind.
    parallel: str | None


#: In the order in which they run, which keeps those of one engine together.
CASES: dict[str, Case] = {}


def _case(
    engine: dict[str, Any] | None = WIDE,
    needs: tuple[str, ...] = ("mixed_widths",),
    parallel: str | None = None,
) -> Callable[[Callable[[Trial], str]], None]:
    def register(run: Callable[[Trial], str]) -> None:
        CASES[run.__name__] = Case(run, engine, needs, parallel)

    return register


@_case()
def worker_startup(trial: Trial) -> str:
    trial.serve([Request(trial.prompt(0))])
    everywhere, here = (counts["steps.width_1"] for counts in trial.call(in_engine.counts))
    if here:
        raise Skipped("the executor runs in the caller's process")
    if not everywhere:
        raise Failed("the worker served a request without the overlay's scheduler")
    return "the overlay runs in the workers"


@_case()
def beam_sampler(trial: Trial) -> str:
    endless = Request(trial.prompt(1), WIDTH)
    end_id = trial.reference.expected(endless).outputs[0].token_ids[3]
    trial.serve([endless, *(replace(endless, end_id=end_id, length_penalty=value) for value in (0.0, 2.0))])
    return "beams end early and rank by length_penalty"


@_case()
def mixed_widths(trial: Trial) -> str:
    trial.serve([Request(trial.prompt(width), width) for width in (1, 2, 5, WIDTH)])
    return f"widths 1, 2, 5 and {WIDTH} together"


@_case()
def pinned_inputs(trial: Trial) -> str:
    # The race itself needs another process to hold the GPU up, which a check on a live machine must not do.
    trial.serve([Request(trial.prompt(seed, 4 + 9 * seed), max_tokens=2 + seed) for seed in range(2 * BATCH)])
    return "rows change hands between passes"


@_case()
def logits_processors(trial: Trial) -> str:
    requests = [Request(trial.prompt(width), width, processor=OddThenEven()) for width in (4, 1)]
    trial.serve(requests, beside=Request(trial.prompt(2), 2, processor=Faulty()), fails_with=Faulty.MESSAGE)
    return "each beam has its history; a fault stays alone"


@_case()
def penalties(trial: Trial) -> str:
    plain = Request(trial.prompt(2), max_tokens=12)
    favourite = trial.reference.expected(plain).outputs[0].token_ids[0]
    trial.serve([replace(plain, width=w, repetition_penalty=1.5, bad_token_ids=[favourite]) for w in (1, 4)])
    return "repetition_penalty and bad_token_ids"


@_case()
def guided_decoding(trial: Trial) -> str:
    pattern = "[0-9]{2}-[xyz]"
    requests = [Request(trial.prompt(3), width, regex=pattern) for width in (1, 4)]
    for request, answer in zip(requests, trial.call(in_engine.generate, requests), strict=True):
        texts = [output.text for output in outputs_of(answer)]
        if len(set(texts)) < min(request.width, 2) or not all(re.fullmatch(pattern, text) for text in texts):
            raise Failed(f"width {request.width} gave {texts} for the pattern {pattern}")
    return "every beam matches a regular expression"


@_case()
def prompt_embeds(trial: Trial) -> str:
    token_ids = trial.prompt(4, 14)
    rows = trial.reference.embed(token_ids[6:])
    trial.serve([Request(token_ids[:6], width, rows=rows) for width in (1, 4)])
    return "tokens, then embeddings"


@_case()
def launch_guards(trial: Trial) -> str:
    trial.serve([Request(trial.prompt(seed), WIDTH) for seed in range(BATCH)])
    if trips := trial.count("guard_trips"):
        raise Failed(f"the guards have stopped {trips} sound requests")
    return "a full batch of beams, checked at each pass"


@_case()
def startup(trial: Trial) -> str:
    trial.serve([Request(trial.prompt(0, 300))])
    return "a long request on a wide engine's small cache"


@_case(needs=("mixed_widths", "startup"))
def admission(trial: Trial) -> str:
    too_large = Request(trial.prompt(0), WIDTH, max_tokens=LENGTH - 16)
    trial.serve([Request(trial.prompt(1), 2)], beside=too_large, fails_with="The request")
    return "a request that can never fit is refused"


@_case()
def queued_aborts(trial: Trial) -> str:
    crowd = [Request(trial.prompt(0), max_tokens=20)] * (2 * BATCH * trial.setup.pp + 1)
    (aborted,) = outputs_of(trial.call(in_engine.generate, crowd, True)[-1])
    if aborted.token_ids:
        raise Skipped("the request had left the queue before the abort reached it")
    if aborted.finish_reason != "cancelled":
        raise Failed(f"an aborted request ended with the reason {aborted.finish_reason!r}")
    return "a request aborted in the queue is answered"


@_case(needs=("mixed_widths", "guided_decoding"))
def openai_server(trial: Trial) -> str:
    beams = {"prompt": trial.prompt(5), "max_tokens": 12, "use_beam_search": True}
    wrapped = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    bodies = [{**beams, "n": WIDTH + 1, "stream": True}, {**beams, "n": 2, "response_format": wrapped}]
    (refusal, reason), (status, body) = trial.call(in_engine.complete, bodies)
    if refusal != 400 or "max_beam_width" not in reason:
        raise Failed(f"a stream of too many beams got {refusal} {reason}")
    if status != 200:
        raise problem(body)
    texts = {choice["text"].strip() for choice in json.loads(body)["choices"]}
    if not texts or not texts <= {'"yes"', '"no"'}:
        raise Failed(f"a schema that allows yes and no gave {sorted(texts)}")
    return "a bad stream gets 400; a named schema holds"


@_case(POSTPROCESSING)
def postprocess_workers(trial: Trial) -> str:
    too_wide = Request(trial.prompt(0), WIDTH + 1)
    trial.serve([Request(trial.prompt(1), 4)], beside=too_wide, fails_with="max_beam_width")
    return "a refusal and every beam come through"


@_case(NARROW, needs=(), parallel="pp")
def single_step_greedy(trial: Trial) -> str:
    trial.serve([Request(trial.prompt(seed)) for seed in range(BATCH)])
    return "greedy steps reach every pipeline rank"


@_case(TIGHT)
def skipped_steps(trial: Trial) -> str:
    if not trial.call(in_engine.overlaps):
        raise Skipped("this engine runs without the overlap scheduler")
    before = trial.count("waits")
    trial.serve([Request(trial.prompt(seed, 4), WIDTH, max_tokens=16) for seed in range(5)])
    if trial.count("waits") == before:
        raise Skipped("no request happened to sit out a pass")
    return "requests sit out passes"


@_case(TIGHT, parallel="pp")
def pipeline_reuse(trial: Trial) -> str:
    for _ in range(2):
        trial.serve([Request(trial.prompt(0, 80), 2)])
    return "a prompt of several chunks, then again from the cache"


@_case(None, needs=(), parallel="tp")
def allreduce_guard(trial: Trial) -> str:
    shapes = [(3, 66), (3, 4), (3, 1024)]
    by_rank = trial.call(in_engine.all_reduce, trial.setup.tp, shapes, starts_ranks=True)
    if not all(map(all, by_rank)):
        raise Failed(f"wrong sums; by rank, for the shapes {shapes}: {by_rank}")
    return "unaligned and narrow tensors are summed"
