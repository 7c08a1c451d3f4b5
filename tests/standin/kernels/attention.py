"""`thop.attention`, after thop/attentionOp.cpp and the masked multi-head attention kernel."""

import functools
import os
from collections import namedtuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from .. import graphs
from ..bindings.pools import POOLS
from ..device import MULTIPROCESSORS, is_native_float32
from ..errors import check, in_bounds
from . import gpu, workspace
from .faults import bounded, raise_pending
from .gpu import attention as quick
from .pointwise import rotate

_NAMES = """qkv k v output output_sf workspace lengths host_lengths host_total_lengths prompt_lengths
    host_prompt_lengths host_request_types block_offsets pool_pointers pool_mapping indirection
    kv_scale kv_scale_back out_scale rotary_inv_freq rotary_cos_sin latent_cache q_pe block_ids sinks
    is_fused_qkv update_kv_cache predicted_tokens layer heads kv_heads head_size block_size
    max_num_requests max_context_length window sink_token_length beam_width mask_type quant_mode q_scaling
    position_type rotary_dim rotary_base rotary_scale_type rotary_scales rotary_max_positions
    paged_context input_type is_mla mla_batch q_rank kv_rank nope_size rope_size v_size mrope_cos_sin
    mrope_deltas"""
_Call = namedtuple("_Call", _NAMES)
_ADDED_SINCE_1_0 = {
    "host_total_kv_lens": "host_total_lengths",
    "attention_sinks": "sinks",
    "chunked_prefill_buffer_batch_size": "mla_batch",
}
_CONTEXT, _CAUSAL, _CONTEXTS_ONLY = 0, 1, 1
_ROPE_IS_NEOX = {1: False, 2: True, 3: True, 8: True, 9: True}  # GPT-J, GPT-NeoX, LongRoPE, YaRN, mRoPE
_MROPE, _FP8 = 9, torch.float8_e4m3fn
_FP8_CACHE = 1 << 7  # in `quant_mode`
_prepared = set()


def following(arguments):
    """The op of a tree whose own has these arguments. `attention` has those of 1.3.0rc3."""
    dropped = [i for i, name in enumerate(arguments) if name in ("out_dtype", "host_kv_cache_block_offsets")]
    lacking = [
        _Call._fields.index(field) for name, field in _ADDED_SINCE_1_0.items() if name not in arguments
    ]

    def op(*args):
        if len(args) != len(arguments):
            raise TypeError(f"attention(): {len(args)} arguments, where the native op has {len(arguments)}")
        kept = list(args)
        for index in reversed(dropped):
            del kept[index]
        for index in lacking:
            kept.insert(index, None)
        attention(*kept)

    return op


def attention(*args):
    call = _Call(*args[: len(_Call._fields)])
    unquantised = call.output.dtype == call.qkv.dtype
    if call.is_mla or not unquantised or call.block_offsets is None or call.mask_type != _CAUSAL:
        raise NotImplementedError(
            "The stand-in has only causal attention with a KV cache and a plain output."
        )
    fp8_prefill = call.quant_mode & _FP8_CACHE and call.paged_context
    check(not (fp8_prefill and is_native_float32(call.qkv)), "FP8 FMHA cannot be enabled in float32")
    check(call.is_fused_qkv and call.update_kv_cache, "attention takes fused QKV and updates the cache")
    raise_pending()
    # Whatever is read from the host here is frozen into a graph.
    types = call.host_request_types.tolist()
    contexts = next((row for row, kind in enumerate(types) if kind != _CONTEXT), len(types))
    check(_CONTEXT not in types[contexts:], "context requests come first")
    sizes, lengths = call.host_prompt_lengths.tolist()[:contexts], call.host_lengths.tolist()
    in_bounds(sum(sizes) <= len(call.qkv), "the prompts are longer than the input")
    in_bounds(len(types) <= call.block_offsets.shape[1], "more sequences than rows of block offsets")
    _prepare(call, len(call.qkv) - sum(sizes))
    cache, start = _Cache(call), sum(sizes)
    is_quick, neox = _has_quick_kernels(call), _ROPE_IS_NEOX.get(call.position_type)
    in_bounds(all(map(int.__le__, sizes, lengths)), "a chunk is longer than its sequence")
    if is_quick and sizes and (call.paged_context or sizes == lengths[:contexts]):
        quick.contexts(call, cache, neox, sizes, lengths[:contexts])
    else:
        for row, size in enumerate(sizes):
            graphs.launch(functools.partial(_context, call, cache, row, sum(sizes[:row]), size, lengths[row]))
    if (rows := len(types) - contexts) and call.input_type != _CONTEXTS_ONLY:
        check(rows % call.beam_width == 0, f"{rows} generation rows do not divide by width {call.beam_width}")
        tokens = len(call.qkv) - start
        check(tokens and tokens % rows == 0, f"{tokens} generation tokens do not divide among {rows} rows")
        refused = fp8_prefill and call.out_scale is None and _falls_to_mmha(call)
        check(not refused, "attention output scale should be provided.")
        _check_semaphores(call, rows, max(lengths[contexts:]))
        reach = cache.table.shape[-1] * call.block_size if graphs.capturing() else max(lengths[contexts:])
        if is_quick and tokens == rows:
            quick.generation(call, cache, neox, contexts, rows, start)
        else:
            graphs.launch(functools.partial(_generation, call, cache, contexts, rows, start, reach))


