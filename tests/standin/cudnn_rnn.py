"""cuDNN's recurrent layers, after ``aten/src/ATen/native/cudnn/RNN.cpp`` and ``AutocastRNN.cpp``.

What sets them apart from other operators:

- The kernel reads the weights from one flat buffer, which it also returns.
- Forward advances a dropout state, and backward overwrites the reserve. No schema says so.
- The dropout state is made anew after each seeding or restoring of the default generator.
"""

import warnings
from dataclasses import dataclass
from functools import partial

import torch
import torch.backends.cudnn.rnn

from tests.standin import native
from tests.standin.python_kernels import dropout_mask, inside_a_kernel, unwritten, widened
from tests.standin.quirk_kernels import for_recurrence
from tests.standin.recurrent_math import GATES, GRU, LSTM, RELU, TANH, Weights, one_direction

KERNELS = {}

_DROPOUT_STATE_BYTES = 2**21  # about cuDNN's own
_RESERVE_BYTES = 64
_SEEDS_OF_A_CALL = 1000  # more than one for each layer and dtype
_NOT_FLAT = "RNN module weights are not part of single contiguous chunk of memory."
_MODES = {"rnn_relu": RELU, "rnn_tanh": TANH, "lstm": LSTM, "gru": GRU}


@dataclass
class _Network:
    mode: int
    input_size: int
    hidden_size: int
    proj_size: int
    layers: int
    bidirectional: bool

    @property
    def directions(self):
        return 1 + self.bidirectional

    def places(self):
        """Return each layer's offsets and shapes in the flat buffer, and the buffer's length.

        The biases have a place even if the module has none.
        """
        gates, width = GATES[self.mode] * self.hidden_size, self.proj_size or self.hidden_size
        places, length = [], 0
        for index in range(self.layers * self.directions):
            inputs = self.input_size if index < self.directions else width * self.directions
            shapes = [(gates, inputs), (gates, width), (gates,), (gates,)]
            shapes += [(self.proj_size, self.hidden_size)] * bool(self.proj_size)
            places.append([])
            for shape in map(torch.Size, shapes):
                places[-1].append((length, shape))
                length += shape.numel()
        return places, length

    def places_of_parameters(self, per_layer):
        has_bias = per_layer > 3
        layers = self.places()[0]
        return [place for layer in layers for place in layer if has_bias or len(place[1]) > 1]

    def weights_in(self, flat):
        return [
            Weights(*(flat[start : start + shape.numel()].view(shape) for start, shape in layer))
            for layer in self.places()[0]
        ]

    def flattened(self, weights, per_layer, dtype):
        """Copy the weights into a new buffer. Return it, and columns that share its memory."""
        flat = torch.zeros(self.places()[1], dtype=dtype, device=weights[0].device)
        columns = self.columns_of(flat, per_layer)
        for column, weight in zip(columns, weights, strict=True):
            column.copy_(weight.view_as(column))
        return flat, columns

    def columns_of(self, flat, per_layer):
        """Autograd does not know these for views."""
        empty = partial(torch.empty, 0, dtype=flat.dtype, device=flat.device)
        return [
            empty().set_(flat.untyped_storage(), start, (shape.numel(), 1))
            for start, shape in self.places_of_parameters(per_layer)
        ]

    def buffer_of(self, weights, per_layer):
        """Return the flat buffer that the weights lie in, or None."""
        first, length = weights[0], self.places()[1]
        flat = torch.empty(0, dtype=first.dtype, device=first.device).set_(first.untyped_storage())
        starts = [start for start, _ in self.places_of_parameters(per_layer)]
        expected = [flat.data_ptr() + start * flat.itemsize for start in starts]
        if len(flat) < length or expected != [weight.data_ptr() for weight in weights]:
            return None
        return flat.narrow(0, 0, length) if len(flat) > length else flat


def _product(a, b):
    return for_recurrence(a) @ for_recurrence(b) if "tf32" in native.active_quirks else a @ b


