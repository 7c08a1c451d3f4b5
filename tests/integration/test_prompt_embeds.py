"""Embedding prompts, on every host."""

import gc

import pytest
import torch
import transformers

from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import models, oracle
from tests.harness.requests import Request, answer_of, sampling_params
from tests.integration.embedding_prompts import (
    PLACEHOLDER,
    assert_served,
    crowd,
    expected,
    inputs_embeds,
    rows,
    spoken,
)

CHUNKED = {"enable_chunked_prefill": True, "max_num_tokens": 64}


@pytest.mark.parametrize("model", ["llama", "qwen2"])
def test_every_width_equals_transformers_beside_ordinary_requests(host, engines, model):
    assert_served(engines.get(host, model), crowd(100), model)


def test_chunked_prefill_cuts_through_spans(host, engines):
    twice = mixed_prompt(rows(3, 63), [5], rows(4, 66))
    assert_served(
        engines.get(host, **CHUNKED),
        [
            Request(models.prompt(1, 20), max_tokens=12),
            Request(spoken(1, 10, 120, 5), max_tokens=5),
            Request(twice, 4, max_tokens=5),
            Request(spoken(5, 70, 3, 70), 2, max_tokens=5),  # chunks that hold no row
        ],
    )


def test_upstreams_keys_equal_mixed_prompt(host, engines):
    values = rows(7, 3)
    masked = {
        "prompt_token_ids": [4, -100, 10**6, 5, 6],
        "prompt_embeds": values,
        "prompt_embeds_mask": [False, True, True, False, True],
    }

    def generate(llm):
        params = sampling_params(llm, max_tokens=6)
        results = llm.generate([masked, "text", {"prompt_embeds": values}], params, use_tqdm=False)
        alone = llm.generate(mixed_prompt(values), params, use_tqdm=False)
        return [answer_of(result) for result in (*results, alone)], results[0].prompt_token_ids

    answers, prompt_token_ids = engines.get(host).call(generate)
    same = [
        mixed_prompt([4], values[:2], [5], values[2:]),
        "text",
        mixed_prompt(values),
        mixed_prompt(values),
    ]
    for answer, prompt in zip(answers, same, strict=True):
        oracle.assert_same(answer, expected("llama", Request(prompt, max_tokens=6)))
    assert prompt_token_ids == [4, PLACEHOLDER, PLACEHOLDER, 5, PLACEHOLDER]


@pytest.fixture(scope="module")
def scaling_models(tmp_path_factory):
    """Gemma 3 scales inside its embedding module, and Gemma after it."""
    shared = {
        "vocab_size": models.VOCAB_SIZE,
        "hidden_size": models.HIDDEN_SIZE,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "initializer_range": 0.25,
        "eos_token_id": 0,
        "tie_word_embeddings": False,
    }
    configs = {
        "gemma": transformers.GemmaConfig(**shared),
        "gemma3": transformers.Gemma3TextConfig(
            layer_types=["full_attention"] * 2, query_pre_attn_scalar=16, **shared
        ),
    }
    folders = {}
    for name, config in configs.items():
        folders[name] = str(tmp_path_factory.mktemp(name))
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folders[name])
        models.tokenizer("llama").save_pretrained(folders[name])
    return folders


def assert_own_rows_equal_their_tokens(engine, model):
    token_ids = models.prompt(11, 12)
    own = inputs_embeds(model, mixed_prompt(token_ids))[0]
    prompts = [token_ids, mixed_prompt(own), mixed_prompt(token_ids[:3], own[3:9], token_ids[9:]), spoken(12)]
    requests = [Request(prompt, width, max_tokens=6) for width in (1, 3) for prompt in prompts]
    answers = assert_served(engine, requests, model)
    assert answers[0].tokens == answers[1].tokens == answers[2].tokens
    assert answers[4].tokens == answers[5].tokens == answers[6].tokens


@pytest.mark.parametrize("model", ["llama", "gemma3"])
def test_rows_of_the_models_own_table_equal_their_tokens(host, engines, scaling_models, model):
    model = scaling_models.get(model, model)
    assert_own_rows_equal_their_tokens(engines.get(host, model), model)