def _has_quick_kernels(call):
    if not gpu.takes(call.qkv) or call.quant_mode & _FP8_CACHE or call.position_type == _MROPE:
        return False
    turned = call.rotary_dim if call.position_type in _ROPE_IS_NEOX else call.head_size
    return gpu.has_rotation(call.head_size, turned)


def _prepare(call, generation_tokens):
    """The allocations of the native op, of which only the timing and the sizes matter here."""
    key = call.layer, call.heads, call.head_size, call.beam_width, call.max_num_requests, call.window
    check(
        key in _prepared or not graphs.capturing(),
        "the first call at a beam width allocates, so cannot be captured",
    )
    _prepared.add(key)
    if (space := call.workspace) is None:
        return
    if space.numel() < (needed := workspace.needed(call, generation_tokens)):
        space.set_(space.new_empty(needed))  # `resize_`, less the copy of what nobody reads
    size = space.numel()
    message = "the attention workspace has grown, and so moved, since this graph was captured"
    graphs.before_replay(id(space), lambda: in_bounds(space.numel() == size, message))
    graphs.before_replay("faults", raise_pending)


def _falls_to_mmha(call):
    """Of the widths above 1, XQA has only 4. What else keeps it from a call is not modelled."""
    has_xqa = call.beam_width == 4 and call.heads <= 8 * call.kv_heads and call.block_size >= 16
    return call.beam_width > 1 and not has_xqa


def _check_semaphores(call, rows, longest):
    """They are sized by requests, but a kernel that splits its rows takes one per row and head."""
    bytes_per_position = 4 if call.qkv.dtype == torch.float32 else 6
    # Rows are also split when they are too few to fill the GPU, but then there are enough semaphores.
    split = min(longest, call.window) * bytes_per_position > workspace.SHARED_MEMORY or (
        os.environ.get("TRTLLM_ENABLE_MMHA_MULTI_BLOCK_DEBUG") == "1"
        and int(os.environ.get("TRTLLM_MMHA_BLOCKS_PER_SEQUENCE", 0)) > 1
    )
    reserved = max(call.heads * call.max_num_requests, MULTIPROCESSORS)
    in_bounds(
        not split or rows * call.heads <= reserved,
        f"{rows} rows of {call.heads} heads overrun the attention op's {reserved} semaphores",
    )


class _Cache:
    """One layer's view of the paged KV cache."""

    def __init__(self, call):
        pool, layer = call.pool_mapping.tolist()[call.layer]
        self._address = call.pool_pointers.tolist()[pool][0]
        self._layer, self._block_size = layer, call.block_size
        self.table = call.block_offsets[pool]  # [row, key or value, block]
        self._scales, self._dtype = (call.kv_scale, call.kv_scale_back), call.qkv.dtype

    def pool(self):
        in_bounds(self._address in POOLS, "the KV cache has been freed")
        return POOLS[self._address]

    def blocks(self):
        """[offset, head, token, size]: what this layer reaches by the offsets in the table."""
        return self.pool().blocks.flatten(0, 2)[2 * self._layer :]

    def locate(self, rows, positions):
        """The pool as [slot, size], and the slots of the keys and values: [2, *positions.shape, head]."""
        pool, size = self.pool().blocks, self._block_size
        positions = bounded(positions, self.table.shape[-1] * size, "a position beyond the block table")
        blocks = self.table[rows, :, positions // size].movedim(-1, 0).long() + 2 * self._layer
        blocks = bounded(blocks, pool.shape[:3].numel(), "a block offset outside the KV cache")
        heads = pool.shape[3]  # a block is [head, token, size]
        starts = blocks * (heads * size) + positions % size
        return pool.flatten(0, 4), starts[..., None] + torch.arange(0, heads * size, size, device=pool.device)

    def write(self, rows, positions, keys, values):
        pool, slots = self.locate(rows, positions)
        new = torch.stack([keys, values])
        if pool.dtype == _FP8:
            limit = torch.finfo(_FP8).max
            pool, new = pool.view(torch.uint8), (new * self._scales[0]).clamp(-limit, limit).to(_FP8)
        pool[slots] = new.view(pool.dtype)

    def read(self, rows, positions):
        pool, slots = self.locate(rows, positions)
        found = pool.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        if pool.dtype == _FP8:
            found = (found.float() * self._scales[1]).to(self._dtype)
        return found.unbind()


def _split(call, qkv, positions, table):
    """Rotated queries and keys, and values. Positions come from the lengths, not from position ids."""
    qkv = qkv.view(*positions.shape, -1, call.head_size)
    qk, values = qkv.split([call.heads + call.kv_heads, call.kv_heads], dim=-2)
    if call.position_type in _ROPE_IS_NEOX:
        table = table.view(-1, call.rotary_dim // 2, 2)  # it may have outgrown max_positions
        cos, sin = table[bounded(positions, len(table), "a position beyond the rotary table")].unbind(-1)
        qk = rotate(qk, cos, sin, _ROPE_IS_NEOX[call.position_type])
    return *qk.split([call.heads, call.kv_heads], dim=-2), values


def _attend(call, queries, keys, values, visible):
    """Each is [row, token, head, size], and `visible` is [row, query, key] or None for causal."""
    return scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (queries, keys, values)),
        attn_mask=None if visible is None else visible[:, None],
        is_causal=visible is None,
        scale=1 / (call.head_size**0.5 * call.q_scaling),
        enable_gqa=True,
    ).transpose(1, 2)


