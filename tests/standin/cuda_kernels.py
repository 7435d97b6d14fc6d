"""Operators that only CUDA shows, with CUDA's outputs and refusals, computed on the host."""

import math
import random
from functools import wraps

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from tests.standin import controls, native

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
KERNELS = {}
_order = random.Random()


class OnHost:
    """An output that CUDA leaves on the host."""

    def __init__(self, tensor):
        self.tensor = tensor


def kernel(name, host_arguments=(), table=KERNELS):
    def register(function):
        @wraps(function)
        def call(*args, **kwargs):
            with (
                torch._C.DisableTorchFunction(),
                torch._C._DisableAutocast(),
                torch._C._DisableTorchDispatch(),
            ):
                for position, argument in enumerate(args):
                    if (
                        torch.is_tensor(argument)
                        and argument.is_cpu
                        and position not in host_arguments
                    ):
                        raise RuntimeError(
                            f"Expected all tensors to be on the same device ({name}, {position})"
                        )
                args = tree_map_only(torch.Tensor, torch.ops.standin.host_view, args)
                with torch.no_grad():
                    result = tree_map_only(
                        torch.Tensor, torch.ops.standin.device_view, function(*args, **kwargs)
                    )
                return tree_map_only(OnHost, lambda kept: kept.tensor, result)

        table[name] = call
        return function

    return register


def wide(tensor):
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor


def junk(shape, dtype):
    """Memory that CUDA allocates and does not write."""
    count = math.prod(shape) * dtype.itemsize
    data = bytearray(_order.randbytes(count) if "dirty" in controls.active_quirks else count)
    return torch.frombuffer(data, dtype=dtype).clone().view(shape)


def new_seed():
    return int(torch.ops.standin.host_view(torch.randint(2**62, (), device="cuda")))


def kept(shape, chance, seed):
    return (
        torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
        >= chance
    )


@kernel("native_dropout")
def _dropout(x, p, train):
    """The mask follows the order in memory, and the width of the dtype, as vectorised loads do."""
    mask = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), mask
    mask.as_strided((x.numel(),), (1,)).copy_(kept(x.numel(), p, new_seed() + x.itemsize))
    return (wide(x) * mask * (1 / (1 - p) if p < 1 else 0)).to(x.dtype), mask


for _name in ("_softmax", "_log_softmax"):

    @kernel(_name)
    def _softmax(x, dim, half_to_float, name=_name):
        if half_to_float and x.dtype != torch.float16:
            raise RuntimeError("conversion is supported for Half type only")
        return getattr(aten, name)(x.float() if half_to_float else x, dim, False)

    @kernel(f"{_name}_backward_data")
    def _softmax_backward(grad, out, dim, dtype, name=f"{_name}_backward_data"):
        if grad.dtype != dtype and (grad.dtype, dtype) != (torch.float32, torch.float16):
            raise RuntimeError(
                "expected input and grad types to match, or input to be at::Half "
                "and grad to be at::Float"
            )
        return getattr(aten, name)(grad, out, dim, grad.dtype).to(dtype)


@kernel("histc")
def _histc(x, *args):  # CUDA takes integers too
    return torch.histc(x if x.is_floating_point() else x.double(), *args).to(x.dtype)


def _same_dtype(first, *others):
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise RuntimeError(f"expected scalar type {first.dtype} but found {other.dtype}")


@kernel("native_layer_norm")
def _layer_norm(x, shape, weight, bias, eps):
    _same_dtype(x, weight, bias)
    out, mean, rstd = aten.native_layer_norm(wide(x), shape, wide(weight), wide(bias), eps)
    return out.to(x.dtype), mean, rstd


@kernel("native_layer_norm_backward")
def _layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    _same_dtype(x, grad, weight)
    _same_dtype(wide(x), mean, rstd)
    grads = aten.native_layer_norm_backward(
        wide(grad), wide(x), shape, mean, rstd, wide(weight), wide(bias), wanted
    )
    return tuple(g if g is None else g.to(x.dtype) for g in grads)


@kernel("_fused_rms_norm")
def _rms_norm(x, shape, weight, eps):
    _same_dtype(x, weight)
    eps = torch.finfo(wide(x).dtype).eps if eps is None else eps
    rstd = (wide(x).square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd


@kernel("_fused_rms_norm_backward")
def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    _same_dtype(x, grad, weight)
    _same_dtype(wide(x), rstd)
    unit, scaled = x * rstd, wide(grad) * (1 if weight is None else weight)
    dx = rstd * (scaled - unit * (scaled * unit).mean(tuple(range(-len(shape), 0)), keepdim=True))
    dw = (grad * unit).reshape(-1, *shape).sum(0)
    return dx.to(x.dtype) if wanted[0] else None, dw.to(x.dtype) if wanted[1] else None


@kernel("cudnn_batch_norm")
def _batch_norm(x, weight, bias, mean, var, training, momentum, eps):
    _same_dtype(wide(x), weight, bias, mean, var)
    out, *statistics = aten.native_batch_norm(
        wide(x), weight, bias, mean, var, training, momentum, eps
    )
    return out.to(x.dtype), *statistics, torch.empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def _batch_norm_backward(x, grad, weight, mean, var, saved_mean, saved_invstd, eps, reserve):
    _same_dtype(x, grad)
    _same_dtype(wide(x), weight, saved_mean, saved_invstd)
    dx, dw, db = aten.native_batch_norm_backward(
        wide(grad), wide(x), weight, mean, var, saved_mean, saved_invstd, True, eps, [True] * 3
    )
    return dx.to(x.dtype), dw, db


# ---- attention
def _scores(q, k, bias, causal, scale):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias
    return (
        scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -math.inf)
        if causal
        else scores
    )


