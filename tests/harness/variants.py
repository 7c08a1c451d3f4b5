"""Tiny models beyond the plain Llama: LoRA adapters, an FP8 cache, a sliding window and mRoPE."""

import copy
import functools
import json
import zlib
from pathlib import Path

import safetensors.torch
import torch
import transformers

from . import models, requests

RANK = 8
WINDOW = 16
_EDITION = zlib.crc32(Path(__file__).read_bytes())  # the folders outlive a change of this file
_PROJECTIONS = {
    **{f"attn_{name}": f"{name}_proj" for name in "qkv"},
    "attn_dense": "o_proj",
    "mlp_h_to_4h": "gate_proj",
    "mlp_gate": "up_proj",
    "mlp_4h_to_h": "down_proj",
}
#: Arguments of `LLM(...)`.
LORA = {"lora_config": {"lora_target_modules": list(_PROJECTIONS), "max_lora_rank": RANK, "max_loras": 2}}
FP8 = {"kv_cache_config": {"dtype": "fp8"}}
SLIDING = {"attn_backend": "TRTLLM"}


def _kept(save):
    """Turns `save(folder, *args)` into a function of `args` that returns the folder, made once."""

    @functools.wraps(save)
    def path(*args):
        def seeded(folder):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(args[0] if args else 0)
                save(folder, *args)

        return models.kept("_".join(map(str, (save.__name__, *args, _EDITION))), seeded)

    return path


@_kept
def adapter(folder, number):
    """A LoRA adapter, in PEFT's format, on every projection of "llama"."""
    weights = {}
    for name, layer in models.model("llama").named_modules():
        if name.endswith(tuple(_PROJECTIONS.values())):
            weights[f"base_model.model.{name}.lora_A.weight"] = torch.randn(RANK, layer.in_features) / 5
            weights[f"base_model.model.{name}.lora_B.weight"] = torch.randn(layer.out_features, RANK) / 5
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": list(_PROJECTIONS.values())}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@_kept
def merged(folder, number):
    """The oracle's model for that adapter: "llama" with it added to the weights."""
    model = copy.deepcopy(models.model("llama")).requires_grad_(False)
    weights = safetensors.torch.load_file(Path(adapter(number), "adapter_model.safetensors"))
    for name, layer in model.named_modules():
        if (down := weights.get(f"base_model.model.{name}.lora_A.weight")) is not None:
            layer.weight += weights[f"base_model.model.{name}.lora_B.weight"] @ down
    model.save_pretrained(folder)
    models.tokenizer("llama").save_pretrained(folder)


def generate_with_adapters(engine, batch, numbers):
    """Like `engine.generate(batch)`, with the number of an adapter, or None, for each request."""
    return engine.call(
        _generate_with_adapters, batch, [n and (f"adapter{n}", n, adapter(n)) for n in numbers]
    )


def _generate_with_adapters(llm, batch, adapters):
    from tensorrt_llm.executor.request import LoRARequest

    futures = [
        llm.generate_async(
            request.prompt,
            requests.sampling_params(llm, **request.fields),
            lora_request=chosen and LoRARequest(*chosen),
        )
        for request, chosen in zip(batch, adapters, strict=True)
    ]
    return [requests.answer_of(future) for future in futures]


class Fp8Cache(transformers.DynamicCache):
    """For the oracle: `oracle.expected(model, request, past_key_values=Fp8Cache())`, a new one each time."""

    def update(self, keys, values, *args, **kwargs):
        keys, values = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values))
        return super().update(keys, values, *args, **kwargs)


_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": models.VOCAB_SIZE,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "initializer_range": 0.25,
    "tie_word_embeddings": False,
}


@_kept
def sliding(folder):
    """A Gemma 3 whose first layer sees the last `WINDOW` tokens. By default the cache keeps them all."""
    layers = ["sliding_attention", "full_attention"]
    config = transformers.Gemma3TextConfig(**_SHAPE, head_dim=16, sliding_window=WINDOW, layer_types=layers)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    models.tokenizer("llama").save_pretrained(folder)


# The real processor wants torchvision, for videos.
_PROCESSOR = '''
import sys

import torch
from transformers import BatchFeature, ProcessorMixin, Qwen2VLImageProcessor

START, IMAGE = 398, 399
# Upstream would size its memory with images from 16384 pixels square down. Have it use text.
if model := sys.modules.get("tensorrt_llm._torch.models.modeling_qwen2vl"):
    model.Qwen2VLInputProcessorBase.get_dummy_prompt = lambda self, length: {"prompt": "1 " * min(length, 16)}


class Processor(ProcessorMixin):
    """A text is token ids with spaces between them. Its image, if it has one, goes in front."""

    attributes = ["tokenizer"]
    tokenizer_class = "AutoTokenizer"
    image_processor = Qwen2VLImageProcessor(patch_size=2, min_pixels=16)

    def __init__(self, tokenizer, **options):
        super().__init__(tokenizer)

    def _get_num_multimodal_tokens(self, sizes, **options):
        return {"num_image_tokens": [height * width // 16 for height, width in sizes]}

    def __call__(self, text, images=None, **options):
        pixels = dict(self.image_processor(images, return_tensors="pt")) if images else {}
        front = [START] + [IMAGE] * (len(pixels["pixel_values"]) // 4) if images else []
        ids = torch.tensor([front + [min(int(word), START - 4) for word in text[0].split()]])
        return BatchFeature({"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels})
'''


@_kept
def qwen2_vl(folder):
    """A model with mRoPE. It takes the prompts of `image_prompt`."""
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    marks = {"vision_end_token_id": 396, "video_token_id": 397, "vision_start_token_id": 398}
    rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
    fields = (
        _SHAPE
        | marks
        | {"image_token_id": 399, "vision_token_id": 395, "rope_theta": 100.0, "rope_scaling": rope}
    )
    config = transformers.Qwen2VLConfig(**copy.deepcopy(fields), vision_config=vision)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    kind = {"model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"]}
    # As the published checkpoints have it.
    flat = fields | kind | {"vision_config": vision, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(flat))
    models.tokenizer("llama").save_pretrained(folder)
    (folder / "processing.py").write_text(_PROCESSOR)
    (folder / "processor_config.json").write_text('{"auto_map": {"AutoProcessor": "processing.Processor"}}')


def image_prompt(seed, side):
    """An image of `side` by `side` tokens, then text. Later positions lag by side * (side - 1)."""
    from PIL import Image

    pixels = torch.randint(256, (4 * side, 4 * side, 3), generator=torch.Generator().manual_seed(seed))
    image = Image.fromarray(pixels.byte().numpy())
    return {"prompt": " ".join(map(str, models.prompt(seed))), "multi_modal_data": {"image": [image]}}


def expected_with_image(request):
    """The tokens that `transformers` gives a request for `qwen2_vl` that has `end_id=-1`."""
    processor = transformers.AutoProcessor.from_pretrained(qwen2_vl(), trust_remote_code=True)
    inputs = processor([request.prompt["prompt"]], request.prompt["multi_modal_data"]["image"])
    width = request.fields.get("best_of", 1)
    beams = {"num_beams": width, "num_return_sequences": width, "length_penalty": 0.0} if width > 1 else {}
    model = transformers.Qwen2VLForConditionalGeneration.from_pretrained(qwen2_vl())
    model.generation_config.eos_token_id = None
    sequences = model.generate(
        **inputs, **beams, max_new_tokens=request.fields["max_tokens"], do_sample=False
    )
    return sequences[:, inputs["input_ids"].shape[1] :].tolist()
