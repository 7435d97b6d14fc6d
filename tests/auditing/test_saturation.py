"""An honest formula in its flat region has no finding. A term that hides in one is an error."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradaudit
from tests.support import only_error


def assert_no_finding(report):
    if report.findings or report.unchecked:
        pytest.fail(str(report))


def gelu_by_tanh(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))


def gelu_by_erf(x):
    return 0.5 * x * (1 + torch.erf(x / 2**0.5))


ACTIVATIONS = {
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": lambda x: torch.sigmoid(4 * x),
    "silu": F.silu,
    "elu": F.elu,
    "mish": F.mish,
    "gelu": F.gelu,
    "gelu_by_tanh": gelu_by_tanh,
    "gelu_by_erf": gelu_by_erf,
}


def margins(scores, truth):
    """How far the score of the better of two neighbouring examples lies above the other's."""
    return (scores[::2, 0] - scores[1::2, 0]) * (truth[::2, 0] - truth[1::2, 0]).sign()


def chosen(probabilities, truth):
    return probabilities.gather(1, truth.argmax(1, keepdim=True))


LOSSES = {
    "cross_entropy": lambda y, t: F.cross_entropy(y, t.argmax(1)),
    "summed_cross_entropy": lambda y, t: F.cross_entropy(y, t.argmax(1), reduction="sum"),
    "log_of_softmax": lambda y, t: -(chosen(y.softmax(1), t) + 1e-8).log().mean(),
    "logsumexp": lambda y, t: (y.logsumexp(1, keepdim=True) - chosen(y, t)).mean(),
    "binary_with_logits": lambda y, t: F.binary_cross_entropy_with_logits(y, (t > 0).to(y)),
    "binary": lambda y, t: F.binary_cross_entropy(y.sigmoid(), (t > 0).to(y)),
    "logistic_by_hand": lambda y, t: (1 + (-y * t.sign()).exp()).log().mean(),
    "preference": lambda y, t: -F.logsigmoid(margins(y, t)).mean(),
    "preference_by_hand": lambda y, t: -margins(y, t).sigmoid().log().mean(),
    "squared_error": F.mse_loss,
    "huber": F.smooth_l1_loss,
    "log_cosh": lambda y, t: (y - t).cosh().log().mean(),
    "squashed_regression": lambda y, t: F.mse_loss(y.tanh(), t.sign()),
}


def train_and_audit(loss, activation, dtype, seed):
    """Train until the data is fitted. Yield a report at each of some steps on the way."""
    torch.manual_seed(seed)
    first, second, x = nn.Linear(6, 24), nn.Linear(24, 3), torch.randn(12, 6)
    model, truth = nn.ModuleList([first, second]), x[:, :3]
    # Without a memory of the early gradients, Adam goes on into the flat region within 200 steps.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, betas=(0.8, 0.9))

    def loss_fn():
        with torch.autocast(x.device.type, dtype, enabled=dtype is not torch.float32):
            scores = second(ACTIVATIONS[activation](first(x)))
        return LOSSES[loss](scores.float(), truth)

    start = loss_fn().item()
    for step in range(1, 201):
        optimizer.zero_grad()
        loss_fn().backward()
        optimizer.step()
        if step in (25, 50, 75, 100, 140, 200):
            yield gradaudit.audit(loss_fn, model)
    assert loss_fn() < 0.05 * start


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]
)
@pytest.mark.parametrize("loss", LOSSES)
def test_honest_models_have_no_finding_until_they_fit_their_data(loss, seed):
    """Not in float16, where a fitted model's gradient really does underflow without a scaler."""
    chance = random.Random(f"{loss} {seed}")
    activation, dtype = chance.choice(list(ACTIVATIONS)), (torch.float32, torch.bfloat16)[seed % 2]
    for report in train_and_audit(loss, activation, dtype, chance.randrange(1000)):
        assert_no_finding(report)