def test_own_rows_equal_their_tokens_where_the_scale_follows_the_table(engines, scaling_models):
    """TensorRT-LLM's PyTorch backend has no such model."""
    model = scaling_models["gemma"]
    assert_own_rows_equal_their_tokens(engines.get("embedded", model), model)


def test_changing_the_tensor_after_submit_changes_nothing(host, engines):
    def submit_then_overwrite(llm):
        prompts = [spoken(seed) for seed in range(20, 32)]  # more than fit in a batch, so some wait
        futures = [llm.generate_async(prompt, sampling_params(llm, max_tokens=4)) for prompt in prompts]
        for prompt in prompts:
            prompt.parts[1].fill_(float("nan"))
        return [answer_of(future) for future in futures]

    for seed, answer in enumerate(engines.get(host).call(submit_then_overwrite), 20):
        oracle.assert_same(answer, expected("llama", Request(spoken(seed), max_tokens=4)))


def test_every_sample_of_a_request_gets_the_rows(host, engines):
    prompt = spoken(40, 3, 100, 2)
    request = Request(prompt, n=3, temperature=0.001, top_k=2, seed=1, max_tokens=4)
    [answer] = engines.get(host, **CHUNKED).generate([request])
    assert answer.tokens == [expected("llama", Request(prompt, max_tokens=4))[0].token_ids] * 3


def live_rows(count):
    """How many tensors of `count` rows this process holds, on any device."""
    gc.collect()
    shape = (count, models.HIDDEN_SIZE)
    return sum(type(item) is torch.Tensor and item.shape == shape for item in gc.get_objects())


def test_the_rows_are_freed_after_prefill(host, engines):
    def watch(llm):
        prompt = spoken(41, count=37)
        with_callers = live_rows(37)
        params = sampling_params(llm, max_tokens=100, ignore_eos=True)
        result = llm.generate_async(prompt, params, streaming=True)
        del prompt
        next(iter(result))
        generating = live_rows(37)
        result.abort()
        result.result()
        return with_callers, generating

    assert engines.get(host).call(watch) == (1, 0)


class BanAfterPlaceholders:
    def __init__(self, token):
        self.token = token

    def __call__(self, request_id, logits, token_ids, stream, client_id):
        assert all(history[:4] == [4, PLACEHOLDER, PLACEHOLDER, 5] for history in token_ids), token_ids
        logits[..., self.token] = -float("inf")


@pytest.mark.parametrize("width", [1, 3])
def test_a_processor_sees_the_placeholder_and_its_edits_count(host, engines, width):
    prompt = mixed_prompt([4], rows(42, 2), [5])
    banned = expected("llama", Request(prompt, max_tokens=1))[0].token_ids[0]
    request = Request(prompt, width, max_tokens=6, logits_processor=BanAfterPlaceholders(banned))
    right = expected(
        "llama", Request(prompt, width, max_tokens=6), suppress_tokens=[banned], renormalize_logits=True
    )
    oracle.assert_same(engines.get(host).generate([request])[0], right)


class AfterTokens(transformers.LogitsProcessor):
    """Under `inputs_embeds`, `transformers` shows a processor no prompt. This shows it `token_ids`."""

    def __init__(self, token_ids, processor):
        self.token_ids, self.processor = torch.tensor(token_ids), processor

    def __call__(self, input_ids, scores):
        return self.processor(torch.cat([self.token_ids.expand(len(input_ids), -1), input_ids], 1), scores)


@pytest.mark.parametrize("width", [1, 3])
def test_penalties_count_the_tokens_and_skip_the_rows(host, engines, width):
    prompt = spoken(43, 60, 5, 60)
    tokens = prompt.parts[0] + prompt.parts[2]
    penalised = Request(prompt, width, max_tokens=12, repetition_penalty=3.0)
    no_repeats = Request(prompt, width, max_tokens=12, no_repeat_ngram_size=1)
    processors = (
        transformers.RepetitionPenaltyLogitsProcessor(3.0),
        transformers.NoRepeatNGramLogitsProcessor(1),
    )
    for answer, processor in zip(
        engines.get(host).generate([penalised, no_repeats]), processors, strict=True
    ):
        right = expected("llama", penalised, logits_processor=[AfterTokens(tokens, processor)])
        assert right[0].token_ids != expected("llama", penalised)[0].token_ids
        assert answer.tokens == [output.token_ids for output in right]