def _attend(q, k, v, bias, p, causal, scale, dtypes):
    if q.dtype not in dtypes:
        raise RuntimeError(f"this attention kernel does not support {q.dtype}")
    _same_dtype(q, k, v, bias)
    seed, scores = new_seed() if p else 0, _scores(q, k, bias, causal, scale)
    lse = scores.logsumexp(-1).nan_to_num(neginf=0.0)
    weights = (scores - lse[..., None]).exp()
    if p:
        weights = weights * kept(weights.shape, p, seed) / (1 - p)
    out = weights.to(q.dtype).float() @ v.float().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return out.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2), lse, seed


def _attend_backward(grad, q, k, v, bias, out, lse, seed, p, causal, scale):
    _same_dtype(q, grad, k, v, out, bias)
    _same_dtype(torch.empty(0, dtype=torch.float32), lse)
    groups, grad = q.shape[1] // k.shape[1], grad.float()
    weights = (_scores(q, k, bias, causal, scale) - lse[:, :, : q.shape[2], None]).exp()
    factor = kept(weights.shape, p, int(seed)) / (1 - p) if p else 1
    keys, values = (t.float().repeat_interleave(groups, 1) for t in (k, v))
    dv = (weights * factor).to(q.dtype).float().mT @ grad
    ds = weights * (grad @ values.mT * factor - (grad * out).sum(-1, keepdim=True))
    rounded = ds.to(q.dtype).float() * (scale or q.shape[-1] ** -0.5)
    order = _shuffled(k.shape[2]) if "atomics" in controls.active_quirks else slice(None)
    dq, dk = rounded[..., order] @ keys[:, :, order], rounded.mT @ q.float()
    dk, dv = (t.unflatten(1, (-1, groups)).sum(2) for t in (dk, dv))
    return tuple(t.to(q.dtype) for t in (dq, dk, dv, ds))


@kernel("_scaled_dot_product_flash_attention")
def _flash(q, k, v, p=0.0, causal=False, debug=False, *, scale=None):
    out, lse, seed = _attend(q, k, v, None, p, causal, scale, HALVES)
    rng = torch.tensor([seed, 0], dtype=torch.uint64) if p else junk((2,), torch.uint64)
    return out, lse, None, None, q.shape[2], k.shape[2], rng, junk((), torch.uint64), q.new_empty(0)


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(grad, q, k, v, out, lse, _a, _b, _c, _d, p, causal, rng, unused, *, scale=None):
    return _attend_backward(grad, q, k, v, None, out, lse, rng[0].item(), p, causal, scale)[:3]


@kernel("_scaled_dot_product_efficient_attention")
def _efficient(q, k, v, bias, needs_lse, p=0.0, causal=False, *, scale=None):
    if (
        bias is not None
        and (bias.stride(-1) != 1 or bias.stride(2) % (16 // bias.itemsize))
        and q.shape[2] > 1
    ):
        raise RuntimeError("attn_bias is not correctly aligned (strideM)")
    out, lse, seed = _attend(q, k, v, bias, p, causal, scale, (*HALVES, torch.float32))
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=math.inf) if needs_lse else lse[..., :0].clone()
    pair = [torch.tensor(n) if p else junk((), torch.int64) for n in (seed, 0)]
    return out, lse, *map(OnHost, pair)


@kernel("_scaled_dot_product_efficient_attention_backward", host_arguments=(7, 8))
def _efficient_backward(
    grad, q, k, v, bias, out, lse, seed, offset, p, wanted, causal=False, *, scale=None
):
    if q.shape[1] > 1 and lse.stride(1) % 8:
        raise RuntimeError("LSE is not correctly aligned (strideH)")
    *grads, ds = _attend_backward(grad, q, k, v, bias, out, lse, seed, p, causal, scale)
    return *grads, ds if wanted[3] else None


@kernel("_scaled_dot_product_cudnn_attention")
def _cudnn(q, k, v, bias, needs_lse, p=0.0, causal=False, debug=False, *, scale=None):
    out, lse, seed = _attend(q, k, v, bias, p, causal, scale, HALVES)
    pair = [torch.tensor(n) if p else junk((), torch.int64) for n in (seed, 0)]
    return (
        out,
        lse[..., None] if needs_lse else None,
        None,
        None,
        q.shape[2],
        k.shape[2],
        *pair,
        None,
    )


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(
    grad, q, k, v, out, lse, seed, offset, bias, _a, _b, _c, _d, p, causal, *, scale=None
):
    return _attend_backward(grad, q, k, v, bias, out, lse[..., 0], seed, p, causal, scale)[:3]


# ---- recurrent cells, which keep their gates in a workspace
def _biased(gates, bias):
    return wide(gates) if bias is None else wide(gates) + bias


@kernel("_thnn_fused_lstm_cell")
def _lstm(from_input, from_hidden, c, input_bias=None, hidden_bias=None):
    _same_dtype(from_input, from_hidden, c, input_bias, hidden_bias)
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new = f * c + i * g
    return tuple(t.to(c.dtype) for t in (o * new.tanh(), new, torch.cat([i, f, g, o], 1)))


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(dh, dc, c, new, workspace, has_bias):
    i, f, g, o = wide(workspace).chunk(4, 1)
    dh, squashed = 0 if dh is None else dh, wide(new).tanh()
    dc = dh * o * (1 - squashed**2) + (0 if dc is None else dc)
    gates = torch.cat(
        [
            dc * g * i * (1 - i),
            dc * c * f * (1 - f),
            dc * i * (1 - g**2),
            dh * squashed * o * (1 - o),
        ],
        1,
    )
    return gates.to(c.dtype), (dc * f).to(c.dtype), gates.sum(0).to(c.dtype) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def _gru(from_input, from_hidden, h, input_bias=None, hidden_bias=None):
    _same_dtype(from_input, from_hidden, h, input_bias, hidden_bias)
    (ir, iz, i_n), (hr, hz, hn) = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_hidden, hidden_bias).chunk(3, 1),
    )
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (i_n + r * hn).tanh()
    return (n + z * (h - n)).to(h.dtype), torch.cat([r, z, n, wide(h), hn], 1).to(h.dtype)


