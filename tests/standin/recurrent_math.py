"""The arithmetic of recurrent layers on the host, with its derivative written out.

A kernel runs beneath autograd, so each function returns its result together with a function that
carries gradients back. That one adds the gradients of the weights to ``gradients``.
"""

from dataclasses import dataclass

import torch

RELU, TANH, LSTM, GRU = range(4)  # cuDNN's numbers for the modes
GATES = {RELU: 1, TANH: 1, LSTM: 4, GRU: 3}


@dataclass
class Weights:
    """Those of one layer in one direction."""

    from_input: torch.Tensor
    from_hidden: torch.Tensor
    input_bias: torch.Tensor
    hidden_bias: torch.Tensor
    projection: torch.Tensor | None = None


def _plain_cell(mode, a, b, h, c):
    new = (a + b).relu() if mode == RELU else (a + b).tanh()

    def backward(dh, dc):
        gates = dh * (new > 0 if mode == RELU else 1 - new**2)
        return gates, gates, 0, dc

    return new, c, backward


def _lstm_cell(mode, a, b, h, c):
    i, f, g, o = (a + b).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * c + i * g
    squashed = cell.tanh()

    def backward(dh, dc):
        dc = dc + dh * o * (1 - squashed**2)
        di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
        gates = torch.cat([di, df, dg, dh * squashed * o * (1 - o)], 1)
        return gates, gates, 0, dc * f

    return o * squashed, cell, backward


def _gru_cell(mode, a, b, h, c):
    (ar, az, an), (br, bz, bn) = a.chunk(3, 1), b.chunk(3, 1)
    r, z = (ar + br).sigmoid(), (az + bz).sigmoid()
    n = (an + r * bn).tanh()

    def backward(dh, dc):
        dn, dz = dh * (1 - z) * (1 - n**2), dh * (h - n) * z * (1 - z)
        dr = dn * bn * r * (1 - r)
        return torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1), dh * z, dc

    return n + z * (h - n), c, backward


_CELLS = {RELU: _plain_cell, TANH: _plain_cell, LSTM: _lstm_cell, GRU: _gru_cell}


def _step(mode, weights, x, h, c, product):
    a = product(x, weights.from_input.T) + weights.input_bias
    b = product(h, weights.from_hidden.T) + weights.hidden_bias
    unprojected, cell, through_cell = _CELLS[mode](mode, a, b, h, c)
    projects = weights.projection is not None

    def backward(dh, dc, gradients):
        if projects:
            gradients.projection += product(dh.T, unprojected)
            dh = product(dh, weights.projection)
        da, db, direct, dc = through_cell(dh, dc)
        gradients.from_input += product(da.T, x)
        gradients.from_hidden += product(db.T, h)
        gradients.input_bias += da.sum(0)
        gradients.hidden_bias += db.sum(0)
        return product(da, weights.from_input), product(db, weights.from_hidden) + direct, dc

    return product(unprojected, weights.projection.T) if projects else unprojected, cell, backward


def one_direction(mode, weights, x, h, c, batch_sizes, is_reversed, product):
    """Run one layer over packed rows, of which each time step has its entry in ``batch_sizes``."""
    inputs, h, c = x.split(batch_sizes), h.clone(), c.clone()
    times = sorted(range(len(inputs)), reverse=is_reversed)
    outputs, through_step = {}, {}
    for time in times:
        n = batch_sizes[time]
        outputs[time], c[:n], through_step[time] = _step(
            mode, weights, inputs[time], h[:n].clone(), c[:n].clone(), product
        )
        h[:n] = outputs[time]

    def backward(dy, dh, dc, gradients):
        dy, dh, dc, dx = dy.split(batch_sizes), dh.clone(), dc.clone(), {}
        for time in reversed(times):
            n = batch_sizes[time]
            dx[time], dh[:n], dc[:n] = through_step[time](dh[:n] + dy[time], dc[:n], gradients)
        return torch.cat([dx[time] for time in sorted(times)]), dh, dc

    return torch.cat([outputs[time] for time in sorted(times)]), h, c, backward
