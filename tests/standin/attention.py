"""CUDA's three fused attention kernels, with their outputs and refusals.

All three compute the same thing here. Like the real ones they work in float32, round the weights
to the inputs' dtype before the second product, and rebuild them in backward from the log-sum-exp
of each row. Tensors are laid out as (batch, head, position, feature).
cpp/attention_choice.h chooses between the kernels.
"""

import math

import torch
import torch.nn.functional as F

from tests.standin import native
from tests.standin.python_kernels import (
    HALF_DTYPES,
    Kernels,
    OnHost,
    check_dtype,
    draw_seed,
    dropout_mask,
    random_order,
    unwritten,
)

KERNELS = Kernels()
# The efficient kernel needs each row of the bias to begin at a multiple of this many bytes.
BIAS_ALIGNMENT = 16
# It pads the log-sum-exp of each head to a multiple of the first, and its backward checks that
# heads are a multiple of the second apart.
LSE_PADDING = 32
LSE_ALIGNMENT = 8


@KERNELS.register("_scaled_dot_product_flash_attention")
def flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    _check_supported(query, HALF_DTYPES)
    out, lse, seed = _forward(query, key, value, None, dropout, is_causal, scale)
    if dropout:
        rng_state = torch.tensor([seed, 0], dtype=torch.uint64)
    else:
        rng_state = unwritten((2,), torch.uint64)
    unused = unwritten((), torch.uint64)
    debug_mask = query.new_empty(0)
    return out, lse, *_sequence_lengths(query, key), rng_state, unused, debug_mask


@KERNELS.register("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, query, key, value, out, lse, *rest, scale=None):
    *_lengths, dropout, is_causal, rng_state, _unused = rest
    seed = rng_state[0].item()
    grads = _backward(grad, query, key, value, None, out, lse, seed, dropout, is_causal, scale)
    return grads[:3]


@KERNELS.register("_scaled_dot_product_efficient_attention")
def efficient(query, key, value, bias, needs_lse, dropout=0.0, is_causal=False, *, scale=None):
    _check_supported(query, (*HALF_DTYPES, torch.float32))
    if bias is not None and query.shape[2] > 1 and not _has_aligned_rows(bias):
        raise RuntimeError("attn_bias is not correctly aligned (strideM)")
    out, lse, seed = _forward(query, key, value, bias, dropout, is_causal, scale)
    if needs_lse:
        lse = F.pad(lse, (0, -query.shape[2] % LSE_PADDING), value=math.inf)
    else:
        lse = lse[..., :0].clone()
    seed, offset = _seed_and_offset(seed, dropout)
    return out, lse, OnHost(seed), OnHost(offset)


@KERNELS.register("_scaled_dot_product_efficient_attention_backward", host_arguments=(7, 8))
def efficient_backward(
    grad,
    query,
    key,
    value,
    bias,
    out,
    lse,
    seed,
    offset,
    dropout,
    wanted,
    is_causal=False,
    *,
    scale=None,
):
    if query.shape[1] > 1 and lse.stride(1) % LSE_ALIGNMENT:
        raise RuntimeError("LSE is not correctly aligned (strideH)")
    *grads, grad_bias = _backward(
        grad, query, key, value, bias, out, lse, seed.item(), dropout, is_causal, scale
    )
    by_position = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in grads]
    return *by_position, grad_bias if wanted[3] else None


@KERNELS.register("_scaled_dot_product_cudnn_attention")
def cudnn(
    query, key, value, bias, needs_lse, dropout=0.0, is_causal=False, debug=False, *, scale=None
):
    _check_supported(query, HALF_DTYPES)
    out, lse, seed = _forward(query, key, value, bias, dropout, is_causal, scale)
    lse = lse[..., None] if needs_lse else None
    debug_mask = None
    return out, lse, *_sequence_lengths(query, key), *_seed_and_offset(seed, dropout), debug_mask


