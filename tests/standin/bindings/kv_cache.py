"""`KVCacheManager`, after batch_manager/kvCacheManager.cpp."""

import enum
from collections import Counter

import numpy as np
import torch

from ..errors import IllegalAccess, check
from . import executor
from .blocks import Sequence, WindowBlocks, block_keys
from .pools import POOLS, Pool
from .runtime import DataType
from .values import struct_of

CacheType = enum.Enum("CacheType", "SELF CROSS SELFKONLY", start=0)
TempAttentionWindowInputs = struct_of(
    "TempAttentionWindowInputs", "paged_context_fmha max_input_len max_num_tokens"
)
KvCacheStats = struct_of(
    "KvCacheStats", "num_free_blocks_per_window_size allocated_bytes", **executor.KvCacheStats.__fields__
)

_DTYPES = {
    DataType.FLOAT: torch.float32,
    DataType.HALF: torch.float16,
    DataType.BF16: torch.bfloat16,
    DataType.FP8: torch.float8_e4m3fn,
}


def _blocks(tokens, block_size):
    return -(-tokens // block_size)


class KVCacheManager:
    cross_kv = False

    def __init__(
        self,
        *,
        num_kv_heads_per_layer,
        size_per_head,
        tokens_per_block,
        blocks_per_window,
        max_attention_window_vec,
        temp_attention_window_inputs,
        dtype,
        sink_token_length,
        max_sequence_length,
        stream=0,
        enable_block_reuse=False,
        enable_partial_reuse=True,
        copy_on_partial_reuse=True,
        **unused,
    ):
        check(not sink_token_length, "sink tokens are not supported")
        self.tokens_per_block, self.enable_block_reuse = tokens_per_block, enable_block_reuse
        self._head_size, self._dtype, self._max_length = size_per_head, _DTYPES[dtype], max_sequence_length
        self._stream = stream
        pattern = max_attention_window_vec
        # A pool holds the layers that have the same window and number of heads.
        self._kinds = [
            (pattern[layer % len(pattern)], heads) for layer, heads in enumerate(num_kv_heads_per_layer)
        ]
        self._layer_counts = dict(sorted(Counter(self._kinds).items()))
        self._pools, self._sequences, self._windows, self._temporary = {}, {}, {}, {}
        for window in sorted({window for window, _ in self._kinds}):
            count = blocks_per_window[window][0]
            check(count > 0, "the KV cache has no blocks")
            self._windows[window] = WindowBlocks(
                window,
                count,
                tokens_per_block,
                window < max_sequence_length,
                enable_partial_reuse,
                copy_on_partial_reuse,
            )
            inputs = temp_attention_window_inputs
            paged = inputs is not None and inputs.paged_context_fmha
            self._temporary[window] = (
                max(min(inputs.max_num_tokens, inputs.max_input_len - window), 0) if paged else 0
            )
        self._shortest_window = min(self._windows)
        self.num_pools = len(self._layer_counts)
        self.max_num_blocks = sum(blocks.count for blocks in self._windows.values())
        self.max_blocks_per_seq = _blocks(max_sequence_length, tokens_per_block)
        self.is_variable_window = len(self._windows) > 1

    @staticmethod
    def calculate_max_num_blocks(
        *, config, dtype, model_config, window_size_to_layers, allotted_primary_mem_bytes, kv_factor, **unused
    ):
        share = allotted_primary_mem_bytes // len(window_size_to_layers)
        result = {}
        for window, layers in window_size_to_layers.items():
            heads = sum(model_config.num_kv_heads_per_layer[layer] for layer in layers)
            tokens = share // (heads * kv_factor * model_config.size_per_head * _DTYPES[dtype].itemsize)
            if config.max_tokens is not None and len(window_size_to_layers) == 1:
                tokens = min(tokens, config.max_tokens)
            result[window] = _blocks(tokens, model_config.tokens_per_block), 0
        return result

    # Pools

    def allocate_pools(self, use_uvm):
        for (window, heads), layers in self._layer_counts.items():
            blocks = self._windows[window]
            shape = blocks.count, layers, heads, self.tokens_per_block, self._head_size
            self._pools[window, heads] = Pool(*shape, self._dtype, self._stream)
            blocks.pools.append(self._pools[window, heads])

    def release_pools(self):
        for pool in self._pools.values():
            del POOLS[pool.data.data_ptr()]
        for holder in (self._pools, *(blocks.pools for blocks in self._windows.values())):
            holder.clear()

    def get_block_pool_pointers(self):
        return torch.tensor([[pool.data.data_ptr(), 0] for pool in self._pools.values()])

    def get_block_scale_pool_pointers(self):
        return torch.zeros((0, 2), dtype=torch.int64)

    def get_layer_to_pool_mapping(self):
        pools, kinds = list(self._layer_counts), self._kinds
        rows = [[pools.index(kind), kinds[:layer].count(kind)] for layer, kind in enumerate(kinds)]
        return torch.tensor(rows, dtype=torch.int32)

    def get_primary_pool_data(self, layer):
        """[block, key or value, head * token * size]: a view that strides over the pool's other layers."""
        if not 0 <= layer < len(self._kinds):
            raise IndexError(f"vector::_M_range_check: there is no layer {layer}")
        kind = self._kinds[layer]
        return self._pools[kind].data[:, self._kinds[:layer].count(kind)]

    def get_unique_primary_pool(self):
        """[block, layer, key or value, head * token * size]. It is the first pool, even if there are more."""
        check(not self.is_variable_window, "getUniquePrimaryPool is only supported for a single window size")
        return next(iter(self._pools.values())).data

    # Sequences

    def _sequence(self, request_id):
        try:
            return self._sequences[request_id]
        except KeyError:
            raise IndexError(f"unordered_map::at: request {request_id} has no KV cache") from None

    def add_sequence(self, request_id, input_length, beam_width, request):
        check(request_id not in self._sequences, f"request {request_id} already has a KV cache")
        sequence = self._sequences[request_id] = Sequence(input_length, beam_width, self._windows)
        size, before, reused = self.tokens_per_block, self._stats(), input_length
        for window, blocks in self._windows.items():
            length = min(input_length, max(window, self._max_length) + self._temporary[window])
            count = _blocks(length, size)
            if self.enable_block_reuse:
                reused = blocks.load(
                    sequence, block_keys(request, length - 1, size, partial=True), count, reused
                )
            else:
                check(count > 0, "a sequence needs a prompt block")
                for index in range(count):
                    blocks.allocate(sequence, shared=index < count - 1 or length % size == 0)
        if request is not None:
            if self.enable_block_reuse:
                request._set_prepopulated_prompt_len(reused, size)
            used, metrics = self._stats() - before, request._metrics.kv_cache_metrics
            metrics.num_total_allocated_blocks += used["total"]
            metrics.num_new_allocated_blocks += used["new"]
            metrics.num_reused_blocks += used["reused"]
            metrics.num_missed_blocks += used["missed"]

    def add_token(self, request_id):
        sequence = self._sequence(request_id)
        sequence.length += 1
        if (sequence.length - 1) % self.tokens_per_block and sequence.length < self._shortest_window:
            return
        for window, blocks in self._windows.items():
            blocks.grow(sequence)
            if len(sequence.blocks[window][0]) > self.max_blocks_per_seq:
                raise IllegalAccess(f"Illegal memory access: request {request_id} outgrew its block offsets")

    def rewind_kv_cache(self, request_id, tokens):
        sequence = self._sequences.get(request_id)
        for _ in range(min(tokens, sequence.length) if sequence else 0):
            check(sequence.width == 1, "tokens cannot be removed with beamWidth > 1")
            sequence.length -= 1
            for blocks in self._windows.values():
                blocks.shrink(sequence)

    def store_context_blocks(self, request):
        """Stores the whole prompt's blocks, even if only its first chunk has been computed."""
        sequence = self._sequences.get(request.request_id)
        if sequence and self.enable_block_reuse and not request.is_dummy_request:
            keys = block_keys(request, request.get_num_tokens(0) - 1, self.tokens_per_block, partial=False)
            for blocks in self._windows.values():
                if not blocks.sliding:
                    blocks.store(sequence, keys)

    def remove_sequence(self, request_id, request, pin_blocks=False):
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        keep = self.enable_block_reuse and sequence.width == 1 and sequence.reusable
        for blocks in self._windows.values():
            if keep and request is not None and not request.is_dummy_request:
                length = request.get_num_tokens(0) - 1
                blocks.store(sequence, block_keys(request, length, self.tokens_per_block, partial=True))
            blocks.release(sequence)

    def _find_new_context_block(self, unique_tokens, llm_request):
        check(not self.is_variable_window, "requests are not delayed with several attention windows")
        (blocks,) = self._windows.values()
        return blocks.first_missing(block_keys(llm_request, len(unique_tokens), self.tokens_per_block, False))

    find_new_context_block = _find_new_context_block

    def reset_reuse_state(self):
        for blocks in self._windows.values():
            blocks.forget()

    # Block tables

    def get_cache_block_ids(self, request_id, window_size):
        return [[block.id for block in beam] for beam in self._sequence(request_id).blocks[window_size]]

    def get_batch_cache_block_ids(self, request_ids, window_size):
        return [self.get_cache_block_ids(request_id, window_size) for request_id in request_ids]

    def copy_batch_block_offsets(self, output, request_ids, beam_width, offset):
        """Spaces requests by `beam_width`, but writes as many rows as each has beams."""
        table = output.numpy()  # [pool, row, key or value, block]
        pools, (_, height, _, most) = list(table), table.shape
        for request_id in request_ids:
            sequence = self._sequence(request_id)
            for pool, blocks, rows in sequence.offsets or self._list_offsets(sequence):
                if offset + sequence.width > height or blocks > most:
                    raise IllegalAccess(f"Illegal memory access: no room for request {request_id}'s offsets")
                pools[pool][offset : offset + sequence.width, :, :blocks] = rows
            offset += beam_width

    def _list_offsets(self, sequence):
        """An offset counts the keys or values of one block and layer, from the pool's start to layer 0's."""
        sequence.offsets = []
        for pool, ((window, _), layers) in enumerate(self._layer_counts.items()):
            places = np.array([[block.place for block in beam] for beam in sequence.blocks[window]])
            rows = (places[:, None] * layers * 2 + [[0], [1]]).astype(np.int32)  # [beam, key or value, block]
            sequence.offsets.append((pool, places.shape[1], rows))
        return sequence.offsets

    # What the capacity scheduler asks

    def get_remaining_blocks_to_completion(self, request, window):
        size, total = self.tokens_per_block, request.prompt_len + request.max_new_tokens
        sequence = self._sequences.get(request.request_id)
        if sequence and total <= window:  # the short way, for what is asked of every request at every step
            return (-(-total // size) - len(sequence.blocks[window][0])) * sequence.width
        reach, width = window + self._temporary[window], request.sampling_config.beam_width
        # Counts a full last prompt block as shared, which it is not when blocks are reused.
        shared = min(request.prompt_len, reach) // size
        per_beam = _blocks(min(total, reach), size)
        held = len(sequence.blocks[window][0]) if sequence else 0
        slides = total > window and _blocks(total, size) > max(
            _blocks(request.get_num_tokens(0), size), per_beam
        )
        if held < shared:
            return shared - held + (per_beam - shared + slides) * width
        return (per_beam - held + slides) * width

    def get_needed_blocks_one_step(self, request, two_steps_look_ahead, window):
        size, width = self.tokens_per_block, request.sampling_config.beam_width
        if request.is_context_init_state and request.is_first_context_chunk:
            length = min(request.prompt_len + request.num_draft_tokens, window + request.max_new_tokens)
            return length // size + _blocks(length % size, size) * width
        if not request.is_generation_in_progress_state:
            return 0
        length = self._sequence(request.request_id).length
        step = (request.num_draft_tokens + 1) * (2 if two_steps_look_ahead else 1)
        after = min(length + step, request.prompt_len + request.max_new_tokens)
        if after > max(window, self._max_length):
            return 0
        return (_blocks(after, size) - _blocks(length, size)) * width

    def start_scheduling(self):
        self._scheduling_free, self._scheduling_dropped = self._free(), Counter()

    def scheduling_remove_sequence(self, request_id):
        for window, blocks in self._windows.items():
            for block in blocks.held_by(self._sequence(request_id)):
                self._scheduling_dropped[block] += 1
                self._scheduling_free[window] += self._scheduling_dropped[block] == block.refs

    def _scheduling_has_free_blocks(self, num_required, window_size):
        return self._scheduling_free[window_size] >= num_required

    scheduling_has_free_blocks = _scheduling_has_free_blocks

    # Statistics

    def _free(self):
        return {window: len(blocks.free) for window, blocks in self._windows.items()}

    def _stats(self):
        return sum((blocks.stats for blocks in self._windows.values()), Counter())

    def get_kv_cache_stats(self):
        stats, free = self._stats(), self._free()
        report = KvCacheStats(
            max_num_blocks=self.max_num_blocks,
            free_num_blocks=sum(free.values()),
            used_num_blocks=self.max_num_blocks - sum(free.values()),
            tokens_per_block=self.tokens_per_block,
            alloc_total_blocks=stats["total"],
            alloc_new_blocks=stats["new"],
            reused_blocks=stats["reused"],
            missed_blocks=stats["missed"],
            cache_hit_rate=stats["reused"] / max(stats["reused"] + stats["missed"], 1),
            num_free_blocks_per_window_size=free,
        )
        report.__store__("allocated_bytes", sum(pool.data.nbytes for pool in self._pools.values()))
        return report

    def _nothing_pending(self):
        """There are no transfers in flight, no expiring priorities and no events."""

    sync_transfer_manager_with_buffer_manager = refresh_blocks = flush_iteration_events = _nothing_pending
