"""`bindings.executor`: the settings of a request, and its results."""

import enum
import json
import pickle
from datetime import timedelta

from ..errors import check
from .values import Struct, float32, integer, integer_rows, integers, struct_of, unsigned64

MAX_BEAM_WIDTH = 1024
MAX_BEAM_WIDTH_ARRAY_LENGTH = 8


def _enum(name, members):
    return enum.Enum(name, members, start=0)


BatchingType = _enum("BatchingType", "STATIC INFLIGHT")
CapacitySchedulerPolicy = _enum("CapacitySchedulerPolicy", "MAX_UTILIZATION GUARANTEED_NO_EVICT STATIC_BATCH")
ContextChunkingPolicy = _enum("ContextChunkingPolicy", "FIRST_COME_FIRST_SERVED EQUAL_PROGRESS")
FinishReason = _enum("FinishReason", "NOT_FINISHED END_ID STOP_WORDS LENGTH TIMED_OUT CANCELLED")
RequestStage = _enum(
    "RequestStage",
    "QUEUED ENCODER_IN_PROGRESS CONTEXT_IN_PROGRESS GENERATION_IN_PROGRESS GENERATION_COMPLETE",
)
RequestType = _enum(
    "RequestType",
    "REQUEST_TYPE_CONTEXT_AND_GENERATION REQUEST_TYPE_CONTEXT_ONLY REQUEST_TYPE_GENERATION_ONLY",
)


def _anything(value):
    return True


def _not_negative(value):
    return value >= 0


# name: (conversion, condition)
_SAMPLING = {
    "beam_width": (integer, lambda value: 0 < value <= MAX_BEAM_WIDTH),
    "top_k": (integer, _not_negative),
    "top_p": (float32, lambda value: 0 < value <= 1),
    "top_p_min": (float32, lambda value: 0 <= value <= 1),
    "top_p_reset_ids": (integer, _not_negative),
    "top_p_decay": (float32, lambda value: 0 < value <= 1),
    "seed": (unsigned64, _anything),
    "temperature": (float32, _not_negative),
    "min_tokens": (integer, _not_negative),
    "beam_search_diversity_rate": (float32, _not_negative),
    "repetition_penalty": (float32, lambda value: value > 0),
    "presence_penalty": (float32, _anything),
    "frequency_penalty": (float32, _anything),
    "prompt_ignore_length": (integer, _not_negative),
    "length_penalty": (float32, _not_negative),
    "early_stopping": (integer, _not_negative),
    "no_repeat_ngram_size": (integer, _not_negative),
    "num_return_sequences": (integer, lambda value: value > 0),
    "min_p": (float32, lambda value: 0 <= value <= 1),
    "beam_width_array": (
        integers,
        lambda widths: (
            len(widths) <= MAX_BEAM_WIDTH_ARRAY_LENGTH and all(0 < w < MAX_BEAM_WIDTH for w in widths)
        ),
    ),
}


class SamplingConfig(Struct):
    __slots__ = ()
    __fields__ = dict.fromkeys(_SAMPLING) | {"beam_width": 1}

    def __store__(self, name, value):
        if value is not None:
            convert, allowed = _SAMPLING[name]
            value = convert(value)
            check(allowed(value), f"{name} is out of range: {value}")
            if name == "num_return_sequences":
                check(self.beam_width == 1 or value <= self.beam_width, "more sequences than beams")
            elif name == "beam_width_array":
                self.__values__["beam_width"] = max([self.beam_width, *value])
        self.__values__[name] = value


class OutputConfig(Struct):
    __slots__ = ()
    __fields__ = dict.fromkeys(
        (
            "return_log_probs",
            "return_context_logits",
            "return_generation_logits",
            "exclude_input_from_output",
            "return_encoder_output",
            "return_perf_metrics",
            "additional_model_outputs",
        )
    )

    def __store__(self, name, value):
        super().__store__(name, value if name == "additional_model_outputs" else bool(value))


class MultimodalInput(Struct):
    __slots__ = ()
    __converters__ = {  # noqa: RUF012
        "multimodal_hashes": integer_rows,
        "multimodal_positions": integers,
        "multimodal_lengths": integers,
    }
    __fields__ = dict.fromkeys(__converters__)


LoraConfig = struct_of("LoraConfig", "task_id weights config")
GuidedDecodingParams = struct_of("GuidedDecodingParams", "guide_type guide")
GuidedDecodingParams.GuideType = enum.Enum(
    "GuideType",
    "JSON JSON_SCHEMA REGEX EBNF_GRAMMAR STRUCTURAL_TAG",
    start=0,
    module="tensorrt_llm.bindings.executor",
    qualname="GuidedDecodingParams.GuideType",
)