CONFIDENT_LOSSES = [name for name in LOSSES if name not in ("squared_error", "huber", "log_cosh")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("loss", CONFIDENT_LOSSES)
def test_a_batch_that_is_saturated_as_a_whole(loss, dtype):
    truth = torch.tensor([[1.0, -1, -1], [-1, 1, -1], [-1, -1, 1], [1, -1, -1]] * 2, dtype=dtype)
    x = truth + 0.05 * torch.randn_like(truth)
    for margin in (4, 7, 10, 14, 19, 25, 45, 80):
        weight = (margin * torch.eye(3, dtype=dtype)).requires_grad_()
        loss_fn = lambda weight=weight: LOSSES[loss](x @ weight, truth)  # noqa: E731
        assert_no_finding(gradaudit.audit(loss_fn, [weight]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_adapter_on_a_frozen_layer_with_dead_neurons(activation, dtype):
    x, head = torch.randn(16, 8, dtype=dtype), torch.randn(64, 4, dtype=dtype) / 8
    frozen = (torch.linspace(-12, 12, 64) + 0.2 * torch.randn(16, 64)).to(dtype)
    down = (0.02 * torch.randn(8, 2, dtype=dtype)).requires_grad_()
    up = torch.zeros(2, 64, dtype=dtype, requires_grad=True)

    def loss_fn():
        scores = ACTIVATIONS[activation](frozen + x @ down @ up) @ head
        return F.cross_entropy(scores.float(), x[:, :4].argmax(1))

    assert_no_finding(gradaudit.audit(loss_fn, [down, up]))


def test_a_barrier_far_from_its_edge_is_too_faint_for_adam():
    w = torch.randn(8, requires_grad=True)
    assert_no_finding(gradaudit.audit(lambda: (1 + (w - 30).exp()).log().sum(), [w]))
    assert_no_finding(beside_a_task(lambda: (1 + (w - 30).exp()).log().sum(), w))


def beside_a_task(term, w):
    other = torch.randn(4, requires_grad=True)
    return gradaudit.audit(lambda: other.square().sum() + term(), [other, w])


@pytest.mark.parametrize("margin", [12, 16, 20, 40])
@pytest.mark.parametrize("loss", ["cross_entropy", "binary_with_logits", "logistic_by_hand"])
def test_a_head_that_has_fitted_its_data_is_no_silent_term(loss, margin):
    truth, head = 2 * torch.eye(3) - 1, (margin * torch.eye(3)).requires_grad_()
    report = beside_a_task(lambda: LOSSES[loss](truth @ head, truth), head)
    if head.is_mps and report.unchecked:  # without float64, a saturated kernel is hard to measure
        assert not report.findings and all("ill-conditioned" in item for item in report.unchecked)
    else:
        assert_no_finding(report)


SILENT = {
    "scaled": lambda w: 1e-7 * F.softplus(w).sum(),
    "held_on_a_tail": lambda w: 1e6 * F.softplus(w - 30).sum(),
    "beside_a_tail": lambda w: (F.softplus(-30 * w) + (w - 1)).sum(),
}


@pytest.mark.parametrize("name", SILENT)
def test_other_faint_terms_are_still_silent(name):
    w = torch.ones(4, requires_grad=True)
    report = beside_a_task(lambda: SILENT[name](w), w)
    assert [finding.rule for finding in report.findings] == ["silent-term"], str(report)


def test_many_faint_tails_add_up():
    w = torch.zeros(4, requires_grad=True)

    def loss_fn():
        return sum((1 + (w - 19).exp()).log().sum() for _ in range(40))

    only_error(gradaudit.audit(loss_fn, [w]), "phantom-gradient")


@pytest.mark.parametrize("margin", [18, 20, 30])
def test_a_tail_that_the_weights_reach_is_an_error_if_the_loss_magnifies_it(margin):
    w = torch.ones(8, requires_grad=True)
    gain = 1e-3 * torch.e**margin

    def logistic():
        return (1 + (-margin * w).exp()).log().sum()

    assert logistic() == 0
    assert_no_finding(gradaudit.audit(logistic, [w]))
    only_error(gradaudit.audit(lambda: gain * logistic(), [w]), "phantom-gradient")


BETWEEN_PATHS = {
    "logsigmoid": lambda w: F.logsigmoid(w - 16.5) - (w - 16.5),
    "softsign": lambda w: F.softsign(w + 1e5) - F.softsign(torch.tensor(1e5)),
}


@pytest.mark.parametrize("name", BETWEEN_PATHS)
def test_a_tail_between_two_paths_is_an_error_if_the_loss_magnifies_it(name):
    w = torch.rand(8, requires_grad=True)

    def term():
        return BETWEEN_PATHS[name](w).sum()

    assert term() == 0
    only_error(beside_a_task(lambda: 1e6 * term(), w), "phantom-gradient")


@pytest.mark.parametrize("seed", range(5))
def test_a_magnified_identity_is_not_on_a_tail(seed):
    torch.manual_seed(seed)
    w = torch.randn(8, requires_grad=True)
    assert_no_finding(
        gradaudit.audit(lambda: w.square().sum() + 1e3 * (w.softmax(0).sum() - 1), [w])
    )


class LogisticInNumpy(torch.autograd.Function):
    """Its backward subtracts from 1, so it is good to a rounding of 1 and no better."""

    @staticmethod
    def forward(ctx, margins, error):
        ctx.slope = (margins.sigmoid() - 1) * error
        losses = torch.from_numpy(margins.detach().cpu().numpy().copy()).to(margins.device)
        return F.softplus(-losses).mean()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.slope / len(ctx.slope), None


@pytest.mark.parametrize("margin", [2, 8, 12, 16, 24, 50])
def test_a_saturated_kernel_is_judged_by_its_ordinary_slope(margin):
    w = (margin + torch.rand(16)).requires_grad_()
    assert_no_finding(gradaudit.audit(lambda: LogisticInNumpy.apply(w, 1.0), [w]))
    if margin <= 12:
        only_error(gradaudit.audit(lambda: LogisticInNumpy.apply(w, 2.0), [w]), "wrong-backward")


def test_a_saturated_kernel_that_the_loss_magnifies_is_an_error():
    w = torch.randn(16, requires_grad=True)
    report = gradaudit.audit(lambda: 1e9 * LogisticInNumpy.apply(w + 20, 1.0), [w])
    assert report.verdict == "mismatch", str(report)


def test_a_gradient_scaler_does_not_count_as_magnifying():
    layer, x = nn.Linear(3, 3, bias=False), torch.eye(3)
    nn.init.eye_(layer.weight).data.mul_(24)
    optimizer = torch.optim.Adam(layer.parameters())
    scaler = torch.amp.GradScaler(x.device.type)
    with gradaudit.guard(layer, optimizer) as run:
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(layer(x), torch.arange(3))).backward()
            scaler.step(optimizer)
            scaler.update()
    assert run.report.verdict == "consistent", str(run.report)
    assert "phantom-gradient" not in [finding.rule for finding in run.report.findings]
