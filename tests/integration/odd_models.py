"""Tiny checkpoints with one unusual trait each."""

import pytest
import torch
import transformers

from tests.harness import models

WINDOW = 48


def save(folder, config_class, **fields):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "max_position_embeddings": 256}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": models.VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0}
    config = config_class(
        **sizes | counts | tokens | fields, initializer_range=0.25, tie_word_embeddings=False
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    models.tokenizer("llama").save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def sliding_model(tmp_path_factory):
    """Its first layer attends to the last `WINDOW` tokens."""
    layers = ["sliding_attention", "full_attention"]
    folder = tmp_path_factory.mktemp("sliding")
    return save(folder, transformers.Gemma3TextConfig, sliding_window=WINDOW, layer_types=layers)


@pytest.fixture(scope="session")
def unaligned_model(tmp_path_factory):
    """A row of its hidden states is not a multiple of 16 bytes."""
    fields = {"hidden_size": 66, "num_attention_heads": 2}
    return save(tmp_path_factory.mktemp("unaligned"), transformers.LlamaConfig, **fields)