def _visible(call, queries, keys):
    distance = queries[..., :, None] - keys[..., None, :]
    return (distance >= 0) & (distance < call.window)


def _context(call, cache, row, start, size, length):
    """One prompt, or one chunk of it. It is a single sequence at any beam width."""
    cached = length - size
    if is_native_float32(call.qkv):
        cached, length = 0, size  # the unfused path takes every chunk for a whole prompt
    positions = torch.arange(cached, length, device=call.qkv.device)[None]
    entries, table = positions, call.rotary_cos_sin
    if call.position_type == _MROPE and call.mrope_cos_sin is not None:  # one table for each prompt
        entries, table = positions + row * call.rotary_max_positions[0], call.mrope_cos_sin
    queries, keys, values = _split(call, call.qkv[start : start + size], entries, table)
    cache.write(torch.full_like(positions, row), positions, keys, values)
    seen = positions
    if call.paged_context and (cached or call.quant_mode & _FP8_CACHE):
        seen = torch.arange(max(cached - call.window + 1, 0), length, device=positions.device)[None]
        keys, values = cache.read(torch.full_like(seen, row), seen)
    visible = None if seen is positions and size <= call.window else _visible(call, positions, seen)
    call.output[start : start + size] = _attend(call, queries, keys, values, visible).reshape(size, -1)


def _generation(call, cache, first, count, start, reach):
    """All generation rows. On a GPU nothing here waits for the device; `reach` bounds the lengths."""
    device, width = call.qkv.device, call.beam_width
    lengths = call.lengths[first : first + count, None].long()  # [row, 1], the new tokens included
    rows = torch.arange(first, first + count, device=device)[:, None]
    new = (len(call.qkv) - start) // count
    positions = lengths + torch.arange(-new, 0, device=device)  # [row, new token]
    entries = positions
    if call.position_type == _MROPE and call.mrope_deltas is not None:
        index = (rows - first) // (width if _falls_to_mmha(call) else 1)  # MMHA counts requests, not rows
        deltas = call.mrope_deltas.flatten()
        entries = positions + deltas[bounded(index, len(deltas), "a row beyond mrope_position_deltas")]
    queries, keys, values = _split(call, call.qkv[start:], entries, call.rotary_cos_sin)
    cache.write(rows, positions, keys, values)

    seen = torch.arange(reach if lengths.is_cuda else int(lengths.max()), device=device)[None]
    visible = _visible(call, positions, seen)
    # A row reads its own newest token in place of those that it cannot see.
    seen = torch.where(visible.any(1), seen, lengths - 1)  # [row, position]
    if width > 1:
        # Only the address and the third dimension are taken: the table is read as packed rows.
        table = call.indirection
        memory = table.as_strided((table.untyped_storage().nbytes() // 4 - table.storage_offset(),), (1,))
        prompts = call.prompt_lengths[first : first + count, None]
        in_prompt = (seen < prompts) & (lengths - 1 <= call.window)
        followed = ~in_prompt & (seen < lengths - 1)
        entries = ((rows - first) * table.shape[2] + seen) * followed
        beams = memory[bounded(entries, len(memory), "a position beyond cache_indirection")] * followed
        beams = bounded(beams, width, "cache_indirection names a beam that the request does not have")
        rows = torch.where(seen == lengths - 1, rows, rows - (rows - first) % width + beams)
    keys, values = cache.read(rows, seen)
    call.output[start:] = _attend(call, queries, keys, values, visible).reshape(count * new, -1)
