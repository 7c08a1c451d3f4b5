"""What `transformers` gives a request, in float32 on the CPU."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from ..patches.trial import Ask, Output

_TEXT = (
    "The keeper of the lighthouse wrote down the weather every morning, and then he counted the ships. "
    "In 1912 there were 340 of them, mostly carrying timber, salt or coal to the towns along the coast. "
    "When the fog came in, he rang a bell by hand, because the engine that drove the horn had never worked. "
)
#: Two float32 runs differ by this much in a log-probability if one of them multiplies in TF32.
_LEAST_TOLERANCE = 0.01


@dataclass
class Expected:
    outputs: list[Output]
    #: The narrowest gap in score by which the search kept one candidate and dropped another, divided by the
    #: square root of their length.
    closest_call: float


class Reference:
    def __init__(self, name: str) -> None:
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(name)
        if getattr(config, "quantization_config", None) or Path(name, "hf_quant_config.json").exists():
            raise ValueError(f"{name} is quantized, so transformers can't judge it: use an unquantized model")
        self._tokenizer = _tokenizer_of(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto").eval()
        self._model.generation_config = transformers.GenerationConfig()  # a checkpoint's may hold penalties
        self.dtype = self._model.dtype
        #: Natively, prefill in float32 ignores the tokens of reused blocks and of earlier chunks.
        self.prefills_in_parts = self.dtype != torch.float32
        self.architecture = type(self._model).__name__

        sample = self.prompt(0, 64)
        as_stored = self._logits(Ask(sample[:1]), sample[1:]).log_softmax(-1)
        self._model.float()
        likeliest = self._logits(Ask(sample[:1]), sample[1:]).log_softmax(-1).topk(8)
        rounding = (as_stored.gather(1, likeliest.indices) - likeliest.values).abs().max().item()
        #: For one token's log-probability: twice the worst that this dtype does to `transformers` itself.
        self.tolerance = max(_LEAST_TOLERANCE, 2 * rounding)
        if not math.isfinite(rounding):
            raise ValueError(f"{name} overflows in {self.dtype} under transformers: use another model")

    def prompt(self, seed: int, length: int = 10) -> list[int]:
        """Token ids of plain text, which starts at another place for each seed."""
        start = [] if self._tokenizer.bos_token_id is None else [self._tokenizer.bos_token_id]
        text = itertools.cycle(self._tokenizer.encode(_TEXT, add_special_tokens=False))
        return [*start, *itertools.islice(text, 5 * seed, 5 * seed + length - len(start))]

    @torch.no_grad()
    def embed(self, token_ids: list[int]) -> torch.Tensor:
        """[tokens, hidden]"""
        return self._model.get_input_embeddings()(torch.tensor(token_ids))

    @torch.no_grad()
    def expected(self, request: Ask) -> Expected:
        totals: dict[tuple[int, ...], torch.Tensor] = {}  # [vocab] for each beam: its continuations' scores
        gaps = [math.inf]

        def edit_and_watch(generated: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            beams = [tuple(tokens) for tokens in generated.tolist()]
            scores = torch.stack(
                [_edited(request, list(b), row) for b, row in zip(beams, scores, strict=True)]
            )
            for beam, row in zip(beams, scores, strict=True):
                totals[beam] = row + (totals[beam[:-1]][beam[-1]] if beam else 0)
            candidates = torch.stack([totals[beam] for beam in dict.fromkeys(beams)])
            gaps.append(_gap_at_the_cut(candidates, request) / math.sqrt(len(beams[0]) + 1))
            return scores

        search = {"num_beams": request.width, "num_return_sequences": request.width, "early_stopping": True}
        inputs = self._inputs(request, [])
        sequences = self._model.generate(
            inputs_embeds=inputs,
            attention_mask=torch.ones(inputs.shape[:2], dtype=torch.long),
            max_new_tokens=request.max_tokens,
            eos_token_id=request.end_id,
            pad_token_id=request.end_id or 0,
            logits_processor=transformers.LogitsProcessorList([edit_and_watch]),
            **({**search, "length_penalty": request.length_penalty} if request.width > 1 else {}),
        ).tolist()
        ended = [ids[: ids.index(request.end_id) + 1] if request.end_id in ids else ids for ids in sequences]
        return Expected([Output(ids, totals[tuple(ids[:-1])][ids[-1]].item()) for ids in ended], min(gaps))

    def scores_along(self, request: Ask, token_ids: list[int]) -> torch.Tensor:
        """[tokens, vocab]: the scores that each of these tokens was to be chosen by."""
        rows = self._logits(request, token_ids[:-1])
        rows = rows.log_softmax(-1) if request.width > 1 else rows
        return torch.stack([_edited(request, token_ids[:step], row) for step, row in enumerate(rows)])

    @torch.no_grad()
    def _logits(self, request: Ask, generated: list[int]) -> torch.Tensor:
        """[generated + 1, vocab]"""
        logits = self._model(inputs_embeds=self._inputs(request, generated), use_cache=False).logits
        return logits[0, -len(generated) - 1 :].float()

    def _inputs(self, request: Ask, generated: list[int]) -> torch.Tensor:
        """[1, positions, hidden]"""
        tokens, split = self.embed(request.prompt + generated), len(request.prompt)
        rows = tokens[:0] if request.rows is None else request.rows
        return torch.cat([tokens[:split], rows, tokens[split:]])[None]


def _tokenizer_of(name: str) -> transformers.PreTrainedTokenizerBase:
    message = f"{name} has no tokenizer that transformers can load; verify needs one, such as tokenizer.json"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # of any type, by the architecture and the version
        raise ValueError(f"{message} ({type(error).__name__}: {str(error).strip()[:200]})") from error
    if len(set(tokenizer.encode(_TEXT, add_special_tokens=False))) < 2:  # some versions make an empty one
        raise ValueError(message)
    return tokenizer


def _edited(request: Ask, generated: list[int], row: torch.Tensor) -> torch.Tensor:
    """[vocab]: one sequence's scores after the request's penalties and processor."""
    history, scores = request.prompt + generated, row[None].clone()
    if request.repetition_penalty:
        penalty = transformers.RepetitionPenaltyLogitsProcessor(request.repetition_penalty)
        scores = penalty(torch.tensor([history]), scores)
    if request.bad_token_ids:
        scores[:, request.bad_token_ids] = -math.inf
    if request.processor:
        request.processor(0, scores[None], [history])
        scores = scores.log_softmax(-1)
    return scores[0]


def _gap_at_the_cut(candidates: torch.Tensor, request: Ask) -> float:
    """Of [beams, vocab] scores: the best `width` may finish, and the best `width` that don't end go on."""
    going_on = candidates.clone()
    if request.end_id is not None:
        going_on[:, request.end_id] = -math.inf
    bests = (scores.flatten().topk(request.width + 1).values for scores in (candidates, going_on))
    return min((best[-2] - best[-1]).item() for best in bests)
