import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gradaudit
from tests.support import assert_clean, is_marked, only_error

STEPS = [
    lambda h, w: h @ w,
    lambda h, w: h.tanh() + h,
    lambda h, w: F.gelu(h) * w[0],
    lambda h, w: F.leaky_relu(h + w[1], 0.2),
    lambda h, w: F.layer_norm(h, (6,), w[0], w[1]),
    lambda h, w: F.batch_norm(h, None, None, training=True),
    lambda h, w: h * h.softmax(-1) + h,
    lambda h, w: (h - h.amax(-1, keepdim=True).detach()).log_softmax(-1),
    lambda h, w: F.dropout(h, 0.2),
    lambda h, w: h.cumsum(0) / 3,
    lambda h, w: h.sort(-1).values,
    lambda h, w: torch.cat([h[:, 3:].sin(), h[:, :3]], 1),
    lambda h, w: h.clone().mul_(2).index_add_(0, torch.arange(6, device=h.device), w),
    lambda h, w: F.normalize(h + w[2], dim=-1),
    lambda h, w: F.conv1d(h[None], w.repeat(2, 2)[:8, :8, None])[0],
    lambda h, w: F.scaled_dot_product_attention(*[h[None, None]] * 3)[0, 0] + h,
]


class Wrapped(torch.autograd.Function):
    """One step as a custom Function, with its backward scaled by a factor."""

    @staticmethod
    def forward(ctx, step, factor, h, w):
        ctx.step, ctx.factor, ctx.seed = step, factor, 7
        ctx.save_for_backward(h, w)
        torch.manual_seed(ctx.seed)
        return step(h, w)

    @staticmethod
    def backward(ctx, upstream):  # cause
        torch.manual_seed(ctx.seed)
        gradients = torch.autograd.functional.vjp(ctx.step, ctx.saved_tensors, upstream)[1]
        return None, None, *(ctx.factor * gradient for gradient in gradients)


def program(steps, seed, wrapped, factor, dtype=torch.float32):
    torch.manual_seed(seed)
    start = torch.randn(8, 6, dtype=dtype, requires_grad=True)
    weights = [(0.5 * torch.randn(6, 6, dtype=dtype)).requires_grad_() for _ in steps]
    target = torch.randn(8, 6, dtype=dtype)

    def loss_fn():
        h = start
        for n, (step, w) in enumerate(zip(steps, weights, strict=True)):
            h = Wrapped.apply(STEPS[step], factor, h, w) if n == wrapped else STEPS[step](h, w)
        return F.mse_loss(h, target)

    return loss_fn, [start, *weights]


@pytest.mark.usefixtures("without_tf32")
@settings(max_examples=100, derandomize=True, deadline=None, phases=[Phase.generate])
@given(st.lists(st.integers(0, len(STEPS) - 1), min_size=1, max_size=6), st.integers(0, 999))
def test_honest_programs_pass_and_a_tenth_of_a_percent_fails(steps, seed):
    wrapped = seed % len(steps)
    for dtype in (torch.float32, torch.bfloat16):
        assert_clean(gradaudit.audit(*program(steps, seed, wrapped, 1.0, dtype)))
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):  # TF32 rounds by 0.1% too
        faulty = gradaudit.audit(*program(steps, seed, wrapped, 1.001))
    assert is_marked(only_error(faulty, "wrong-backward"))
