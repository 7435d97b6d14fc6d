"""Losses as people write them: each is consistent, and still shows a fault planted beneath it."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradaudit
from tests.fixtures.devices import require_checkpoints_to_repeat_draws
from tests.support import assert_clean, culprits, is_marked, only_error


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):  # cause
        return upstream * ctx.factor, None


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(numpy.sin(x.detach().cpu().numpy())).to(x.device)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0].cos()


class InPlaceDouble(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, upstream):
        x, weight = (tensor.to(upstream.dtype) for tensor in ctx.saved_tensors)
        return upstream @ weight.T, x.T @ upstream


class PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.mark_non_differentiable(scale)
        return x, scale

    @staticmethod
    def backward(ctx, upstream, _):
        return upstream, None


pass_through = PassThrough.apply  # bound before any audit begins


class GradientInForward(torch.autograd.Function):
    """As fused losses do, to spare the memory of their logits."""

    @staticmethod
    def forward(ctx, x, weight):
        with torch.enable_grad():
            total = (x @ weight).logsumexp(-1).mean()
            ctx.gradients = torch.autograd.grad(total, (x, weight))
        return total.detach()

    @staticmethod
    def backward(ctx, upstream):
        return tuple(upstream * gradient for gradient in ctx.gradients)


@torch.library.custom_op("gradaudit_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, upstream: 3 * ctx.saved_tensors[0] ** 2 * upstream,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


def in_place(h, layer):
    h = layer(h).relu_()
    h = h.clone()
    h[:, :2] *= 3
    h[0] = h[1] + h[2]
    return h.t_().add_(1).t()


def filled_in_a_loop(h, layer):
    out = torch.empty_like(h)
    for row in range(len(h)):
        out[row] = layer(h[row]).tanh()
    return out


def gradient_penalty(h, layer):
    (slope,) = torch.autograd.grad(layer(h).tanh().softmax(-1)[:, 0].sum(), h, create_graph=True)
    return slope.square() + h


def observed_by_hooks(h, layer):
    h.register_hook(lambda gradient: gradient.clamp(-1e3, 1e3))
    with layer.register_full_backward_hook(lambda *_: None):
        return layer(h)


def logged(h, layer):
    h = layer(h)
    assert h.mean().item() < 1e3 and len(h.detach().cpu().numpy()) == len(h.tolist())
    return h


def counted(h, layer):
    return layer(h) / (1.0 + float((h > 0).sum()))


def offloaded(h, layer):
    with torch.autograd.graph.save_on_cpu():
        return layer(h).sigmoid()


def clamped_through_data(h, layer):
    layer.weight.data.clamp_(-10, 10)
    return layer(h)


STYLES = {
    "dropout": lambda h, layer: F.dropout(layer(h), 0.3),
    "batch_norm": lambda h, layer: F.batch_norm(
        layer(h), torch.zeros(8), torch.ones(8), training=True
    ),
    "tied": lambda h, layer: layer(h).tanh() @ layer.weight,
    "checkpoint": lambda h, layer: checkpoint(
        lambda x: F.dropout(layer(x)), h, use_reentrant=False
    ),
    "reentrant": lambda h, layer: checkpoint(lambda x: F.dropout(layer(x)), h, use_reentrant=True),
    "numpy_function": lambda h, layer: NumpySine.apply(layer(h)),
    "gradient_in_forward": lambda h, layer: layer(h) * GradientInForward.apply(h, layer.weight),
    "inputs_returned": lambda h, layer: torch.mul(*pass_through(layer(h), torch.rand(8))) + h,
    "in_place_function": lambda h, layer: InPlaceDouble.apply(layer(h)),
    "custom_op": lambda h, layer: cube(layer(h)),
    "compiled": lambda h, layer: torch.compile(layer, backend="aot_eager", fullgraph=True)(h),
    "complex": lambda h, layer: torch.fft.irfft(torch.fft.rfft(layer(h)) * (1 + 2j)),
    "cholesky": lambda h, layer: layer(h) @ torch.linalg.cholesky(h.T @ h + torch.eye(8)),
    "sorted": lambda h, layer: layer(h).sort(0).values.cumsum(0),
    "sparse_matrix": lambda h, layer: torch.sparse.mm(torch.eye(16).to_sparse(), layer(h)),
    "vmap": lambda h, layer: torch.vmap(layer)(h),
} | {
    style.__name__: style
    for style in (
        in_place,
        filled_in_a_loop,
        gradient_penalty,
        observed_by_hooks,
        logged,
        counted,
        offloaded,
        clamped_through_data,
    )
}


def build(style, factor, dtype=torch.float32, sparse=False):
    model = nn.ModuleDict({"table": nn.Embedding(20, 8, sparse=sparse), "layer": nn.Linear(8, 8)})
    tokens, target = torch.randint(20, (16,)), torch.randn(16, 8)
    model.to(dtype)

    def loss_fn():
        hidden = Scaled.apply(model.table(tokens), factor)
        return F.mse_loss(style(hidden, model.layer).float(), target)

    return loss_fn, model


def assert_tells_them_apart(build_with, factor=1.001):
    assert_clean(gradaudit.audit(*build_with(1.0)))
    report = gradaudit.audit(*build_with(factor))
    assert is_marked(only_error(report, "wrong-backward"))
    assert culprits(report) == {"table.weight"}


@pytest.mark.parametrize("name", STYLES)
def test_style(name):
    if name in ("checkpoint", "reentrant"):
        require_checkpoints_to_repeat_draws()
    assert_tells_them_apart(lambda factor: build(STYLES[name], factor))


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float64, 1.000001), (torch.bfloat16, 1.1), (torch.float16, 1.02)]
)
def test_dtype(dtype, factor):
    assert_tells_them_apart(lambda k: build(STYLES["dropout"], k, dtype), factor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_inside_and_around_the_audit(dtype):
    autocast = torch.autocast(torch.empty(0).device.type, dtype)
    assert_tells_them_apart(lambda k: build(autocast(STYLES["tied"]), k))
    with autocast:
        assert_tells_them_apart(lambda k: build(STYLES["tied"], k))


@pytest.mark.parametrize("order", ["F", "Ff", "fF", "FF", "C", "Cf", "fC", "CF"])
def test_a_cast_that_autocast_shares_with_a_function_or_checkpoint(order):
    uses = {
        "f": torch.matmul,
        "F": Product.apply,
        "C": lambda h, weight: checkpoint(lambda x: x @ weight, h, use_reentrant=True),
    }

    @torch.autocast(torch.empty(0).device.type, torch.bfloat16)
    def style(h, layer):
        for use in order:
            h = uses[use](h, layer.weight).tanh()
        return h

    assert_tells_them_apart(lambda k: build(style, k))


def test_a_fault_beside_a_harmless_but_noisy_detach():
    near = torch.randn(16, 8)

    def build_with(factor):
        table = torch.nn.ModuleDict({"table": nn.Embedding(16, 8)})

        def loss_fn():  # cosine_similarity clamps its norms under no_grad
            moved = near + 0.01 * Scaled.apply(table.table.weight, factor)
            return (1 - F.cosine_similarity(moved, near)).mean()

        return loss_fn, table

    assert_tells_them_apart(build_with)


@pytest.mark.needs("sparse tensors")
def test_sparse_gradients():
    assert_tells_them_apart(lambda k: build(STYLES["tied"], k, sparse=True))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_audit_started_with_gradients_off(mode):
    honest, faulty = build(STYLES["tied"], 1.0), build(STYLES["tied"], 2.0)
    with mode():
        assert_clean(gradaudit.audit(*honest))
        assert gradaudit.audit(*faulty).verdict == "mismatch"
