"""A few requests at once, each held to a plain pass over its tokens on the same engine.

Prefill and generation round differently, by an amount that depends on the weights, the cache's dtype and the
kernels. So a plain request runs alone first, and its own gap to a plain pass sets the tolerance.
"""

from __future__ import annotations

import math
import random
import sys
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from ...prompts.forms import mixed_prompt
from ...seams import attempt, names
from ...telemetry import logger
from ..record import State

if TYPE_CHECKING:
    from ...seams.api import Llm

#: Starts the first rank's refusal of a request that this engine's model or cache rules out.
RULED_OUT = "The start-up check leaves out a request"
STEPS = 8
_PASSED = "The start-up check passed in %.2f s: its largest gap is %.3f, of %.3f allowed"
_PACKAGE = __name__.partition(".")[0]
#: A score of n tokens may be off by the tolerance times √n: this many times the engine's own noise, but no
#: less than the least. More noise than the most is itself a fault.
_TIMES_NOISE, _LEAST_TOLERANCE, _MOST_NOISE = 7.0, 0.1, 0.5
#: That of bfloat16, for an engine that gives no log-probabilities, such as 1.2 on several ranks.
_USUAL_NOISE = 0.1
#: How many tokens' log-probabilities a plain request gives at each step, and a plain pass at each position.
_TOP_OF_STEP, _TOP_OF_PASS = 4, 12

#: At each position, the log-probabilities of the likeliest tokens.
Tops = list[dict[int, float]]


class Mismatch(Exception):
    """An answer is wrong."""


@dataclass(frozen=True)
class Pick:
    """A processor that leaves each beam two tokens, which its whole history decides."""

    token_ids: range

    def allowed(self, history: list[int]) -> list[int]:
        return random.Random(repr(history)).sample(self.token_ids, 2)

    def __call__(self, request_id: int, logits: torch.Tensor, histories: list[list[int]], *_: object) -> None:
        for row, history in zip(logits.view(-1, logits.shape[-1]), histories, strict=True):
            row.fill_(-math.inf)[self.allowed(list(history))] = 0


@dataclass(frozen=True)
class Probe:
    prompt: list[int]
    width: int = 1
    steps: int = STEPS
    pick: Pick | None = None
    #: Only for a request that runs alone: 1.2's sampler fails on a batch of which some ask for them.
    logprobs: int | None = None
    #: [rows, hidden], which follow the prompt's tokens.
    rows: torch.Tensor | None = None

    def __str__(self) -> str:
        return f"width {self.width}" + (" with embeddings" if self.rows is not None else "")


def why_unchecked(llm: Llm) -> str | None:
    """What would make a sound engine fail the check. Such an engine keeps its patches."""
    states = _states()
    if llm.args.max_beam_width > 1 and (
        states["mixed_widths"] is State.DISABLED or not states["beam_sampler"].fault_is_gone
    ):
        return "a single beam width"
    if llm.args.num_postprocess_workers and states["postprocess_workers"] is not State.APPLIED:
        return "postprocess workers that return only a request's first output"
    return attempt.what_bars_probes(llm)


def _states() -> dict[str, State]:
    return {name: each.state for name, each in sys.modules[_PACKAGE].status().items()}


def find_fault(llm: Llm) -> str | None:
    """None if the engine is sound. Raises what a request raises."""
    began = time.monotonic()
    with attempt.unseen_by_caller(llm):
        # A router's near tie can spoil one round of a sound engine. A fault spoils both.
        for seed in range(2):
            try:
                gap, tolerance = Round(llm, seed).run()
            except Mismatch as mismatch:
                fault = str(mismatch)
            else:
                logger.info(_PASSED, time.monotonic() - began, gap, tolerance)
                return None
    return fault


