"""TensorRT-LLM's `LLM` API over a Hugging Face model on one device, with no need for TensorRT-LLM."""

from .. import extras

try:
    from .llm import LLM
    from .outputs import CompletionOutput, Logprob
    from .params import GuidedDecodingParams, KvCacheConfig, SamplingParams
    from .results import RequestError, RequestOutput
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(extras.explain(error), name=error.name) from None

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]
