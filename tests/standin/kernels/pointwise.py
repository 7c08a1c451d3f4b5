"""Small kernels that work row by row."""

import torch

from .. import native
from ..errors import check
from . import gpu
from .gpu import norms


def silu_and_mul(x, scale=None, dtype=None, **options):
    gate, up = x.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def rms_norm(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rotate(x, cos, sin, neox):
    """Rotary positions. x is [..., heads, size]; cos and sin are [..., rotated size / 2]."""
    cos, sin, size = cos.unsqueeze(-2), sin.unsqueeze(-2), cos.shape[-1] * 2
    a, b = (x[..., : size // 2], x[..., size // 2 : size]) if neox else (x[..., 0:size:2], x[..., 1:size:2])
    pair = a * cos - b * sin, b * cos + a * sin
    turned = pair if neox else [torch.stack(pair, dim=-1).flatten(-2)]
    return torch.cat([*turned, x[..., size:]], dim=-1).to(x.dtype)


def fused_qk_norm_rope(
    qkv, heads_q, heads_k, heads_v, size, rotary_dim, eps, q_weight, k_weight, base, neox, positions, *scaling
):
    factor, _, _, attention_factor, normalise = *scaling, *(1, 0, 0, 1, True)[len(scaling) :]
    if factor != 1 or attention_factor != 1:
        raise NotImplementedError("The stand-in has no YaRN in fused_qk_norm_rope.")
    if gpu.takes(qkv) and gpu.has_rotation(size, rotary_dim) and normalise:
        norms.qk_norm_rope(qkv, heads_q, heads_k, size, eps, q_weight, k_weight, base, neox, positions)
        return
    q, k, _ = qkv.unflatten(-1, (-1, size)).split([heads_q, heads_k, heads_v], dim=1)
    angles = positions[:, None] / base ** (torch.arange(0, rotary_dim, 2, device=qkv.device) / rotary_dim)
    for x, weight in ((q, q_weight), (k, k_weight)):
        x.copy_(rotate(rms_norm(x, weight, eps) if normalise else x, angles.cos(), angles.sin(), neox))


def logits_bitmask(logits, bitmask, token_mask=None, d2t=None):
    rows, vocabulary = logits.shape
    if not rows:
        return
    check(len(bitmask) == rows, "the bitmask needs one row for each row of logits")
    check(
        d2t is not None or bitmask.shape[1] == -(-vocabulary // 32),
        "the bitmask needs one bit for each token",
    )
    check(logits.is_contiguous(), "the logits must be contiguous")
    check(bitmask.dtype in (torch.int32, torch.uint32), "the bitmask must hold 32-bit integers")
    tokens = torch.arange(vocabulary, device=logits.device) + (0 if d2t is None else d2t)
    banned = (bitmask.view(torch.int32)[:, tokens // 32] >> tokens % 32) & 1 == 0
    if token_mask is not None:
        check(token_mask.shape == (rows,) and token_mask.dtype == torch.int32, "one int32 flag for each row")
        banned &= token_mask[:, None] != 0
    logits.masked_fill_(banned, -torch.inf)


def ops():
    """By the tree's own schemas."""
    rope = native.schema("fusedQKNormRopeOp.cpp", "fused_qk_norm_rope")
    mask = native.schema("logitsBitmaskOp.cpp", "logits_bitmask")
    has_rotary_dim, takes_lists = "rotary_dim" in rope, "Tensor[] logits" in mask
    return {
        rope: fused_qk_norm_rope if has_rotary_dim else _qk_norm_rope_of_whole_heads,
        mask: _bitmask_of_each_row if takes_lists else logits_bitmask,
    }


def _qk_norm_rope_of_whole_heads(qkv, heads_q, heads_k, heads_v, size, *rest):
    fused_qk_norm_rope(qkv, heads_q, heads_k, heads_v, size, size, *rest)


def _bitmask_of_each_row(logits, bitmasks):
    for row, bitmask in zip(logits, bitmasks, strict=True):
        logits_bitmask(row[None], bitmask[None])
