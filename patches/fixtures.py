"""A tiny random Llama, engines that serve it, and what `transformers` generates with it."""

import contextlib

import pytest
import tokenizers
import torch
import transformers
from tensorrt_llm import LLM, SamplingParams

VOCAB_SIZE = 256


@pytest.fixture(scope="session")
def model():
    torch.manual_seed(0)
    # Large weights make each token depend sharply on the whole history, so that a misread cache shows.
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, initializer_range=0.2, eos_token_id=0, **shape)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def model_dir(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token=alphabet[0]).save_pretrained(
        folder
    )
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def start(model_dir):
    """`start(**arguments)` gives a small `LLM`, which is shut down after the test."""
    small = {
        "max_batch_size": 8,
        "max_num_tokens": 256,
        "max_seq_len": 128,
        "kv_cache_config": {"max_tokens": 8192},
    }
    with contextlib.ExitStack() as engines:
        yield lambda **arguments: engines.enter_context(LLM(model_dir, **small | arguments))


@pytest.fixture
def prompt():
    """`prompt(seed, length)` gives token ids."""

    def make(seed, length=7):
        return torch.randint(1, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()

    return make


@pytest.fixture
def params():
    """`params(width, max_tokens, **fields)` asks for all the beams, with no end token."""

    def make(width=1, max_tokens=8, **fields):
        beams = {"use_beam_search": True, "n": width} if width > 1 else {}
        return SamplingParams(**{"max_tokens": max_tokens, "ignore_eos": True} | beams | fields)

    return make


@pytest.fixture
def check(model):
    """`check(result, prompt, width, max_tokens, **settings)` compares a result's tokens with `generate`'s."""

    def compare(result, token_ids, width=1, max_tokens=8, **settings):
        beams = (
            {"num_beams": width, "num_return_sequences": width, "length_penalty": 0.0} if width > 1 else {}
        )
        expected = model.generate(
            torch.tensor([token_ids]), max_new_tokens=max_tokens, eos_token_id=None, **beams | settings
        )
        outputs = result.result(timeout=120).outputs
        assert [list(output.token_ids) for output in outputs] == expected[:, len(token_ids) :].tolist()

    return compare
