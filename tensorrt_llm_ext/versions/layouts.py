"""How other versions differ from 1.3.0rc3, for which the patches declare their seams."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..overlay.patch import Seam

if TYPE_CHECKING:
    from ..overlay.source import SourceTree

_EXECUTOR = "_torch.pyexecutor.py_executor"
_ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"
_ENQUEUE = "executor.base_worker:BaseWorker._enqueue_request"
_SAMPLER = "_torch.pyexecutor.sampler"

#: The package that `scripts/stage_upstream.py` adds to a fork.
STAGED_PACKAGE = "decoding"

#: Patches that serve the overlay itself, and have no work once the others are upstream.
OVERLAY_ONLY = frozenset({"worker_startup"})

#: Patches that can't change which token is chosen, and so apply to source that they have not run on.
#: There, any other needs TLLM_EXT_UNTESTED=1.
SMALL = OVERLAY_ONLY | {
    "allreduce_guard",
    "openai_server",
    "pinned_inputs",
    "postprocess_workers",
    "single_step_greedy",
}

#: The August 2026 layout. A declared target, or a name that it must mention, and the seam that does as well.
#: `adapters.py` has the code for each.
EQUIVALENTS: dict[tuple[str, str | None], Seam] = {
    (f"{_SAMPLER}:SampleState", "scheduled_requests"): Seam(f"{_SAMPLER}:SampleState.requests"),
    (f"{_EXECUTOR}:PyExecutor._forward_step_inter_pp", "scheduled_requests"): Seam(
        f"{_EXECUTOR}:PyExecutor._forward_step_inter_pp",
        mentions=("requests", "context_requests_last_chunk", "generation_requests"),
    ),
    (f"{_EXECUTOR}:BatchState.all_requests", None): Seam(f"{_EXECUTOR}:BatchState.scheduled_requests"),
    (f"{_EXECUTOR}:PyExecutor._validate_request", "check_token_id_range"): Seam(
        f"{_EXECUTOR}:PyExecutor._validate_token_id_range", mentions=("check_token_id_range",)
    ),
}

#: Modules whose definitions later went to another package.
MOVED = {"plugin.plugin": "_torch.distributed.allreduce_helper"}

#: Seams that serve the RPC and Ray orchestrators. Version 1.1 has neither, and there they are passed over.
ORCHESTRATOR_SEAMS = ("executor.rpc", "executor.executor:GenerationExecutor.create")

#: Modules that take seconds to import, and that most processes never do. They are wrapped when they load.
LOADED_ON_DEMAND = ("serve.",)

#: What shows that a tree has a patch's fix: our in-place edit, or upstream's own fix. A patch that is staged
#: with a module of decorators is known by that module.
FIXED = {
    "allreduce_guard": Seam("_torch.distributed.ops:AllReduce.forward", mentions=("needs_nccl",)),
    "guided_decoding": Seam(_ENQUEUE, mentions=("with_guide",)),
    "launch_guards": Seam(f"{_EXECUTOR}:PyExecutor._can_queue", mentions=("launch_guard",)),
    "penalties": Seam(_ENQUEUE, mentions=("with_penalties",)),
    "pinned_inputs": Seam(f"{_EXECUTOR}:PyExecutor._wait_for_model_engine_input_copy"),
    "queued_aborts": Seam(
        f"{_EXECUTOR}:PyExecutor._handle_canceled_requests", mentions=("activate_aborted",)
    ),
    "single_step_greedy": Seam(f"{_SAMPLER}:TorchSampler.update_requests", mentions=("host_state", "unpack")),
    "skipped_steps": Seam(f"{_EXECUTOR}:PyExecutor._schedule", mentions=("note_skipped_steps",)),
}

#: Functions of these modules that name any of `STEP_NAMES` decide which rows, positions and cache entries a
#: step uses. A change in one of them makes a version untested, though no patch wraps or calls it.
STEP_MODULES = (
    _EXECUTOR,
    _SAMPLER,
    "_torch.pyexecutor.cuda_graph_runner",
    "_torch.pyexecutor.llm_request",
    "_torch.pyexecutor.model_engine",
    "_torch.pyexecutor.resource_manager",
    "_torch.pyexecutor.scheduler",
    "_torch.attention_backend.trtllm",
)
STEP_NAMES = frozenset(
    {
        "beam_width",
        "cache_indirection",
        "cache_indirection_attention",
        "cache_indirection_buffer",
        "graphs",
        "max_beam_width",
        "micro_batch_scheduler",
        "new_tokens",
        "py_batch_idx",
        "py_seq_slot",
        "sample_state",
        "sampler",
    }
)

#: Where the names that our modules read on upstream's objects are looked for.
NAME_SOURCES = (
    "_torch/pyexecutor/**/*.py",
    "_torch/attention_backend/*.py",
    "_torch/distributed/*.py",
    "_torch/modules/embedding.py",
    "_torch/model_config.py",
    "executor/**/*.py",
    "inputs/*.py",
    "llmapi/*.py",
    "mapping.py",
    "sampling_params.py",
)


def homes(module: str) -> tuple[str, ...]:
    """Where a module's definitions may be: `sampler.py` became `sampler/sampler.py`, as did others."""
    return module, MOVED.get(module, f"{module}.{module.rpartition('.')[2]}")


def is_moot(seam: Seam, tree: SourceTree) -> bool:
    """Whether a seam belongs to a feature that the tree lacks altogether."""
    return (
        seam.target.startswith(ORCHESTRATOR_SEAMS)
        and "orchestrator_type" not in tree.words
        and not tree.has(seam)
    )


def has_fix(patch_name: str, tree: SourceTree) -> bool:
    """Whether the tree has the patch's fix, as we stage it or as `FIXED` describes it."""
    has_decorators = tree.file(f"{STAGED_PACKAGE}.decorators.{patch_name}") is not None
    return has_decorators or (patch_name in FIXED and tree.has(FIXED[patch_name]))


def known_obstacle(tree: SourceTree) -> str | None:
    """Why patches of the sampler and the engine miss their seams, on a layout that we know."""
    if tree.file("_torch.pyexecutor.engine.runners.decoder.inputs") and not tree.find(
        f"{_ENGINE}._prepare_tp_inputs"
    ):
        return "the 1.4 layout builds model inputs in DecoderInputPreparer, outside the engine"
    validation = Seam(f"{_EXECUTOR}:PyExecutor._validate_request", mentions=("max_beam_width",))
    if (
        tree.find(f"{_EXECUTOR}:PyExecutor")
        and not tree.has(validation)
        and not tree.find(f"{_SAMPLER}:SamplerEvent")
    ):
        return (
            "the layout of 1.1 and early 1.2 checks the width in the request queue, and has an older sampler"
        )
    return None
