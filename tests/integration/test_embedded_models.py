"""Which checkpoints the embedded host runs, and which it refuses."""

import shutil

import pytest
import torch
import transformers

from tensorrt_llm_ext.embedded import LLM, RequestError, SamplingParams
from tests.harness import models, oracle
from tests.harness.requests import Request, generate

_TINY = {
    "vocab_size": models.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.25,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def save(folder, model_type, **settings):
    """A checkpoint without a tokenizer."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_TINY | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"head_dim": 32}),
        ("gemma", {"head_dim": 16, "tie_word_embeddings": False}),
        ("granite", {"logits_scaling": 2.0, "attention_multiplier": 0.1}),
        ("gpt_neox", {"hidden_size": 256, "initializer_range": 0.1}),  # wide enough for packed weights
        ("mixtral", {"num_local_experts": 4}),
        ("mistral", {"sliding_window": 32}),  # no shorter than max_seq_len
    ],
)
def test_other_architectures_equal_transformers(tmp_path, model_type, settings):
    folder = save(tmp_path, model_type, **settings)
    requests = [Request(models.prompt(width, 4 + width), width, max_tokens=12) for width in (1, 3)]
    oracle.assert_matches(folder, requests, generate(LLM(folder, max_beam_width=3, max_seq_len=32), requests))


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("mistral", {"sliding_window": 32}, "sliding window past 32 tokens; max_seq_len=32"),
        ("mamba", {}, "recurrent"),
        ("qwen3_next", {}, "recurrent"),
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "not a causal language model"),
    ],
)
def test_others_are_refused_by_name_before_their_weights_load(tmp_path, model_type, settings, reason):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"'{model_type}' .*{reason}"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gemma2", {"head_dim": 16}, "caps its attention scores"),
        ("bloom", {}, "attention interface"),
        ("bert", {}, "attention"),
        ("marian", {"decoder_layers": 1, "decoder_start_token_id": 0}, "position ids|encoder-decoder"),
    ],
)
def test_attention_that_is_not_plain_is_refused_by_name(tmp_path, model_type, settings, reason):
    with pytest.raises(ValueError, match=f"'{model_type}' .*({reason})"):
        LLM(save(tmp_path, model_type, **settings))


def test_without_a_tokenizer_prompts_are_ids(tmp_path):
    llm = LLM(save(tmp_path, "llama"))
    output = llm.generate([1, 2], SamplingParams(max_tokens=3)).outputs[0]
    assert (output.length, output.text) == (3, "")
    for prompt, params in (("text", None), ([1], SamplingParams(stop="a"))):
        with pytest.raises(RequestError, match="tokenizer"):
            llm.generate(prompt, params)
    assert LLM(tmp_path, tokenizer=models.path("llama")).generate("text").outputs[0].text


@pytest.mark.parametrize("width", [1, 3])
def test_the_generation_configs_other_end_tokens_stop_too(tmp_path, width):
    request = Request(models.prompt(1), width, max_tokens=12)
    token = oracle.expected_tokens("llama", Request(request.prompt))[0][0]
    shutil.copytree(models.path("llama"), tmp_path, dirs_exist_ok=True)
    transformers.GenerationConfig(eos_token_id=[0, token]).save_pretrained(tmp_path)
    answers = generate(LLM(tmp_path, max_beam_width=3), [request])
    oracle.assert_matches(
        "llama", [Request(request.prompt, width, max_tokens=12, stop_token_ids=[token])], answers
    )
    assert answers[0].outputs[0].stop_reason == token


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
def test_half_precision_scores_its_beams_nearly_as_float32_does(dtype):
    llm = LLM(models.path("llama"), max_beam_width=3, dtype=dtype)
    for output in llm.generate([5, 6], SamplingParams(max_tokens=6, n=3, use_beam_search=True)).outputs:
        ids = torch.tensor([5, 6, *output.token_ids])
        log_probs = models.model("llama")(ids[None]).logits[0, 1:-1].log_softmax(1)
        assert output.cumulative_logprob == pytest.approx(
            log_probs.gather(1, ids[2:, None]).sum().item(), abs=0.7
        )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_beam_width": 0}, "max_beam_width"),
        ({"max_seq_len": 5000}, "5000 is above the 2048"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "gpu"}, "device"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        LLM(models.path("llama"), **settings)
