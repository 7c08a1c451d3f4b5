"""Which engines get our sampler."""

from __future__ import annotations

from typing import Any

from tensorrt_llm.llmapi.llm_args import SamplerType

from ..telemetry import logger


def takes_over(llm_args: Any) -> bool:
    """False where the engine starts as it would without the overlay."""
    asks_for_another = llm_args.sampler_type == SamplerType.TRTLLMSampler or llm_args.mm_encoder_only
    return not asks_for_another and unserved_feature(llm_args) is None


def reaches_workers(llm_args: Any) -> bool:
    """False where the overlay runs in the caller's process alone, and must leave requests as they are."""
    return llm_args.backend == "pytorch" and llm_args.orchestrator_type != "ray"


def warn_if_stepping_aside(llm_args: Any) -> None:
    """In the caller's process, so that it is said once however many ranks there are."""
    if getattr(llm_args, "backend", None) != "pytorch" or not (feature := unserved_feature(llm_args)):
        return
    if llm_args.max_beam_width > 1 or not reaches_workers(llm_args):
        logger.warning(
            f"tensorrt_llm_ext steps aside: with {feature}, this engine samples as it does without the "
            "import. It serves one beam width, and takes only plain callables as logits processors."
        )


def asking_for_torch_sampler(llm_args: Any) -> Any:
    """A copy of the arguments with which upstream builds a TorchSampler rather than the C++ one."""
    return llm_args.model_copy(update={"sampler_type": SamplerType.TorchSampler})


def unserved_feature(llm_args: Any) -> str | None:
    transceiver, parallel = llm_args.cache_transceiver_config, llm_args.parallel_config
    features = {
        "the Ray orchestrator": llm_args.orchestrator_type == "ray",  # its actors never run the import
        # Draft tokens add rows that the search knows nothing of.
        "speculative decoding": llm_args.speculative_config is not None,
        # The ranks hold different requests, but send their errors in one collective.
        "attention data parallelism": parallel.enable_attention_dp,
        # The first step's scores and sources stay behind on the context server.
        "disaggregated serving": transceiver is not None and transceiver.backend is not None,
        "context parallelism": parallel.cp_size > 1 or "cp_type" in (parallel.cp_config or {}),
    }
    return next((name for name, used in features.items() if used), None)