def _run(network, flat, x, hx, cx, batch_sizes, dropout, seed):
    """Run all layers on the host, in float32 or wider, as ``one_direction`` runs one."""
    weights, x, hx = network.weights_in(widened(flat)), widened(x), widened(hx)
    cx = hx if cx is None else widened(cx)
    factors, results = [], []
    for layer in range(network.layers):
        factors.append(1)
        if layer and dropout:
            factors[-1] = dropout_mask(x.shape, dropout, seed + layer).to(x.dtype) / (1 - dropout)
        x = x * factors[-1]
        for side in range(network.directions):
            n = len(results)
            state = hx[n], cx[n]
            results.append(
                one_direction(network.mode, weights[n], x, *state, batch_sizes, side, _product)
            )
        x = torch.cat([result[0] for result in results[-network.directions :]], 1)

    def backward(dy, dhy, dcy):
        dhx, dcx, dw = dhy.clone(), dcy.clone(), torch.zeros_like(widened(flat))
        gradients = network.weights_in(dw)
        for layer in reversed(range(network.layers)):
            parts, dy = dy.chunk(network.directions, 1), 0
            for n, part in enumerate(parts, layer * network.directions):
                dx, dhx[n], dcx[n] = results[n][3](part, dhy[n], dcy[n], gradients[n])
                dy = dy + dx * factors[layer]
        return dy, dhx, dcx, dw

    hy, cy = (torch.stack([result[n] for result in results]) for n in (1, 2))
    return x, hy, cy, backward


def _as_rows(x, batch_first, batch_sizes):
    """Return packed rows, their batch sizes, and a function that lays rows out as ``x`` is."""
    if batch_sizes:
        return x, list(batch_sizes), lambda rows: rows
    x = x.transpose(0, 1) if batch_first else x

    def laid_out(rows):
        steps = rows.view(*x.shape[:2], -1)
        return steps.transpose(0, 1) if batch_first else steps

    return x.flatten(0, 1), [x.shape[1]] * len(x), laid_out


def _check(x, weights, hx, cx):
    for tensor in (*weights, hx, x if cx is None else cx):
        if (tensor.device, tensor.dtype) != (x.device, x.dtype):
            raise RuntimeError("Input and parameter tensors differ in their device or dtype")
    if not hx.is_contiguous() or not (cx is None or cx.is_contiguous()):
        raise RuntimeError("rnn: hx is not contiguous")


def _counter_in(memory):
    return _on_host(memory)[:8].view(torch.int64)


def _on_host(tensor):
    return None if tensor is None else torch.ops.standin.host_view(tensor)


def _on_device(tensor):
    return torch.ops.standin.device_view(tensor)


def _kernel(name):
    """Register a function of the device's tensors, since these kernels must keep their storages."""

    def decorate(function):
        def kernel(*args, **kwargs):
            with inside_a_kernel(), torch._C._AutoDispatchBelowADInplaceOrView():
                return function(*args, **kwargs)

        KERNELS[name] = kernel
        return function

    return decorate


@_kernel("_cudnn_rnn")
def _forward(x, weights, per_layer, flat, hx, cx, mode, *settings):
    hidden, proj, layers, batch_first, dropout, train, bidirectional, batch_sizes, state = settings
    _check(x, weights, hx, cx)
    network = _Network(mode, x.shape[-1], hidden, proj, layers, bidirectional)
    if flat is None:
        warnings.warn(_NOT_FLAT, stacklevel=1)
        flat, _ = network.flattened(weights, per_layer, x.dtype)
    if flat.dtype != x.dtype:
        raise RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM")
    dropout, seed = dropout if train else 0.0, 0
    reserve = _on_device(
        unwritten((_RESERVE_BYTES,), torch.uint8) if train else torch.empty(0, dtype=torch.uint8)
    )
    if dropout:
        # Nothing promises the same mask in another dtype.
        seed = int(_counter_in(state)) + x.itemsize
        _counter_in(state).add_(_SEEDS_OF_A_CALL)
    if train:
        _counter_in(reserve).fill_(seed)
    rows, sizes, laid_out = _as_rows(_on_host(x), batch_first, batch_sizes)
    y, hy, cy, _ = _run(
        network, _on_host(flat), rows, _on_host(hx), _on_host(cx), sizes, dropout, seed
    )
    outputs = laid_out(y.to(x.dtype)), hy.to(x.dtype), y.new_empty(0) if cx is None else cy
    return *(_on_device(output.to(x.dtype)) for output in outputs), reserve, flat


