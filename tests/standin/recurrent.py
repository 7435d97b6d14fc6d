"""CUDA's fused LSTM and GRU cells, which keep their gates in a workspace for backward."""

import torch

from tests.standin.python_kernels import Kernels, check_dtype, widened

KERNELS = Kernels()


@KERNELS.register("_thnn_fused_lstm_cell")
def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    dtype = from_input.dtype
    check_dtype(dtype, from_hidden, cell, input_bias, hidden_bias)
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    admit, forget, emit = admit.sigmoid(), forget.sigmoid(), emit.sigmoid()
    candidate = candidate.tanh()
    new_cell = forget * cell + admit * candidate
    new_hidden = emit * new_cell.tanh()
    workspace = torch.cat([admit, forget, candidate, emit], 1)
    return new_hidden.to(dtype), new_cell.to(dtype), workspace.to(dtype)


@KERNELS.register("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(grad_hidden, grad_new_cell, cell, new_cell, workspace, has_bias):
    admit, forget, candidate, emit = widened(workspace).chunk(4, 1)
    squashed = widened(new_cell).tanh()
    if grad_hidden is None:
        grad_hidden = 0
    grad = grad_hidden * emit * (1 - squashed**2)
    if grad_new_cell is not None:
        grad = grad + grad_new_cell
    grad_admit = grad * candidate * admit * (1 - admit)
    grad_forget = grad * cell * forget * (1 - forget)
    grad_candidate = grad * admit * (1 - candidate**2)
    grad_emit = grad_hidden * squashed * emit * (1 - emit)
    grad_gates = torch.cat([grad_admit, grad_forget, grad_candidate, grad_emit], 1)
    grad_bias = grad_gates.sum(0).to(cell.dtype) if has_bias else None
    return grad_gates.to(cell.dtype), (grad * forget).to(cell.dtype), grad_bias


@KERNELS.register("_thnn_fused_gru_cell")
def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    dtype = from_input.dtype
    check_dtype(dtype, from_hidden, hidden, input_bias, hidden_bias)
    input_reset, input_update, input_new = _with_bias(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    candidate = (input_new + reset * hidden_new).tanh()
    new_hidden = candidate + update * (hidden - candidate)
    workspace = torch.cat([reset, update, candidate, widened(hidden), hidden_new], 1)
    return new_hidden.to(dtype), workspace.to(dtype)


@KERNELS.register("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad, workspace, has_bias):
    reset, update, candidate, hidden, hidden_new = widened(workspace).chunk(5, 1)
    grad_new = grad * (1 - update) * (1 - candidate**2)
    grad_update = grad * (hidden - candidate) * update * (1 - update)
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    grad_from_input = torch.cat([grad_reset, grad_update, grad_new], 1).to(grad.dtype)
    grad_from_hidden = torch.cat([grad_reset, grad_update, grad_new * reset], 1).to(grad.dtype)
    grad_hidden = (grad * update).to(grad.dtype)
    if not has_bias:
        return grad_from_input, grad_from_hidden, grad_hidden, None, None
    grad_biases = grad_from_input.sum(0), grad_from_hidden.sum(0)
    return grad_from_input, grad_from_hidden, grad_hidden, *grad_biases


def _with_bias(gates, bias):
    return widened(gates) if bias is None else widened(gates) + bias
