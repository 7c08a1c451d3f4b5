"""`bindings.executor`: the settings of an engine. They only hold what they are given."""

import enum

from .executor import CapacitySchedulerPolicy
from .values import Struct, struct_of

AdditionalModelOutput = struct_of("AdditionalModelOutput", "name", gather_context=False)
CacheTransceiverConfig = struct_of(
    "CacheTransceiverConfig",
    "backend max_tokens_in_buffer kv_transfer_timeout_ms kv_transfer_sender_future_timeout_ms",
)
DynamicBatchConfig = struct_of(
    "DynamicBatchConfig",
    "enable_batch_size_tuning enable_max_num_tokens_tuning dynamic_batch_moving_average_window",
)
ExtendedRuntimePerfKnobConfig = struct_of(
    "ExtendedRuntimePerfKnobConfig",
    "multi_block_mode enable_context_fmha_fp32_acc cuda_graph_mode cuda_graph_cache_size",
)
KvCacheConfig = struct_of(
    "KvCacheConfig",
    """enable_block_reuse max_tokens max_attention_window sink_token_length free_gpu_memory_fraction
    host_cache_size onboard_blocks cross_kv_cache_fraction secondary_offload_min_priority
    event_buffer_max_size enable_partial_reuse copy_on_partial_reuse use_uvm
    attention_dp_events_gather_period_ms max_gpu_total_bytes""",
)
PeftCacheConfig = struct_of(
    "PeftCacheConfig",
    """num_host_module_layer num_device_module_layer optimal_adapter_size max_adapter_size num_put_workers
    num_ensure_workers num_copy_streams max_pages_per_block_host max_pages_per_block_device
    device_cache_percent host_cache_size lora_prefetch_dir""",
)
PromptTuningConfig = struct_of("PromptTuningConfig", "embedding_table input_token_extra_ids")
SchedulerConfig = struct_of(
    "SchedulerConfig",
    capacity_scheduler_policy=CapacitySchedulerPolicy.GUARANTEED_NO_EVICT,
    context_chunking_policy=None,
    dynamic_batch_config=None,
)


class ExecutorConfig(Struct):
    """It carries the engine's settings in 1.0.0. It takes any attribute, and keeps them when pickled."""

    __fields__ = dict.fromkeys(
        """max_beam_width scheduler_config kv_cache_config enable_chunked_context max_batch_size
        max_num_tokens parallel_config peft_cache_config logits_post_processor_config decoding_config
        max_queue_size guided_decoding_config cache_transceiver_config gather_generation_logits
        fail_fast_on_attention_window_too_large""".split()  # noqa: SIM905
    ) | {"iter_stats_max_iterations": 1000, "request_stats_max_iterations": 0}

    def __getstate__(self):
        return self.__values__, vars(self)

    def __setstate__(self, state):
        super().__setstate__(state)
        vars(self).update(state[1])


LogitsPostProcessorConfig = struct_of(
    "LogitsPostProcessorConfig", "processor_map processor_batched", replicate=True
)
ParallelConfig = struct_of("ParallelConfig", "device_ids participant_ids")


class LookaheadDecodingConfig(Struct):
    __slots__ = ()
    __fields__ = dict.fromkeys(("max_window_size", "max_ngram_size", "max_verification_set_size"))
    get_default_lookahead_decoding_window = staticmethod(lambda: 4)
    get_default_lookahead_decoding_ngram = staticmethod(lambda: 3)
    get_default_lookahead_decoding_verification_set = staticmethod(lambda: 4)


class GuidedDecodingConfig(Struct):
    __slots__ = ()
    __fields__ = dict.fromkeys(("backend", "encoded_vocab", "tokenizer_str", "stop_token_ids"))
    GuidedDecodingBackend = enum.Enum("GuidedDecodingBackend", "XGRAMMAR LLGUIDANCE", start=0)


class DecodingMode(Struct):
    __slots__ = ()
    __fields__ = dict.fromkeys(("name",))
    TopKTopP = classmethod(lambda cls: cls("TopKTopP"))
    BeamSearch = classmethod(lambda cls: cls("BeamSearch"))

    def isBeamSearch(self):
        return self.name == "BeamSearch"


class DecodingConfig:
    """The first native object that `TRTLLMSampler` makes."""

    def __init__(self, *args, **kwargs):
        raise NotImplementedError(
            "TRTLLMSampler is written in C++ and cannot run on the stand-in: use sampler_type='TorchSampler'."
        )
