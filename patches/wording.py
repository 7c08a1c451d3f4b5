"""The order of the commits, and what the staged package says differently from the overlay."""

#: Small fixes go first. Each patch follows those that it needs, and any that is not here goes last.
ORDER = (
    *("allreduce_guard", "pinned_inputs", "pipeline_reuse", "skipped_steps", "postprocess_workers"),
    *("single_step_greedy", "openai_server", "dead_loop", "prompt_embeds", "beam_sampler", "queued_aborts"),
    *("mixed_widths", "startup", "launch_guards", "logits_processors", "penalties", "guided_decoding"),
)

_EXECUTOR = "tensorrt_llm._torch.pyexecutor"

#: The class that each of our Protocols describes. Any other becomes `Any`.
TYPES = {
    "AllReduce": "tensorrt_llm._torch.distributed.AllReduce",
    "AllReduceParams": "tensorrt_llm.functional.AllReduceParams",
    "AttentionMetadata": "tensorrt_llm._torch.attention_backend.trtllm.TrtllmAttentionMetadata",
    "Batch": f"{_EXECUTOR}.scheduler.ScheduledRequests",
    "Cache": f"{_EXECUTOR}.resource_manager.KVCacheManager",
    "CapacityScheduler": f"{_EXECUTOR}.scheduler.CapacityScheduler",
    "Communicator": "tensorrt_llm._torch.distributed.Distributed",
    "Embedding": "tensorrt_llm._torch.modules.embedding.Embedding",
    "Event": f"{_EXECUTOR}.sampler.SamplerEvent",
    "Executor": f"{_EXECUTOR}.py_executor.PyExecutor",
    "GraphRunner": f"{_EXECUTOR}.cuda_graph_runner.CUDAGraphRunner",
    "Guide": "tensorrt_llm.sampling_params.GuidedDecodingParams",
    "GuidedDecoder": f"{_EXECUTOR}.guided_decoder.GuidedDecoder",
    "HttpRequest": "tensorrt_llm.serve.openai_protocol.OpenAIBaseModel",
    "Llm": "tensorrt_llm.llmapi.llm.BaseLLM",
    "LlmArgs": "tensorrt_llm.llmapi.llm_args.TorchLlmArgs",
    "MicroBatchScheduler": f"{_EXECUTOR}.scheduler.MicroBatchScheduler",
    "Model": "torch.nn.Module",
    "ModelEngine": f"{_EXECUTOR}.model_engine.PyTorchModelEngine",
    "NativeCache": "tensorrt_llm.bindings.internal.batch_manager.KVCacheManager",
    "Output": "tensorrt_llm.executor.result.CompletionOutput",
    "Params": "tensorrt_llm.sampling_params.SamplingParams",
    "Payload": f"{_EXECUTOR}.llm_request.LlmResult",
    "PretrainedConfig": "transformers.PretrainedConfig",
    "Request": f"{_EXECUTOR}.llm_request.LlmRequest",
    "Response": f"{_EXECUTOR}.llm_request.LlmResponse",
    "ResponseFormat": "tensorrt_llm.serve.openai_protocol.ResponseFormat",
    "Result": "tensorrt_llm.executor.result.GenerationResultBase",
    "Sampler": f"{_EXECUTOR}.sampler.TorchSampler",
    "SampleState": f"{_EXECUTOR}.sampler.SampleState",
    "Server": "tensorrt_llm.serve.openai_server.OpenAIServer",
    "Session": "tensorrt_llm.llmapi.mpi_session.MpiSession",
    "Submission": "tensorrt_llm.executor.request.GenerationRequest",
    "Tokenizer": "tensorrt_llm.llmapi.tokenizer.TokenizerBase",
    "Worker": "tensorrt_llm.executor.base_worker.BaseWorker",
}

#: These take the place of the overlay's modules of those names.
MODULES = {
    "": '"""Beam search, logits processors and embedding prompts for the PyTorch executor."""\n',
    "patches": '"""What the executor, the LLM API and the server call, by feature."""\n',
    "seams": '"""What the features share: their state on requests and engines, and helpers."""\n',
    "settings": '''"""The environment variables of this package."""

import math
import os
from typing import NamedTuple

COMPILE_SECONDS = "TLLM_EXT_COMPILE_SECONDS"


class Settings(NamedTuple):
    #: The values of beam buffers are checked before each pass.
    check: bool
    #: How long a new constraint may take to compile.
    compile_seconds: float


def read() -> Settings:
    seconds = float(os.environ.get(COMPILE_SECONDS, "").strip() or 3)
    if not 0 < seconds < math.inf:
        raise ValueError(f"{COMPILE_SECONDS} is {seconds}, but must be a number of seconds above 0")
    check = os.environ.get("TLLM_EXT_CHECK", "").strip().lower() in ("1", "true", "yes", "on")
    return Settings(check, seconds)
''',
    "seams.names": '''"""The executor's names, imported on first use: its modules import this package."""

import functools
import importlib

_WHERE = {}


def __getattr__(name: str) -> object:
    if name not in _WHERE:
        raise AttributeError(f"module {__name__} has no attribute {name}")
    module, _, path = _WHERE[name].partition(":")
    owner = importlib.import_module(f"tensorrt_llm.{module}")
    found = globals()[name] = functools.reduce(getattr, path.split("."), owner)
    return found
''',
}

