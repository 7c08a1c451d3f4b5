from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Finding, Patch, Seam, State
from ..overlay.source import SourceTree

_SAMPLER = "_torch.pyexecutor.sampler"


def probe(tree: SourceTree) -> Finding | None:
    def has(owner: str, field: str) -> bool:
        return tree.find(f"{_SAMPLER}:{owner}.{field}") is not None

    def stays_behind(flag: str) -> bool:
        return has("SampleStateTorch", flag) and not has("SampleStateTensorsHostTorch", flag)

    if stays_behind("single_step_greedy") or stays_behind("use_host_stop_criteria"):
        return None
    if has("SampleStateTensorsHostTorch", "single_step_greedy"):
        return Finding(State.ALREADY_UPSTREAM, "the flag is on the host tensors")
    return Finding(State.NOT_NEEDED, "the sampler has no greedy fast path")


PATCH = Patch(
    name="single_step_greedy",
    fault=(
        "The flag that tells how the host tensors are laid out does not travel with them, so every pipeline "
        "rank but the last raises TypeError on a greedy step."
    ),
    report="TensorRT-LLM PR 17828",
    remove_when="single_step_greedy is a field of SampleStateTensorsHostTorch",
    requires=("worker_startup",),
    modules=("host_state",),
    probe=probe,
    relies_on=(Seam(f"{_SAMPLER}:TorchSampler.get_cache_indirection"),),
)


@PATCH.wraps(f"{_SAMPLER}:TorchSampler.sample_async", mentions=("host",))
def sample_async(original: Callable[..., Any], sampler: Any, *args: Any, **kwargs: Any) -> Any:
    state = original(sampler, *args, **kwargs)
    trtllm.host_state.pack(sampler, state)
    return state


@PATCH.wraps(f"{_SAMPLER}:TorchSampler.update_requests", ("state",), ("host",))
def update_requests(original: Callable[..., Any], sampler: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    trtllm.host_state.unpack(sampler, state)
    return original(sampler, state, *args, **kwargs)