class Round:
    def __init__(self, llm: Llm, seed: int) -> None:
        self._llm: Any = llm
        self._random = random.Random(seed)
        vocab_size = attempt.model_size(llm, "vocab_size") or 1024
        self._token_ids = range(vocab_size // 8, vocab_size // 2)  # special tokens lie at either end
        self._states = _states()

    def run(self) -> tuple[float, float]:
        """The largest gap in score for a token, and the tolerance. Raises `Mismatch`."""
        probes = self._probes()
        count = _TOP_OF_STEP if attempt.gives_logprobs(self._llm.args) else None
        control = replace(probes[0], width=1, logprobs=count)
        (alone,) = self._outputs(control, self._submit(control))
        first_pass, *pending = [self._submit(control, list(alone.token_ids)), *map(self._submit, probes)]
        steps, tops = _tops(alone.logprobs), self._plain_pass(first_pass)[-control.steps - 1 :]
        noise = _noise(steps, tops) if len(steps) == control.steps else _USUAL_NOISE
        if not noise <= _MOST_NOISE:
            raise Mismatch(f"a plain request's log-probabilities are {noise:.2f} off those of a plain pass")
        tolerance = max(_LEAST_TOLERANCE, _TIMES_NOISE * noise)

        scored = []
        for probe, result in zip(probes, pending, strict=True):
            for output in self._outputs(probe, result):
                if probe.pick:
                    _check_picks(probe.pick, probe.prompt, list(output.token_ids))
                else:
                    scored.append((probe, list(output.token_ids), output.cumulative_logprob))
        passes = [self._submit(probe, token_ids) for probe, token_ids, _ in scored]
        worst = 0.0
        for (probe, token_ids, score), tops in zip(scored, list(map(self._plain_pass, passes)), strict=True):
            tops = tops[-probe.steps - 1 : -1]
            # A token that the pass does not list is at best as likely as the last that it does.
            right = sum(top.get(token, min(top.values())) for token, top in zip(token_ids, tops, strict=True))
            if probe.width == 1:  # it has no score, but claims the best token at each step
                score = sum(max(top.values()) for top in tops)
            if not (gap := abs(score - right) / math.sqrt(probe.steps)) <= tolerance:
                raise Mismatch(f"an output of {probe} scores {score:.2f}, but {right:.2f} in a plain pass")
            worst = max(worst, gap)
        if probes[-1].rows is not None:
            self._check_rows(probes[-1], probes[-1].rows)
        return worst, tolerance

    def _probes(self) -> list[Probe]:
        """Of several widths and lengths, so that they reach a block's edge, and end, at different steps."""
        widest = self._widest()
        length, steps, width = len(widest.prompt), widest.steps, widest.width
        probes = [
            widest,
            Probe(self._prompt(max(1, length // 4)), 1, max(2, steps // 2)),
            Probe(self._prompt(max(1, length - 2)), min(3, width), steps),
            Probe(self._prompt(length + 1), min(2, width), max(2, steps - 2)),
        ]
        if self._states["logits_processors"] is State.APPLIED:
            probes.insert(1, Probe(self._prompt(2), min(2, width), steps, Pick(self._token_ids)))
        hidden_size = attempt.model_size(self._llm, "hidden_size")
        if self._states["prompt_embeds"] is State.APPLIED and hidden_size:
            generator = torch.Generator().manual_seed(self._random.getrandbits(32))
            rows = 0.05 * torch.randn(2, hidden_size, generator=generator, device="cpu")
            mixed = Probe(self._prompt(max(1, length - 2)), min(2, width), max(2, steps - 2), rows=rows)
            probes += [mixed] if self._takes(replace(mixed, steps=1), "are not supported with") else []
        return probes

    def _widest(self) -> Probe:
        """Across a block's edge if the engine has the room, and with beams if it can serve any."""
        args = self._llm.args
        if args.max_beam_width > 1 and not self._states["mixed_widths"].fault_is_gone:
            raise Mismatch("without mixed_widths, an engine of several beams can't make a plain pass")
        in_one_pass = None if args.enable_chunked_prefill else args.max_num_tokens
        room = min(args.max_seq_len or math.inf, in_one_pass or math.inf) - 2
        most = min(4, args.max_beam_width)
        across = max(3, getattr(args.kv_cache_config, "tokens_per_block", 32) - 3)
        shapes = [(across, most, STEPS), (3, min(2, most), STEPS), (2, min(2, most), 3)]
        for length, width, steps in dict.fromkeys(
            shapes + [(length, 1, steps) for length, _, steps in shapes]
        ):
            probe = Probe(self._prompt(length), width, steps)
            if length + steps <= room and self._takes(replace(probe, steps=steps + 1)):  # as its plain pass
                return probe
        raise Mismatch("the engine is too small for it, which takes sequences of 7 tokens")

    def _takes(self, probe: Probe, refusal: str = RULED_OUT) -> bool:
        try:
            self._submit(probe).result()
        except names.RequestError as error:
            if refusal not in str(error):
                raise
            return False
        return True

    def _check_rows(self, probe: Probe, rows: torch.Tensor) -> None:
        """With no embedding table at hand: another last row must change its position, and none before."""
        changed = replace(probe, rows=torch.cat([rows[:-1], -rows[-1:]]))
        one, two = map(self._plain_pass, [self._submit(each, []) for each in (probe, changed)])
        *before, at = (_noise([top], [other]) for top, other in zip(one[-5:], two[-5:], strict=True))
        if not at > 2 * max(before):
            raise Mismatch("an embedding prompt's rows do not reach their positions")

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(self._token_ids, k=length)

    def _submit(self, probe: Probe, scoring: list[int] | None = None) -> Any:
        """The request itself, or a plain pass over its prompt and the tokens of `scoring`."""
        prompt: object = {"prompt_token_ids": probe.prompt + (scoring or [])}
        if probe.rows is not None:  # in this form it is ours, even where upstream takes embeddings
            prompt = mixed_prompt(*(part for part in (probe.prompt, probe.rows, scoring or []) if len(part)))
        fields: dict[str, object] = {"max_tokens": probe.steps, "logits_processor": probe.pick}
        fields["logprobs"] = probe.logprobs
        if scoring is not None:
            fields = {"max_tokens": 1, "prompt_logprobs": _TOP_OF_PASS}
        elif probe.width > 1:
            fields |= {"use_beam_search": True, "n": probe.width}
        params = names.SamplingParams(end_id=0, ignore_eos=True, detokenize=False, **fields)
        # With a salt of its own, it reuses no block, and no later request reuses one of its blocks.
        return self._llm.generate_async(prompt, params, cache_salt=f"{random.SystemRandom().random()}")

    def _outputs(self, probe: Probe, result: Any) -> list[Any]:
        found = result.result().outputs
        lengths = [len(each) for each in {tuple(output.token_ids) for output in found}]
        if lengths != [probe.steps] * probe.width:
            raise Mismatch(f"{probe} gave distinct outputs of {lengths} tokens, rather than of {probe.steps}")
        return found

    def _plain_pass(self, result: Any) -> Tops:
        """Of what follows each of its positions."""
        return _tops(result.result().outputs[0].prompt_logprobs)


def _tops(positions: list[dict[int, Any]] | None) -> Tops:
    return [{token: entry.logprob for token, entry in entries.items()} for entries in positions or []]


def _noise(some: Tops, others: Tops) -> float:
    """The root mean square gap between the two, over the likeliest tokens of the first."""
    gaps = [
        value - other.get(token, min(other.values()))
        for top, other in zip(some, others, strict=False)
        for token, value in sorted(top.items(), key=lambda entry: -entry[1])[:_TOP_OF_STEP]
    ]
    return math.sqrt(sum(gap * gap for gap in gaps) / len(gaps))


def _check_picks(pick: Pick, prompt: list[int], token_ids: list[int]) -> None:
    if any(token not in pick.allowed(prompt + token_ids[:step]) for step, token in enumerate(token_ids)):
        raise Mismatch("a logits processor did not get its own beam's history and logits")