#: These go at the end of a module.
ADDED = {
    "seams.scopes": '''

def nested(*scopes: Scope) -> Scope:
    """The scopes as one, the first outermost."""
    found = NOTHING
    for scope in scopes:
        if scope is not NOTHING:
            found = scope if found is NOTHING else _both(found, scope)
    return found


@contextlib.contextmanager
def _both(outer: Scope, inner: Scope) -> Iterator[None]:
    with outer, inner:
        yield
'''
}

#: Code for later versions. Each goes, unless the checkout has the word.
ONLY_WITH = {
    "validate_request": r"    def validate_request\(.*\n(        .*\n)+",
    "release_request": r"    def release_request\(.*\n(        .*\n)+",
    "max_num_seq_slots": r'    if .*\n.*"max_num_seq_slots".*\n',
    "prefill_cuda_graph_backend": r'    if .*"prefill_cuda_graph_backend".*\n.*\n',
}

#: Patterns and their replacements, in order.
WORDS = {
    r"@PATCH.on\(startup.CREATING\)\n": "",
    r" (and not|or) why_aside\(llm_args\)": "",
    r"\(handler,\) = (\w+)\.handlers\n +handler\(": r"tell(\1, ",
    r'    """Where upstream takes `prompt_embeds` itself.*\n': "",
    r"(?<!def )_untyped\(((?:[^()]|\([^()]*\))*)\)": r"\1",
    rf"class (\w+)\(({'|'.join(TYPES)}), Protocol\):\n(?: {{8}}.*\n)+": r"\1 = \2\n",
    r"\nA handler refuses a request": r"\nA feature refuses a request",
    "What a handler returns": "What a feature returns",
    # The executor's modules import these.
    r"\b_(GENERATING_PATHS|NOBODY)\b": r"\1",
    r"(async def |partial\()_answer\b": r"\1answer_request",
    r"(?<=getattr\(result, )_KEPT": '"_cached_prompt_logprobs"',
    r" *# Before 1\.3 .*\n|  # 1\.3 serves it so.*": "",
    r'(?m)^( *"""[^"\n]*[\])`])"""$': r'\1."""',
    r"\{UPSTREAM\}": "tensorrt_llm",
    r"# mypy: allow-.*\n": "",
    r"  # (mypy would|a later version|later versions have|1\.\d has|its actors never).*": "",
    r' *"""Called only by versions .*\n': "",
    r'(?s)"""The interfaces that differ .*?"""': '"""Small operations on the executor\'s objects."""',
    r" Its modules take seconds to import, .* as they load\.": "",
    r"(,|, at every width and) o[fn] (either host|both hosts),?": "",
    r" of either host|; the modules serve the hosts": "",
    "A host (?=turns|drives)": "The executor ",
    "several patches": "several features",
    "where the overlay runs in the caller's process alone, and must leave requests as they are": (
        "for the backends and orchestrators whose requests must be left as they are"
    ),
    "samples as it would without the overlay": "keeps another sampler",
    "tensorrt_llm_ext steps aside: with": "With",
    r'samples as it does without the ("\s*")import\. ': r"keeps its own sampler. \1",
    ": the overlay does not reach its workers": "",
    "tensorrt_llm_ext": "tensorrt_llm.decoding",
    "UpstreamCall": "PlainCall",
    r"\bupstream's (own )?": "the existing ",
    r"\bUpstream's (own )?": "The existing ",
    r"\bupstream\b": "the existing code",
    r"\bUpstream\b": "The existing code",
    # Their linter wants a docstring's first sentence on a line of its own.
    r'(?m)^( *)"""((?:(?!""").)+?\.) ((?:(?!""").)+)\n *(?=\S)': r'\1"""\2\n\n\1\3\n\1',
    r'(?ms)^( *"""(?:(?!""")[^\n])+\n *(?!""")\S.*?""")$': r"\1  # noqa: D205",
}
