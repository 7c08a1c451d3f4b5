"""LoRA's adapters, after batch_manager/peftCacheManager.cpp and runtime/loraCache.cpp. None is evicted."""

import weakref
from typing import NamedTuple

from ..device import DEVICE
from ..errors import check
from .configs import PeftCacheConfig
from .values import struct_of

#: The kernels are handed the addresses of matrices: [rank, in], and then [out, rank].
MATRICES = weakref.WeakValueDictionary()

PeftCacheManagerConfig = struct_of("PeftCacheManagerConfig", **PeftCacheConfig.__fields__)


class _Module(NamedTuple):
    id: int
    in_dim: int
    out_dim: int
    splits_input: bool = False  # among tensor-parallel ranks; the others split their output


class LoraModule:
    @staticmethod
    def create_lora_modules(
        lora_module_names,
        hidden_size,
        mlp_hidden_size,
        num_attention_heads,
        num_kv_attention_heads,
        attention_head_size,
        tp_size=1,
        num_experts=0,
    ):
        hidden, mlp = hidden_size * tp_size, mlp_hidden_size * tp_size
        q, kv = (n * attention_head_size * tp_size for n in (num_attention_heads, num_kv_attention_heads))
        modules = {
            "attn_qkv": (0, hidden, q + 2 * kv),
            "attn_q": (1, hidden, q),
            "attn_k": (2, hidden, kv),
            "attn_v": (3, hidden, kv),
            "attn_dense": (4, hidden, hidden, True),
            "mlp_h_to_4h": (5, hidden, mlp),
            "mlp_4h_to_h": (6, mlp, hidden, True),
            "mlp_gate": (7, hidden, mlp),
        }
        return [_Module(*modules[name]) for name in lora_module_names]


class TaskLayerModuleConfig(NamedTuple):
    module_id: int
    layer_id: int
    adapter_size: int
    weights_in_pointer: int
    weights_out_pointer: int
    scaling_vec_pointer: None = None


class PeftCacheManager:
    enabled = True

    def __init__(self, config, model_config, world_config, buffer_manager):
        self._modules = {module.id: module for module in model_config.lora_modules}
        self._ranks = world_config.tensor_parallelism
        stage, self._rank = divmod(world_config.rank, self._ranks)
        layers = model_config.num_layers() // world_config.pipeline_parallelism
        self._layers = range(stage * layers, (stage + 1) * layers)
        self._tasks, self._matrices = {}, []

    def is_task_cached(self, task_id):
        return task_id in self._tasks

    is_task_cached_device = is_task_cached

    def add_request_peft(self, request, try_gpu_cache=True):
        task, weights, config = request.lora_task_id, request.lora_weights, request.lora_config
        if task is None or task in self._tasks:
            return
        check(weights is not None and config is not None, f"LoRA task {task} not found in cache.")
        rows = zip(weights[0], config[0].tolist(), strict=True)
        self._tasks[task] = [self._load(row, *entry[:3]) for row, entry in rows if entry[1] in self._layers]

    def _load(self, row, module_id, layer, rank):
        module = self._modules[module_id]
        down = row[: rank * module.in_dim].view(rank, -1)
        up = row[down.numel() :][: rank * module.out_dim].view(-1, rank)
        if module.splits_input:
            down = down.chunk(self._ranks, dim=1)[self._rank]
        else:
            up = up.chunk(self._ranks)[self._rank]
        pair = [matrix.contiguous().to(DEVICE, copy=True) for matrix in (down, up)]
        self._matrices += pair
        MATRICES.update({matrix.data_ptr(): matrix for matrix in pair})
        return TaskLayerModuleConfig(module_id, layer, rank, *(matrix.data_ptr() for matrix in pair))

    def ensure_batch(self, context_requests, generation_requests, reset_gpu_cache=False):
        """Each request's adapter, by request id."""
        requests = [r for r in (*context_requests, *generation_requests) if r.lora_task_id is not None]
        return {request.request_id: self._tasks[request.lora_task_id] for request in requests}

    def ensure_batch_map_task_id(self, context_requests, generation_requests, reset_gpu_cache=False):
        """Each adapter by task id, and the ids of the requests that use it."""
        users = {}
        for request in (*context_requests, *generation_requests):
            if request.lora_task_id is not None:
                users.setdefault(request.lora_task_id, []).append(request.request_id)
        return {task: self._tasks[task] for task in users}, users

    def mark_request_done(self, request, pause=False):
        """It would let the request's adapter be evicted."""
