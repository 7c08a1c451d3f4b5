"""What `transformers` gives a request when it runs alone."""

import copy
import pickle

import pytest
import torch

from . import models
from .requests import Output

_answers = {}


def expected(model, request, **generate_kwargs):
    """The outputs of a greedy or beam request, best first, as the LLM API would present them.

    It reads the request's search and stop fields. Anything else, such as processors, penalties or
    `inputs_embeds`, goes in `generate_kwargs` as `transformers` spells it.
    """
    if generate_kwargs:
        return _generate(model, request.prompt, request.fields, generate_kwargs)
    key = pickle.dumps((model, request.prompt, {k: v for k, v in request.fields.items() if k in _READ}))
    if key not in _answers:
        _answers[key] = _generate(model, request.prompt, request.fields, {})
    return copy.deepcopy(_answers[key])


def expected_tokens(model, request, **generate_kwargs):
    return [output.token_ids for output in expected(model, request, **generate_kwargs)]


def assert_matches(model, requests, answers, **generate_kwargs):
    """Each answer has the tokens and finish reasons of `transformers`, and for beams its scores too."""
    assert len(answers) == len(requests)
    for request, answer in zip(requests, answers, strict=True):
        assert_same(answer, expected(model, request, **generate_kwargs), request)


def assert_same(answer, outputs, request=None):
    assert answer.tokens == [output.token_ids for output in outputs], request
    for got, right in zip(answer.outputs, outputs, strict=True):
        assert got.finish_reason == right.finish_reason, request
        if right.cumulative_logprob is not None:
            assert got.cumulative_logprob == pytest.approx(right.cumulative_logprob, abs=2e-3, rel=1e-4), (
                request
            )


_READ = {
    *("max_tokens", "n", "best_of", "use_beam_search", "length_penalty", "early_stopping"),
    *("end_id", "ignore_eos", "stop_token_ids", "include_stop_str_in_output"),
}


def _generate(name, prompt, fields, generate_kwargs):
    model = models.model(name)
    end_id = fields.get("end_id", model.generation_config.eos_token_id)
    stop_ids = list(fields.get("stop_token_ids") or [])
    ending_ids = [] if fields.get("ignore_eos") else [token for token in (end_id, *stop_ids) if token != -1]
    width = (fields.get("best_of") or fields.get("n", 1)) if fields.get("use_beam_search") else 1
    length_penalty = fields.get("length_penalty") or 0.0
    settings = {"max_new_tokens": fields.get("max_tokens", 32), "do_sample": False}
    if width > 1:
        settings |= {
            "num_beams": width,
            "num_return_sequences": fields.get("n", 1),
            "length_penalty": length_penalty,
            "early_stopping": {0: False, 1: True, 2: "never"}[fields.get("early_stopping", 1)],
            "output_scores": True,
        }
    if "inputs_embeds" in generate_kwargs:
        prompt = []
        settings["attention_mask"] = torch.ones(generate_kwargs["inputs_embeds"].shape[:2], dtype=torch.long)
    else:
        prompt = models.tokenizer(name).encode(prompt) if isinstance(prompt, str) else prompt
        settings |= {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, len(prompt)).long()}
    with torch.inference_mode():
        result = model.generate(
            **settings | generate_kwargs,
            eos_token_id=ending_ids or None,
            pad_token_id=0,
            return_dict_in_generate=True,
        )
    outputs = []
    for index, tokens in enumerate(result.sequences[:, len(prompt) :].tolist()):
        output = Output(tokens)
        if width > 1:
            score = result.sequences_scores[index].item()
            if score < -1e8:  # filler, where fewer sequences exist than were asked for
                continue
            output.token_ids = tokens = tokens[: int((result.beam_indices[index] >= 0).sum())]
            output.cumulative_logprob = score * len(tokens) ** length_penalty
        ended = tokens[-1] in ending_ids or len(tokens) < settings["max_new_tokens"]
        output.finish_reason = "stop" if ended else "length"
        if tokens[-1] in ending_ids and tokens[-1] != end_id:
            output.stop_reason = tokens[-1]
            if not fields.get("include_stop_str_in_output"):
                output.token_ids = tokens[:-1]
        outputs.append(output)
    return outputs