@kernel("_thnn_fused_gru_cell_backward")
def _gru_backward(grad, workspace, has_bias):
    r, z, n, h, hn = wide(workspace).chunk(5, 1)
    dn, dz = grad * (1 - z) * (1 - n**2), grad * (h - n) * z * (1 - z)
    dr = dn * hn * r * (1 - r)
    a, b = torch.cat([dr, dz, dn], 1).to(grad.dtype), torch.cat([dr, dz, dn * r], 1).to(grad.dtype)
    return (
        a,
        b,
        (grad * z).to(grad.dtype),
        a.sum(0) if has_bias else None,
        b.sum(0) if has_bias else None,
    )


# ---- quirks that are off unless asked for
def _shuffled(count):
    return torch.tensor(_order.sample(range(count), count), dtype=torch.int64)


def _tf32(tensor, setting):
    if tensor.dtype != torch.float32 or setting.fp32_precision != "tf32":
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _with_tf32(table):
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    kernel("convolution", table=table)(
        lambda x, w, *rest: aten.convolution(_tf32(x, conv), _tf32(w, conv), *rest)
    )
    kernel("convolution_backward", table=table)(
        lambda *args: aten.convolution_backward(*(_tf32(t, conv) for t in args[:3]), *args[3:])
    )
    for name in ("mm", "bmm"):
        kernel(name, table=table)(
            lambda a, b: (
                _tf32(a, matmul) @ _tf32(b, matmul) if a.dtype == b.dtype else _same_dtype(a, b)
            )
        )
    kernel("addmm", table=table)(
        lambda c, a, b, **scalars: torch.addmm(c, _tf32(a, matmul), _tf32(b, matmul), **scalars)
    )


def _with_atomics(table):
    def is_free(index):
        return index.dim() and not torch.are_deterministic_algorithms_enabled()

    def index_add(to, dim, index, source, *, alpha=1):
        if is_free(index):
            order = _shuffled(len(index))
            index, source = index[order], source.index_select(dim, order)
        return to.index_add(dim, index, source, alpha=alpha)

    def scatter_add(to, dim, index, source):
        if is_free(index):
            order = _shuffled(index.shape[dim])
            index, source = index.index_select(dim, order), source.index_select(dim, order)
        return to.scatter_add(dim, index, source)

    for function in (index_add, scatter_add):
        name = function.__name__
        kernel(name, table=table)(function)

        def in_place(to, *args, fresh=table[name], **kwargs):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                torch.ops.standin.host_view(to).copy_(
                    torch.ops.standin.host_view(fresh(to, *args, **kwargs))
                )
            return to

        table[f"{name}_"] = in_place


def install():
    _with_tf32(controls.QUIRK_KERNELS.setdefault("tf32", {}))
    _with_atomics(controls.QUIRK_KERNELS.setdefault("atomics", {}))
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        KERNELS[name] = KERNELS[f"{name}.Tensor"] = lambda *args: False
    native.until_exit.enter_context(native.kernels_in_python(KERNELS))

    def without_cudnn(function):  # there is no _cudnn_rnn here, so recurrent layers take the cells
        def call(*args):
            native.state.has_cudnn = 0
            try:
                return function(*args)
            finally:
                native.state.has_cudnn = 1

        return call

    native.state.has_cudnn = 1
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, without_cudnn(getattr(torch._VF, name)))
    torch.backends.cudnn.is_acceptable = lambda tensor: False
