"""The top level of `bindings`."""

import enum
import time
from datetime import timedelta
from types import SimpleNamespace

from . import executor
from .values import Struct, struct_of

DataType = enum.Enum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8 FP8 BF16 INT64 INT4 NVFP4", start=0)
LayerType = enum.Enum("LayerType", "ATTENTION RECURRENT", start=0)


class LlmRequestState(enum.Enum):
    DISAGG_TRANS_ERROR = -1
    UNKNOWN = 0
    ENCODER_INIT = 1
    DISAGG_CONTEXT_WAIT_SCHEDULER = 7
    DISAGG_GENERATION_INIT = 8
    DISAGG_GENERATION_TRANS_IN_PROGRESS = 9
    CONTEXT_INIT = 10
    DISAGG_CONTEXT_INIT_AND_TRANS = 11
    DISAGG_GENERATION_TRANS_COMPLETE = 12
    GENERATION_IN_PROGRESS = 13
    GENERATION_TO_COMPLETE = 14
    GENERATION_COMPLETE = 20
    DISAGG_CONTEXT_TRANS_IN_PROGRESS = 21
    DISAGG_CONTEXT_COMPLETE = 22
    DISAGG_GENERATION_WAIT_TOKENS = 23


_RENAMED = {"min_tokens": "min_length", "seed": "random_seed"}


class SamplingConfig(Struct):
    """Like the executor's, but most settings are lists of one value."""

    __slots__ = ()
    __fields__ = dict.fromkeys([_RENAMED.get(name, name) for name in executor.SamplingConfig.__fields__]) | {
        "normalize_log_probs": None
    }

    def __init__(self, beam_width=1, external_draft_tokens_config=None):
        if not isinstance(beam_width, executor.SamplingConfig):
            super().__init__(beam_width)
            return
        super().__init__()
        for name, value in beam_width.__values__.items():
            scalar = value is None or name in ("beam_width", "num_return_sequences")
            self.__store__(_RENAMED.get(name, name), value if scalar else [value])

    def __eq__(self, other):
        return isinstance(other, SamplingConfig) and self.__values__ == other.__values__


class ModelConfig(Struct):
    __slots__ = ("_layers",)
    __fields__ = dict.fromkeys(
        """vocab_size num_heads hidden_size data_type num_kv_heads_per_layer size_per_head mlp_hidden_size
        tokens_per_block layer_types use_lora_plugin lora_modules max_lora_rank""".split()  # noqa: SIM905
    )
    # Upstream copies these, and the PyTorch executor sets none.
    max_batch_size = max_beam_width = max_prompt_embedding_table_size = 0
    use_packed_input = use_cross_attention = use_gpt_attention_plugin = False
    compute_context_logits = compute_generation_logits = False
    kv_cache_type, quant_mode = None, SimpleNamespace(value=0)

    def __init__(self, vocab_size, num_layers, num_attention_layers, num_rnn_layers, **fields):
        super().__init__(vocab_size, layer_types=[], **fields)
        self._layers = num_attention_layers

    def num_layers(self):
        return self._layers

    def num_kv_heads(self, layer):
        return self.num_kv_heads_per_layer[layer]

    @property
    def head_size(self):
        return self.size_per_head

    def set_num_kv_heads(self, num_kv_heads):
        self.num_kv_heads_per_layer = [num_kv_heads] * self._layers


WorldConfig = struct_of(
    "WorldConfig",
    """tensor_parallelism pipeline_parallelism context_parallelism rank gpus_per_node device_ids
    enable_attention_dp""",
)
WorldConfig.size = property(lambda self: self.tensor_parallelism * self.pipeline_parallelism)


def steady_clock_now():
    return timedelta(seconds=time.monotonic())