@pytest.mark.parametrize("width", [1, 3])
def test_stop_tokens_and_text_after_a_prompt_that_ends_in_rows(host, engines, width):
    prompt = mixed_prompt("The", rows(44, 4))
    stop = expected("llama", Request(prompt, width, max_tokens=8))[0].token_ids[3]
    [answer] = assert_served(engines.get(host), [Request(prompt, width, max_tokens=8, stop_token_ids=[stop])])
    assert any(output.stop_reason == stop for output in answer.outputs)
    for output in answer.outputs:
        assert output.text == models.tokenizer("llama").decode(output.token_ids, skip_special_tokens=True)


def test_a_stop_string(host, engines):
    prompt, tokenizer = mixed_prompt("The", rows(44, 4)), models.tokenizer("llama")
    token_ids = expected("llama", Request(prompt, max_tokens=12))[0].token_ids
    stop = next(piece for piece in map(tokenizer.decode, token_ids[2:]) if piece.isascii() and piece.strip())
    [answer] = engines.get(host).generate([Request(prompt, max_tokens=12, stop=stop)])
    assert answer.outputs[0].finish_reason == "stop"
    assert answer.outputs[0].text == tokenizer.decode(token_ids).partition(stop)[0]


def test_log_probabilities_of_the_output_and_of_the_prompt(host, engines):
    prompt = spoken(45)
    [answer] = engines.get(host).generate([Request(prompt, max_tokens=4, logprobs=1, prompt_logprobs=2)])
    [token_ids], output = answer.tokens, answer.outputs[0]
    whole = inputs_embeds("llama", mixed_prompt(*prompt.parts, token_ids[:-1]))
    with torch.no_grad():
        right = models.model("llama")(inputs_embeds=whole).logits[0].log_softmax(-1)
    assert len(output.prompt_logprobs) == 10 and len(output.logprobs) == 4
    for entries, row in [
        *zip(output.prompt_logprobs, right[:10], strict=True),
        *zip(output.logprobs, right[9:], strict=True),
    ]:
        assert row.argmax().item() in entries
        assert entries == pytest.approx({token: row[token].item() for token in entries}, abs=1e-3)


def test_bad_input_is_refused_at_submit_and_the_engine_serves_on(host, engines):
    poisoned = rows(1, 2)
    poisoned[1, 3] = float("nan")
    causes = [
        (mixed_prompt(torch.ones(2, 48)), "hidden size 48, but the model's hidden size is 64"),
        (mixed_prompt(rows(1, 2)[None]), "rank 3"),
        (mixed_prompt("a", poisoned), "NaN"),
        ({"prompt_embeds": rows(1, 2) / 0}, "infinity"),
        ({"prompt_embeds": rows(1, 2).long()}, "dtype torch.int64"),
        (
            {"prompt_embeds": rows(1, 2), "prompt_token_ids": [1, 2], "prompt_embeds_mask": [True, False]},
            "mask",
        ),
        (mixed_prompt(), "empty"),
        (mixed_prompt([1], rows(1, 200)), "201"),
        (mixed_prompt(rows(1, 2), [PLACEHOLDER]), "token id 400, out of range"),
    ]

    def submit_each(llm):
        for prompt, cause in causes:
            with pytest.raises(Exception, match=cause):
                llm.generate_async(prompt, sampling_params(llm, max_tokens=2))

    engine = engines.get(host)
    engine.call(submit_each)
    [stray] = engine.generate([Request([1, PLACEHOLDER], max_tokens=2)])
    assert "out of range" in stray.error
    assert_served(engine, [Request(spoken(46), max_tokens=3)])
