"""The classes, functions and constants that we take from upstream. Each is imported when it is first used.

So a patch's record can be read without TensorRT-LLM, and a name that a version lacks costs only the patches
that use it.
"""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from .source import UPSTREAM, Site, SourceTree, homes

if TYPE_CHECKING:
    import torch

    from .api import Llm, Output, Params, Payload, Postprocessed, Server, Session
    from .engine import DeviceTensors, Request
    from .lifetime import Intracomm

    class _States(Protocol):
        CONTEXT_INIT: object
        GENERATION_IN_PROGRESS: object
        GENERATION_COMPLETE: object

    class _Reasons(Protocol):
        NOT_FINISHED: object
        END_ID: object
        STOP_WORDS: object
        LENGTH: object
        CANCELLED: object

    class _AllReduceHelper(Protocol):
        def max_workspace_size_auto(self, ranks: int, *, support_deterministic: bool) -> int: ...

    class _ErrorResponse:
        def __init__(self, client_id: int, message: str, request_id: int) -> None: ...


# fmt: off
LlmRequestState: Annotated[_States, "_torch.pyexecutor.llm_request:LlmRequestState"]
FinishReason: Annotated[_Reasons, "_torch.pyexecutor.llm_request:FinishReason"]
LlmResult: Annotated[type[Payload], "_torch.pyexecutor.llm_request:LlmResult"]
Sampler: Annotated[type, "_torch.pyexecutor.sampler:Sampler"]
AsyncWorkerMixin: Annotated[type, "_torch.pyexecutor.sampler:AsyncWorkerMixin"]
SampleStateTensors: Annotated[Callable[..., DeviceTensors], "_torch.pyexecutor.sampler:SampleStateTensors"]
KVCacheManager: Annotated[type, "_torch.pyexecutor.resource_manager:KVCacheManager"]
ResourceManagerType: Annotated[Mapping[str, object], "_torch.pyexecutor.resource_manager:ResourceManagerType"]
CUDA_GRAPH_DUMMY_REQUEST_ID: Annotated[int, "_torch.pyexecutor.cuda_graph_runner:CUDA_GRAPH_DUMMY_REQUEST_ID"]
is_mla: Annotated[Callable[[object], bool], "_torch.pyexecutor.config_utils:is_mla"]
merge_requests_to_llm_requests: Annotated[
    Callable[[object, bool], list[Request]], "_torch.pyexecutor.request_utils:merge_requests_to_llm_requests"
]
is_generator: Annotated[Callable[[object], bool], "_torch.model_config:ModelConfig.is_generation_model"]
TrtllmAttentionMetadata: Annotated[type, "_torch.attention_backend.trtllm:TrtllmAttentionMetadata"]
Embedding: Annotated[type, "_torch.modules.embedding:Embedding"]
allgather: Annotated[Callable[..., torch.Tensor], "_torch.distributed.ops:allgather"]
CustomAllReduceHelper: Annotated[_AllReduceHelper, "_torch.distributed.ops:CustomAllReduceHelper"]
AllReduceStrategy: Annotated[Mapping[str, object], "functional:AllReduceStrategy"]
AllReduceFusionOp: Annotated[Mapping[str, object], "functional:AllReduceFusionOp"]
get_sm_version: Annotated[Callable[[], int], "_utils:get_sm_version"]
mpi_barrier: Annotated[Callable[[], None], "_utils:mpi_barrier"]
mpi_comm: Annotated[Callable[[], Intracomm], "_utils:mpi_comm"]
mpi_rank: Annotated[Callable[[], int], "_utils:mpi_rank"]
SamplerType: Annotated[Mapping[str, str], "llmapi.llm_args:SamplerType"]
CapacitySchedulerPolicy: Annotated[Mapping[str, object], "llmapi.llm_args:CapacitySchedulerPolicy"]
GuidedDecodingParams: Annotated[type[Any], "sampling_params:GuidedDecodingParams"]
RequestError: Annotated[type[Exception], "executor.utils:RequestError"]
ErrorResponse: Annotated[type[_ErrorResponse], "executor.utils:ErrorResponse"]
EventLoopShutdownError: Annotated[type[Exception], "llmapi.utils:AsyncQueue.EventLoopShutdownError"]
Logprob: Annotated[Callable[[float, int | None], object], "executor.result:Logprob"]
CompletionOutput: Annotated[type[Output], "executor.result:CompletionOutput"]
PostprocOutput: Annotated[type[Postprocessed], "executor.postproc_worker:PostprocWorker.Output"]
load_tokenizer: Annotated[Callable[[object, bool, bool], object], "llmapi.llm:ModelLoader.load_hf_tokenizer"]
MultimodalInput: Annotated[Callable[..., object], "inputs.multimodal:MultimodalInput"]
MultimodalParams: Annotated[Callable[..., object], "inputs.multimodal:MultimodalParams"]
DefaultInputProcessor: Annotated[type, "inputs.registry:DefaultInputProcessor"]
# For `verify` and the start-up check, which use the engine as its users do.
LLM: Annotated[Callable[..., Llm], "llmapi.llm:LLM"]
SamplingParams: Annotated[Callable[..., Params], "sampling_params:SamplingParams"]
OpenAIServer: Annotated[Callable[..., Server], "serve.openai_server:OpenAIServer"]
MpiPoolSession: Annotated[Callable[..., Session], "llmapi.mpi_session:MpiPoolSession"]
AllReduce: Annotated[Callable[..., Callable[..., torch.Tensor]], "_torch.distributed.ops:AllReduce"]
RankMapping: Annotated[Callable[..., object], "mapping:Mapping"]
VERSION: Annotated[str, "version:__version__"]
# fmt: on

SITES = {name: Site(re.split("['\"]", text)[-2]) for name, text in __annotations__.items()}

if not TYPE_CHECKING:  # mypy would take any name for one of them

    def __getattr__(name: str) -> object:
        if name not in SITES:
            raise AttributeError(f"module {__name__} has no attribute {name}")
        tree, home = SourceTree(Path(importlib.import_module(UPSTREAM).__path__[0])), SITES[name].module
        module = importlib.import_module(f"{UPSTREAM}.{next(filter(tree.file, homes(home)), home)}")
        found = globals()[name] = functools.reduce(getattr, SITES[name].path, module)
        return found