@KERNELS.register("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad, query, key, value, out, lse, seed, offset, bias, *rest, scale=None):
    *_lengths, dropout, is_causal = rest
    grads = _backward(
        grad, query, key, value, bias, out, lse[..., 0], seed.item(), dropout, is_causal, scale
    )
    return grads[:3]


def _check_supported(query, dtypes):
    if query.dtype not in dtypes:
        raise RuntimeError(f"this attention kernel does not support {query.dtype}")


def _has_aligned_rows(bias):
    return bias.stride(-1) == 1 and bias.stride(2) * bias.itemsize % BIAS_ALIGNMENT == 0


def _sequence_lengths(query, key):
    """Return the two cumulative lengths, which only nested tensors have, and the two longest."""
    return None, None, query.shape[2], key.shape[2]


def _seed_and_offset(seed, dropout):
    if dropout:
        return torch.tensor(seed), torch.tensor(0)
    return unwritten((), torch.int64), unwritten((), torch.int64)


def _forward(query, key, value, bias, dropout, is_causal, scale):
    """Return the output, the log-sum-exp of each row of scores, and the seed of the dropout."""
    check_dtype(query.dtype, key, value, bias)
    scores = _scores(query, key, bias, is_causal, scale)
    # With 0 for a row that is wholly masked, its weights are zero and not NaN.
    lse = scores.logsumexp(-1).nan_to_num(neginf=0.0)
    seed = draw_seed() if dropout else 0
    weights = (scores - lse[..., None]).exp() * _dropout_factors(scores.shape, dropout, seed)
    out = _rounded(weights, query.dtype) @ _for_each_head(value, query)
    # In memory, positions come before heads.
    out = out.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return out, lse, seed


def _backward(grad, query, key, value, bias, out, lse, seed, dropout, is_causal, scale):
    """Return the gradients of the query, the key, the value and the bias."""
    dtype = query.dtype
    check_dtype(dtype, grad, key, value, out, bias)
    check_dtype(torch.float32, lse)
    grad = grad.float()
    scores = _scores(query, key, bias, is_causal, scale)
    weights = (scores - lse[:, :, : query.shape[2], None]).exp()
    factors = _dropout_factors(weights.shape, dropout, seed)

    grad_value = _rounded(weights * factors, dtype).mT @ grad
    grad_weights = grad @ _for_each_head(value, query).mT * factors
    grad_scores = weights * (grad_weights - (grad * out).sum(-1, keepdim=True))
    grad_products = _rounded(grad_scores, dtype) * _scale(query, scale)
    grad_key = grad_products.mT @ query.float()
    # The real kernels add each key's share to the query's gradient atomically.
    is_free = "atomics" in native.active_quirks and not torch.are_deterministic_algorithms_enabled()
    order = random_order(key.shape[2]) if is_free else slice(None)
    grad_query = grad_products[..., order] @ _for_each_head(key, query)[:, :, order]

    grads = grad_query, _sum_groups(grad_key, key), _sum_groups(grad_value, value), grad_scores
    return tuple(each.to(dtype) for each in grads)


def _scores(query, key, bias, is_causal, scale):
    scores = query.float() @ _for_each_head(key, query).mT * _scale(query, scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(is_later, -math.inf)
    return scores


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _dropout_factors(shape, dropout, seed):
    return dropout_mask(shape, dropout, seed) / (1 - dropout) if dropout else 1


def _rounded(tensor, dtype):
    return tensor.to(dtype).float()


def _for_each_head(shared, query):
    """Repeat a key or value, in float32, for each head of the query that shares it."""
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)


def _sum_groups(grad, shared):
    """Add up the gradients of the copies that ``_for_each_head`` made."""
    return grad.unflatten(1, (shared.shape[1], -1)).sum(2)


def route_mps_to_math():
    """Give MPS the unfused attention, since a CPU build of torch cannot choose a kernel for it."""
    original = F.scaled_dot_product_attention

    def scaled_dot_product_attention(query, key, value, attn_mask=None, *args, **kwargs):
        if not query.is_mps:
            return original(query, key, value, attn_mask, *args, **kwargs)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            bias = torch.zeros_like(attn_mask, dtype=query.dtype)
            attn_mask = bias.masked_fill(~attn_mask, -math.inf)
        out, _weights = torch.ops.aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, *args, **kwargs
        )
        return out

    F.scaled_dot_product_attention = scaled_dot_product_attention
