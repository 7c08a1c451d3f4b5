from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

PATCH = Patch(
    name="penalties",
    fault=(
        "TorchSampler ignores the repetition, presence and frequency penalties, no_repeat_ngram_size, bad "
        "and bad_token_ids, counts the prompt towards min_tokens, and can fail a batch that only partly has "
        "embedding_bias."
    ),
    report="none: found by reading TorchSampler",
    remove_when="upstream's sampler honours all of these fields at every width",
    requires=("logits_processors",),
    relies_on=(
        Seam(
            "sampling_params:SamplingParams",
            mentions=(
                "embedding_bias",
                "repetition_penalty",
                "presence_penalty",
                "frequency_penalty",
                "no_repeat_ngram_size",
                "min_tokens",
            ),
        ),
        Seam(
            "sampling_params:SamplingParams._get_bad_words",
            mentions=("bad", "bad_token_ids", "_bad_word_ids"),
        ),
    ),
    modules=("sampler", "processing_requests", "processing_submit", "response_format"),
)


@PATCH.wraps("llmapi.llm:BaseLLM._prepare_sampling_params", ("sampling_params",))
def prepare_sampling_params(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    return trtllm.processing_submit.with_bad_word_ids(original(llm, *args, **kwargs), llm)


@PATCH.wraps("executor.base_worker:BaseWorker._enqueue_request", ("request",), ("embedding_bias",))
def enqueue_request(
    original: Callable[..., Any], worker: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if trtllm.sampler.sampler_of(worker.engine):
        request = trtllm.processing_requests.with_penalties(request)
    return original(worker, request, *args, **kwargs)


@PATCH.wraps("serve.openai_protocol:CompletionRequest.to_sampling_params", mentions=("prompt_ignore_length",))
def read_completion(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    return trtllm.response_format.counting_only_the_answer(original(request, *args, **kwargs), request)


@PATCH.wraps(
    "serve.openai_protocol:ChatCompletionRequest.to_sampling_params", mentions=("prompt_ignore_length",)
)
def read_chat(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    return trtllm.response_format.counting_only_the_answer(original(request, *args, **kwargs), request)
