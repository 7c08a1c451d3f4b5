"""FlashInfer's norms, rotary positions and sampling. Its attention is inert."""

from functools import partial

import torch

from .. import inert
from . import gpu
from .gpu import norms
from .pointwise import rms_norm, rotate, silu_and_mul


def install():
    inert.module("flashinfer", __version__="0.6.1")
    inert.module("flashinfer.activation", silu_and_mul=silu_and_mul)
    inert.module("flashinfer.rope", apply_rope_with_cos_sin_cache_inplace=_rope_in_place)
    inert.module(
        "flashinfer.norm",
        rmsnorm=partial(_norm, 0),
        gemma_rmsnorm=partial(_norm, 1),
        fused_add_rmsnorm=partial(_add_and_norm, 0),
        gemma_fused_add_rmsnorm=partial(_add_and_norm, 1),
    )
    inert.module(
        "flashinfer.sampling",
        softmax=_softmax,
        top_k_mask_logits=_keep_top_k,
        top_p_renorm_probs=_keep_top_p,
        sampling_from_probs=_sample,
        top_k_sampling_from_probs=lambda probs, top_k, **options: _sample(
            _keep_top_k(probs, top_k, 0), **options
        ),
        top_p_sampling_from_probs=lambda probs, top_p, **options: _sample(
            _keep_top_p(probs, top_p), **options
        ),
        top_k_top_p_sampling_from_logits=lambda logits, top_k, top_p, **options: _sample(
            _keep_top_p(_softmax(_keep_top_k(logits, top_k)), top_p), **options
        ),
    )


def _norm(bias, x, weight, eps, **options):
    """Gemma adds a bias of 1 to the weight."""
    if gpu.takes(x):
        return norms.rms_norm(x, weight, eps, bias)
    return rms_norm(x, weight.float() + bias if bias else weight, eps)


def _add_and_norm(bias, x, residual, weight, eps, **options):
    if gpu.takes(x) and x.is_contiguous() and residual.is_contiguous():
        norms.add_and_norm(x, residual, weight, eps, bias)
    else:
        residual += x
        x.copy_(_norm(bias, residual, weight, eps))


def _rope_in_place(positions, query, key, head_size, cos_sin_cache, is_neox=True):
    cos, sin = cos_sin_cache[positions.flatten()].chunk(2, dim=-1)
    for x in (query, key):
        x.copy_(rotate(x.unflatten(-1, (-1, head_size)), cos, sin, is_neox).flatten(-2))


def _softmax(logits, temperature=None, **options):
    return torch.softmax(logits.float() if temperature is None else logits / temperature.view(-1, 1), dim=-1)


def _keep_top_k(values, top_k, others=-torch.inf):
    last = top_k.long().clamp(1, values.shape[-1]).view(-1, 1) - 1
    return values.masked_fill(values < values.sort(descending=True).values.gather(1, last), others)


def _keep_top_p(probs, top_p):
    ranked = probs.sort(descending=True).values
    last = (ranked.cumsum(-1) < top_p.view(-1, 1)).sum(-1, keepdim=True).clamp(max=probs.shape[-1] - 1)
    kept = probs.masked_fill(probs < ranked.gather(1, last), 0)
    return kept / kept.sum(-1, keepdim=True)


def _sample(probs, generator=None, **options):
    # Unlike torch.multinomial, this neither waits for the device nor rejects a row of NaN.
    return (probs / torch.empty_like(probs).exponential_(generator=generator)).argmax(-1).int()
