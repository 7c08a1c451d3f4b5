"""Which engines get our sampler."""

from __future__ import annotations

from typing import Any

from tensorrt_llm.llmapi.llm_args import SamplerType


def takes_over(engine: Any, llm_args: Any, mapping: Any) -> bool:
    """False where upstream's own choice stands. Raises for a beam engine that can't mix widths rightly."""
    if (
        llm_args.sampler_type == SamplerType.TRTLLMSampler
        or llm_args.mm_encoder_only
        or not engine.model.model_config.is_generation
    ):
        return False
    feature = _unserved_feature(engine, llm_args, mapping)
    if feature and engine.max_beam_width > 1:
        raise ValueError(
            f"Mixed beam widths can't be served with {feature}. Start the engine with max_beam_width=1, "
            'or with sampler_type="TRTLLMSampler" for one fixed width.'
        )
    return feature is None


def asking_for_torch_sampler(llm_args: Any) -> Any:
    """A copy of the arguments with which upstream builds a TorchSampler rather than the C++ one."""
    return llm_args.model_copy(update={"sampler_type": SamplerType.TorchSampler})


def _unserved_feature(engine: Any, llm_args: Any, mapping: Any) -> str | None:
    transceiver = llm_args.cache_transceiver_config
    features = {
        # Draft tokens add rows that the search knows nothing of.
        "speculative decoding": engine.spec_config is not None,
        # The ranks schedule apart, and would run different widths in one collective.
        "attention data parallelism": mapping.enable_attention_dp,
        # The first step's scores and sources stay behind on the context server.
        "disaggregated serving": transceiver is not None and transceiver.backend is not None,
        "context parallelism": mapping.cp_size > 1 or "cp_type" in mapping.cp_config,
    }
    return next((name for name, used in features.items() if used), None)
