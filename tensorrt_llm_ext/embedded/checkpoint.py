"""Loads a Hugging Face checkpoint, and refuses those that `attention` would run wrongly."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_DEFAULT_MAX_SEQ_LEN = 2048


def refusal(config: Any, reason: str) -> ValueError:
    return ValueError(
        f"The embedded host runs decoder models with full attention, and '{config.model_type}' {reason}."
    )


def load_config(name: str, **source: Any) -> Any:
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise OSError(f"The folder '{name}' is not a Hugging Face checkpoint: it has no config.json.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        if os.path.isdir(name):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise OSError(
            f"'{name}' is no folder, and no model that the Hugging Face Hub gave: {cause}"
        ) from error
    if config.is_encoder_decoder:
        raise refusal(config, "is an encoder-decoder model")
    if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise refusal(config, f"has recurrent, hybrid or sparse layers ({', '.join(sorted(others))})")
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if model_class._is_stateful:
            raise refusal(config, "is a recurrent or hybrid model")
    elif not hasattr(config, "auto_map"):
        raise refusal(config, "is not a causal language model")
    return config


def sequence_limit(config: Any, asked: int | None) -> int:
    """The engine's `max_seq_len`. Within its window, sliding attention is full attention."""
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    if asked and positions and asked > positions:
        raise ValueError(f"max_seq_len {asked} is above the {positions} positions that the model has.")
    limit = asked or positions or _DEFAULT_MAX_SEQ_LEN
    for feature, length in _windows(text).items():
        if length and length < limit:
            raise refusal(config, f"uses {feature} past {length} tokens; max_seq_len={length} avoids that")
    return limit


def _windows(config: Any) -> dict[str, int | None]:
    windows = {}
    if set(getattr(config, "layer_types", None) or ()) != {"full_attention"}:
        if getattr(config, "use_sliding_window", True):
            windows["a sliding window"] = getattr(config, "sliding_window", None)
        windows["chunked attention"] = getattr(config, "attention_chunk_size", None)
    # These frequencies follow the longest position in the pass, so one request would change its neighbours.
    rope = getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) == "longrope":
        original = "original_max_position_embeddings"
        windows["other rotary frequencies"] = rope.get(original) or getattr(config, original, None)
    return windows


def load_weights(
    name: str, config: Any, dtype: str | torch.dtype, device: torch.device, **source: Any
) -> torch.nn.Module:
    if dtype == "auto" and device.type == "cpu":
        dtype = torch.float32  # most CPUs have no fast arithmetic in half precision
    if dtype != "auto":
        resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if resolved not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise ValueError(f"dtype must be auto, float32, float16, bfloat16 or float64, got {dtype!r}")
        dtype = resolved
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype, **source)
    except (SafetensorError, RuntimeError) as error:
        raise OSError(f"The weights of '{name}' can't be loaded: {error}") from error
    return model.to(device).eval().requires_grad_(False)


def load_tokenizer(name: str, **source: Any) -> Any:
    """None for a folder that holds only a model."""
    folder = Path(name)
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        return None
    return transformers.AutoTokenizer.from_pretrained(name, **source)


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise ValueError(f"device must be cpu, cuda or cuda:N, got '{device}'")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is '{device}', but PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def end_ids(model: Any, tokenizer: Any) -> list[int]:
    """The tokenizer's end token, then the others of the model's generation config."""
    configured = model.generation_config.eos_token_id
    ids = [
        getattr(tokenizer, "eos_token_id", None),
        *(configured if isinstance(configured, list) else [configured]),
    ]
    return [token for token in dict.fromkeys(ids) if token is not None]
