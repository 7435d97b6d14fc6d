"""Dropout, softmax, norms and the like, where CUDA's outputs or refusals are not the CPU's."""

import torch

from tests.standin.python_kernels import Kernels, check_dtype, draw_seed, dropout_mask, widened

aten = torch.ops.aten
KERNELS = Kernels()


@KERNELS.register("native_dropout")
def dropout(x, probability, train):
    """The mask follows the order in memory and the width of the dtype, as vectorized loads do."""
    mask = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), mask
    in_memory_order = mask.as_strided((x.numel(),), (1,))
    in_memory_order.copy_(dropout_mask(x.numel(), probability, draw_seed() + x.itemsize))
    scale = 1 / (1 - probability) if probability < 1 else 0
    return (widened(x) * mask * scale).to(x.dtype), mask


@KERNELS.register("_softmax")
def softmax(x, dim, half_to_float):
    return aten._softmax(_softmax_input(x, half_to_float), dim, False)


@KERNELS.register("_log_softmax")
def log_softmax(x, dim, half_to_float):
    return aten._log_softmax(_softmax_input(x, half_to_float), dim, False)


@KERNELS.register("_softmax_backward_data")
def softmax_backward(grad, out, dim, input_dtype):
    _check_softmax_gradient(grad, input_dtype)
    return aten._softmax_backward_data(grad, out, dim, grad.dtype).to(input_dtype)


@KERNELS.register("_log_softmax_backward_data")
def log_softmax_backward(grad, out, dim, input_dtype):
    _check_softmax_gradient(grad, input_dtype)
    return aten._log_softmax_backward_data(grad, out, dim, grad.dtype).to(input_dtype)


def _softmax_input(x, half_to_float):
    """CUDA can read float16 and write float32 in one kernel, which the CPU refuses."""
    if not half_to_float:
        return x
    if x.dtype != torch.float16:
        raise RuntimeError("conversion is supported for Half type only")
    return x.float()


def _check_softmax_gradient(grad, input_dtype):
    was_half_to_float = input_dtype == torch.float16 and grad.dtype == torch.float32
    if grad.dtype != input_dtype and not was_half_to_float:
        raise RuntimeError(
            "expected input and grad types to match, "
            "or input to be at::Half and grad to be at::Float"
        )


@KERNELS.register("native_layer_norm")
def layer_norm(x, shape, weight, bias, eps):
    """The statistics of 16-bit inputs are float32."""
    check_dtype(x.dtype, weight, bias)
    out, mean, rstd = aten.native_layer_norm(widened(x), shape, widened(weight), widened(bias), eps)
    return out.to(x.dtype), mean, rstd


@KERNELS.register("native_layer_norm_backward")
def layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    wide_x = widened(x)
    check_dtype(x.dtype, grad, weight)
    check_dtype(wide_x.dtype, mean, rstd)
    grads = aten.native_layer_norm_backward(
        widened(grad), wide_x, shape, mean, rstd, widened(weight), widened(bias), wanted
    )
    return tuple(None if each is None else each.to(x.dtype) for each in grads)


@KERNELS.register("_fused_rms_norm")
def rms_norm(x, shape, weight, eps):
    check_dtype(x.dtype, weight)
    wide_x = widened(x)
    if eps is None:
        eps = torch.finfo(wide_x.dtype).eps
    rstd = (_mean_over(shape, wide_x.square()) + eps).rsqrt()
    out = wide_x * rstd
    if weight is not None:
        out = out * weight
    return out.to(x.dtype).contiguous(), rstd


@KERNELS.register("_fused_rms_norm_backward")
def rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    wide_x = widened(x)
    check_dtype(x.dtype, grad, weight)
    check_dtype(wide_x.dtype, rstd)
    normed = wide_x * rstd
    grad_normed = widened(grad) if weight is None else widened(grad) * weight
    grad_x = rstd * (grad_normed - normed * _mean_over(shape, grad_normed * normed))
    grad_weight = (grad * normed).reshape(-1, *shape).sum(0)
    wants_x, wants_weight = wanted
    return (
        grad_x.to(x.dtype) if wants_x else None,
        grad_weight.to(x.dtype) if wants_weight else None,
    )


def _mean_over(shape, x):
    """Average over the last dimensions of ``x``, which have this shape."""
    return x.mean(tuple(range(-len(shape), 0)), keepdim=True)


@KERNELS.register("cudnn_batch_norm")
def batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    wide_x = widened(x)
    check_dtype(wide_x.dtype, weight, bias, running_mean, running_var)
    out, mean, rstd = aten.native_batch_norm(
        wide_x, weight, bias, running_mean, running_var, training, momentum, eps
    )
    reserve = torch.empty(0, dtype=torch.uint8)
    return out.to(x.dtype), mean, rstd, reserve


@KERNELS.register("cudnn_batch_norm_backward")
def batch_norm_backward(x, grad, weight, running_mean, running_var, mean, rstd, eps, reserve):
    """Autograd calls this one only for training mode."""
    wide_x = widened(x)
    check_dtype(x.dtype, grad)
    check_dtype(wide_x.dtype, weight, mean, rstd)
    grad_x, grad_weight, grad_bias = aten.native_batch_norm_backward(
        widened(grad), wide_x, weight, running_mean, running_var, mean, rstd, True, eps, [True] * 3
    )
    return grad_x.to(x.dtype), grad_weight, grad_bias


@KERNELS.register("histc")
def histc(x, *args):
    """CUDA takes integers too, and mixtures of experts count their tokens that way."""
    return torch.histc(x if x.is_floating_point() else x.double(), *args).to(x.dtype)


@KERNELS.register("_use_cudnn_ctc_loss", host_arguments=(1,))
@KERNELS.register("_use_cudnn_ctc_loss.Tensor", host_arguments=(1, 2, 3))
def use_cudnn_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank):
    if torch.is_tensor(input_lengths):
        lengths_fit = input_lengths.dtype == target_lengths.dtype == torch.int32
    else:
        lengths_fit = set(input_lengths) == {len(log_probs)}
    kinds = log_probs.dtype, targets.dtype, targets.dim(), blank
    is_supported = lengths_fit and kinds == (torch.float32, torch.int32, 1, 0)
    return is_supported and torch.backends.cudnn.enabled


@KERNELS.register("_cudnn_ctc_loss", host_arguments=(1,))
@KERNELS.register("_cudnn_ctc_loss.Tensor", host_arguments=(1, 2, 3))
def cudnn_ctc_loss(scores, targets, input_lengths, target_lengths, blank, *options):
    """It takes float32 alone, normalises its input, and returns the gradient with the losses."""
    check_dtype(torch.float32, scores)
    given = scores.log_softmax(2), targets, input_lengths, target_lengths
    losses, alphas = aten._ctc_loss(*given, blank)
    return losses, aten._ctc_loss_backward(torch.ones_like(losses), *given, losses, alphas, blank)


@KERNELS.register("_use_miopen_ctc_loss", host_arguments=(1,))
@KERNELS.register("_use_miopen_ctc_loss.Tensor", host_arguments=(1, 2, 3))
def use_miopen_ctc_loss(*args):
    """The stand-in poses as an NVIDIA card."""
    return False
