"""Checkpoints for the tests, all in float32 so that tokens compare exactly.

"llama", "qwen2" and "gpt2" are tiny, with seeded random weights and a 400-token byte-level tokenizer whose
end token is 0. "smollm2" is the real SmolLM2-135M-Instruct. Any other name is taken as a folder.
"""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 400
HIDDEN_SIZE = 64

_CACHE = (
    Path(tempfile.gettempdir()) / f"tensorrt_llm_ext-test-models-{os.getuid()}-{transformers.__version__}"
)
_TEXT = (
    "The quick brown fox jumps over the lazy dog. It was the best of times, it was the worst of times. "
    'She sells sea shells on the sea shore, and then stops there. {"name": "value", "age": 12, "ok": true} '
    "When in the course of a long search the beams part, each one keeps its own history and its own score. "
    "Pack my box with five dozen liquor jugs. How vexingly quick daft zebras jump, said nobody in particular."
)


@functools.cache
def path(name):
    if name not in ("llama", "qwen2", "gpt2", "smollm2"):
        return str(name)
    return kept(name, functools.partial(_save, name))


def kept(name, save):
    """A folder that outlives the run. `save(folder)` fills it, the first time."""
    folder = _CACHE / name
    if not folder.is_dir():
        _CACHE.mkdir(exist_ok=True)
        save(draft := Path(tempfile.mkdtemp(dir=_CACHE)))
        try:
            os.rename(draft, folder)
        except OSError:  # another test process was quicker
            shutil.rmtree(draft)
    return str(folder)


@functools.cache
def model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(path(name), dtype=torch.float32).eval()


@functools.cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(path(name))


def prompt(seed, length=7):
    """Seeded token ids for the tiny models."""
    return torch.randint(1, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def _save(name, folder):
    is_real = name == "smollm2"
    for part in (model(SMOLLM2), tokenizer(SMOLLM2)) if is_real else (_tiny_model(name), _tiny_tokenizer()):
        part.save_pretrained(folder)


def _tiny_model(name):
    # Large weights make the next token depend sharply on the whole history, so a misread cache shows.
    shared = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.25, "bos_token_id": 0, "eos_token_id": 0}
    if name == "gpt2":
        config = transformers.GPT2Config(n_embd=HIDDEN_SIZE, n_layer=2, n_head=4, n_positions=2048, **shared)
    else:
        config = {"llama": transformers.LlamaConfig, "qwen2": transformers.Qwen2Config}[name](
            hidden_size=HIDDEN_SIZE,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=2048,
            tie_word_embeddings=False,
            **shared,
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _tiny_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_TEXT], trainer)
    assert backend.get_vocab_size() == VOCAB_SIZE
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )
