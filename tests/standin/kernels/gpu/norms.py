"""RMS norms, each in one launch."""

import math

import torch
import triton
import triton.language as tl


def rms_norm(x, weight, eps, bias):
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    output = torch.empty_like(rows)
    _launch(rows, None, output, weight, eps, bias)
    return output.view(x.shape)


def add_and_norm(x, residual, weight, eps, bias):
    """Adds x to the residual, and leaves the norm of the sum in x."""
    _launch(x, residual, x, weight, eps, bias)


def _launch(x, residual, output, weight, eps, bias):
    size = x.shape[-1]
    _norm[(x.numel() // size,)](x, residual, output, weight, eps, bias, size, triton.next_power_of_2(size))


@triton.jit
def _norm(x, residual, output, weight, eps, BIAS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    column = tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    row = tl.load(x + at, inside, 0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + at, inside, 0).to(tl.float32)
        tl.store(residual + at, row, inside)
    scale = tl.load(weight + column, inside, 0).to(tl.float32) + BIAS
    tl.store(output + at, row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * scale, inside)


def qk_norm_rope(qkv, q_heads, k_heads, size, eps, q_weight, k_weight, base, neox, positions):
    heads, decay = q_heads + k_heads, -2 * math.log2(base) / size
    shape = q_heads, heads, triton.next_power_of_2(heads), size, neox
    _qk_norm_rope[(len(qkv),)](qkv, qkv.stride(0), q_weight, k_weight, positions, eps, decay, *shape)


@triton.jit
def _qk_norm_rope(
    qkv,
    stride,
    q_weight,
    k_weight,
    positions,
    eps,
    decay,
    Q_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
    NEOX: tl.constexpr,
):
    head, pair = tl.arange(0, TILE)[:, None], tl.arange(0, SIZE // 2)[None]
    left, right = pairs(SIZE, NEOX)
    heads = qkv + tl.program_id(0).to(tl.int64) * stride + head * SIZE
    a = tl.load(heads + left, head < HEADS, 0).to(tl.float32)
    b = tl.load(heads + right, head < HEADS, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / SIZE + eps)[:, None]
    a *= scale * tl.where(head < Q_HEADS, tl.load(q_weight + left), tl.load(k_weight + left))
    b *= scale * tl.where(head < Q_HEADS, tl.load(q_weight + right), tl.load(k_weight + right))
    angle = tl.load(positions + tl.program_id(0)) * tl.exp2(pair * decay)
    cos, sin = tl.cos(angle), tl.sin(angle)
    tl.store(heads + left, a * cos - b * sin, head < HEADS)
    tl.store(heads + right, b * cos + a * sin, head < HEADS)


@triton.jit
def pairs(SIZE: tl.constexpr, NEOX: tl.constexpr):
    """The columns of a head that turn together: two of [1, SIZE / 2]."""
    pair = tl.arange(0, SIZE // 2)[None]
    return pair * (1 if NEOX else 2), pair * (1 if NEOX else 2) + (SIZE // 2 if NEOX else 1)