@_kernel("_cudnn_rnn_backward")
def _backward(x, weights, per_layer, flat, hx, cx, y, dy, dhy, dcy, mode, *settings):
    hidden, proj, layers, batch_first, dropout, train, bidirectional, batch_sizes = settings[:8]
    _, reserve, wanted = settings[8:]
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    network = _Network(mode, x.shape[-1], hidden, proj, layers, bidirectional)
    seed = int(_counter_in(reserve))
    _counter_in(reserve).add_(1)
    rows, sizes, laid_out = _as_rows(_on_host(x), batch_first, batch_sizes)
    *_, through = _run(
        network, _on_host(flat), rows, _on_host(hx), _on_host(cx), sizes, dropout, seed
    )
    pairs = (dy, y), (dhy, hx), (None, hx) if cx is None else (dcy, cx)
    dy, dhy, dcy = (widened(_on_host(torch.zeros_like(t) if g is None else g)) for g, t in pairs)
    dx, dhx, dcx, dw = through(_as_rows(dy, batch_first, batch_sizes)[0], dhy, dcy)
    dx, dhx, dcx, dw = (_on_device(t.to(x.dtype)) for t in (laid_out(dx), dhx, dcx, dw))
    columns = network.columns_of(dw, per_layer)
    dw = [column.resize_as_(weight) for column, weight in zip(columns, weights, strict=True)]
    return dx, dhx, None if cx is None else dcx, dw if wanted[3] else []


@_kernel("_cudnn_rnn_flatten_weight")
def _flatten_weight(weights, per_layer, input_size, mode, hidden, proj, layers, _, bidirectional):
    network = _Network(mode, input_size, hidden, proj, layers, bidirectional)
    flat, columns = network.flattened(weights, per_layer, weights[0].dtype)
    for weight, column in zip(weights, columns, strict=True):
        weight.set_(column.view_as(weight))
    return flat


@_kernel("_cudnn_init_dropout_state")
def _init_dropout_state(dropout, train, seed, **options):
    state = torch.zeros(_DROPOUT_STATE_BYTES, dtype=torch.uint8, device="cuda")
    _counter_in(state).fill_(seed // 2)
    return state


class _DropoutState:
    """torch keeps one for each device, out of Python's reach."""

    buffer = None

    @classmethod
    def get(cls, is_needed):
        if is_needed and (native.library.standin_take_generator_was_set() or cls.buffer is None):
            seed = torch.empty((), dtype=torch.int64, device="cuda")
            seed = seed.random_(generator=torch.cuda.default_generators[0]).item()
            options = {"dtype": torch.uint8, "device": torch.device("cuda", 0)}
            cls.buffer = torch._cudnn_init_dropout_state(0.5, True, seed, **options)
        return cls.buffer


def _layer(mode, original, x, *args):
    """What ``torch.lstm`` and its kin do with a tensor that cuDNN accepts."""
    if not (torch.backends.cudnn.is_acceptable(x) and x.numel()):
        return original(x, *args)
    is_packed = isinstance(args[2], list | tuple)
    batch_sizes, *args = (*args, False) if is_packed else (None, *args)
    state, weights, _, layers, dropout, train, bidirectional, batch_first = args
    with torch._C.DisableTorchFunction():  # in torch, all of this is C++
        hx, cx = state if mode == LSTM else (state, None)
        hidden = (hx if cx is None else cx).shape[2]
        proj = hx.shape[2] if hx.shape[2] != hidden else 0
        network = _Network(mode, x.shape[-1], hidden, proj, layers, bidirectional)
        per_layer = len(weights) // (layers * network.directions)
        flat = network.buffer_of(weights, per_layer)
        dropout_state = _DropoutState.get(train and dropout > 0)
        if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
            # Always to float16, even if autocast was asked for bfloat16.
            if weights[0].dtype != torch.float16:
                flat, weights = network.flattened(weights, per_layer, torch.float16)
            x, hx, cx = (t if t is None else t.half() for t in (x, hx, cx))
        sizes = batch_sizes.tolist() if is_packed else []
        settings = hidden, proj, layers, batch_first, dropout, train, bidirectional, sizes
        with torch._C._DisableAutocast():
            outputs = torch._cudnn_rnn(
                x, weights, per_layer, flat, hx, cx, mode, *settings, dropout_state
            )
    return outputs[: 3 if mode == LSTM else 2]


def _is_acceptable(tensor):
    dtypes = torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    return torch.backends.cudnn.enabled and tensor.is_cuda and tensor.dtype in dtypes


def route_layers_to_cudnn():
    """Supply what a CPU build of torch lacks between ``nn.LSTM`` and these kernels."""
    for name, mode in _MODES.items():
        setattr(torch._VF, name, partial(_layer, mode, getattr(torch._VF, name)))
    torch.backends.cudnn.is_acceptable = _is_acceptable
    torch.backends.cudnn.rnn.get_cudnn_mode = lambda name: _MODES[name.lower()]
    torch._use_cudnn_rnn_flatten_weight = lambda: True