class Request(Struct):
    """Takes any attribute, and loses those that are not its own when it is pickled."""

    BATCHED_POST_PROCESSOR_NAME = "batched"
    __fields__ = dict.fromkeys(
        """input_token_ids max_tokens end_id pad_id position_ids bad_words stop_words embedding_bias
        external_draft_tokens_config prompt_tuning_config multimodal_input multimodal_embedding
        mrope_config lora_config lookahead_config kv_cache_retention_config logits_post_processor_name
        logits_post_processor encoder_input_token_ids client_id context_phase_params
        encoder_input_features cross_attention_mask eagle_config skip_cross_attn_blocks
        guided_decoding_params allotted_time_ms cache_salt_id disagg_request_id""".split()  # noqa: SIM905
    ) | {
        "streaming": False,
        "sampling_config": SamplingConfig(),
        "output_config": OutputConfig(),
        "return_all_generated_tokens": False,
        "request_type": RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION,
    }
    __converters__ = {  # noqa: RUF012
        "input_token_ids": integers,
        "max_tokens": integer,
        "end_id": integer,
        "pad_id": integer,
        "bad_words": integer_rows,
        "stop_words": integer_rows,
        "cache_salt_id": unsigned64,
    }

    def __init__(
        self, input_token_ids, max_tokens, *, type=__fields__["request_type"], priority=0.5, **fields
    ):
        super().__init__(input_token_ids, max_tokens, request_type=type, **fields)
        self._validate()

    def __setattr__(self, name, value):
        if name in ("input_token_ids", "max_tokens"):
            raise AttributeError(f"property '{name}' of 'Request' object has no setter")
        super().__setattr__(name, value)

    def __setstate__(self, state):
        super().__setstate__(state)
        self._validate()

    def _validate(self):
        check(self.__values__["input_token_ids"], "the prompt is empty")
        check(self.max_tokens > 0, "max_tokens must be positive")
        if self.guided_decoding_params is not None and self.sampling_config.beam_width > 1:
            raise RuntimeError("[TensorRT-LLM][ERROR] Guided decoding cannot be combined with beam search.")


TimingMetrics = struct_of(
    "TimingMetrics",
    **dict.fromkeys(
        ("arrival_time", "first_scheduled_time", "first_token_time", "last_token_time"), timedelta()
    ),
    kv_cache_transfer_start=timedelta(),
    kv_cache_transfer_end=timedelta(),
    kv_cache_size=0,
)
KvCacheMetrics = struct_of(
    "KvCacheMetrics",
    num_total_allocated_blocks=0,
    num_new_allocated_blocks=0,
    num_reused_blocks=0,
    num_missed_blocks=0,
    kv_cache_hit_rate=0.0,
)
SpeculativeDecodingMetrics = struct_of(
    "SpeculativeDecodingMetrics", acceptance_rate=0.0, total_accepted_draft_tokens=0, total_draft_tokens=0
)
RequestPerfMetrics = struct_of(
    "RequestPerfMetrics",
    "first_iter last_iter iter",
    timing_metrics=TimingMetrics(),
    kv_cache_metrics=KvCacheMetrics(),
    speculative_decoding=SpeculativeDecodingMetrics(),
)
Result = struct_of(
    "Result",
    """cum_log_probs log_probs context_logits generation_logits spec_dec_fast_logits_info encoder_output
    context_phase_params request_perf_metrics""",
    is_final=False,
    output_token_ids=[],
    finish_reasons=[],
    sequence_index=0,
    is_sequence_final=False,
    decoding_iter=0,
    avg_decoded_tokens_per_iter=0.0,
    additional_outputs=[],
)


def deserialize_result(data):
    return pickle.loads(data)


def _to_json_str(stats):
    return json.dumps(stats, default=_as_json)


def _as_json(value):
    if isinstance(value, enum.Enum):
        return value.name
    return {_camel_case(name): field for name, field in value.__values__.items()}


def _camel_case(name):
    first, *rest = name.replace("specdec", "spec_decoding").split("_")
    return first + "".join("MS" if word == "ms" else word.title() for word in rest)


def _stats(name, counters, others=""):
    fields = dict.fromkeys(counters.split(), 0) | dict.fromkeys(others.split())
    return type(name, (Struct,), {"__slots__": (), "__fields__": fields, "to_json_str": _to_json_str})


KvCacheStats = _stats(
    "KvCacheStats",
    """max_num_blocks free_num_blocks used_num_blocks tokens_per_block alloc_total_blocks alloc_new_blocks
    reused_blocks missed_blocks cache_hit_rate""",
)
StaticBatchingStats = _stats(
    "StaticBatchingStats",
    "num_scheduled_requests num_context_requests num_ctx_tokens num_gen_tokens empty_gen_slots",
)
InflightBatchingStats = _stats(
    "InflightBatchingStats",
    """num_scheduled_requests num_context_requests num_gen_requests num_paused_requests num_ctx_tokens
    micro_batch_id avg_num_decoded_tokens_per_iter""",
)
SpecDecodingStats = _stats(
    "SpecDecodingStats",
    """num_draft_tokens num_accepted_tokens num_requests_with_draft_tokens acceptance_length
    iter_latency_ms draft_overhead""",
)
IterationStats = _stats(
    "IterationStats",
    """iter iter_latency_ms new_active_requests_queue_latency_ms num_new_active_requests num_active_requests
    num_queued_requests num_completed_requests max_num_active_requests gpu_mem_usage cpu_mem_usage
    pinned_mem_usage""",
    """timestamp kv_cache_stats cross_kv_cache_stats static_batching_stats inflight_batching_stats
    specdec_stats""",
)
RequestStats = _stats(
    "RequestStats",
    """id context_prefill_position num_generated_tokens avg_num_decoded_tokens_per_iter scheduled paused
    alloc_total_blocks_per_request alloc_new_blocks_per_request reused_blocks_per_request
    missed_blocks_per_request kv_cache_hit_rate_per_request""",
    "stage dis_serving_stats",
)
