"""One fault of each kind beyond the ported cases, with its rule, line and weights."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradaudit
from tests.support import assert_clean, culprits, is_marked, only_error


def through_item(h):
    h.std().item()
    penalty = h.square().mean().item()  # cause
    h.mean().item()
    return 0.1 * penalty


def through_item_as_scale(h):
    scale = float(h.detach().abs().mean())  # cause
    return (h / scale).square().mean()


def through_numpy(h):
    values = h.detach().cpu().numpy()  # cause
    return torch.as_tensor(numpy.tanh(values)).to(h.device).mean()


def through_list(h):
    return torch.tensor(h.square().tolist()).mean()  # cause


def through_the_legacy_constructor(h):
    return torch.Tensor([h.square().mean(), h.abs().mean()]).to(h.device).mean()  # cause


def through_a_pickle(h):
    return pickle.loads(pickle.dumps(h.detach())).square().mean()  # cause


def through_a_new_parameter(h):
    return torch.nn.Parameter(h).square().mean()  # cause


def through_an_operator_without_a_derivative(h):
    return torch.linspace(h.min(), h.max(), 5).square().mean()  # cause


def through_data(h):
    return h.data.square().mean()  # cause


def under_no_grad(h):
    with torch.no_grad():  # cause
        scale = h.norm()
    return (h / scale).exp().mean()


def under_inference_mode(h):
    with torch.inference_mode():
        penalty = h.square()  # cause
    return penalty.mean().clone()


def tiny_and_detached(h):
    return 1e-9 * h.detach().square().mean()  # cause


def rounded_through_data(h):
    h = h.clone()
    h.data.round_()  # cause
    return h.square().mean()


def sampled_without_reparameterising(h):
    return torch.normal(h, 1.0).square().mean()  # cause


def clipping_hook(h):
    h = h * 2
    h.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))  # cause
    return h.square().mean()


def overwritten_through_numpy(h):
    h = h.exp()
    total = h.mean()
    h.detach().numpy()[:] = 1  # cause
    return total


def fake_quantised(h):
    return torch.fake_quantize_per_tensor_affine(h, 0.5, 0, -128, 127).square().mean()  # cause


def norm_at_zero(h):
    return (h - h).square().sum().sqrt()  # cause


def underflow_in_float16(h):
    return 1e-7 * h.half().square().float().mean()  # cause


FAULTS = {
    through_item: "detached",
    through_item_as_scale: "detached",
    through_numpy: "detached",
    through_list: "detached",
    through_the_legacy_constructor: "detached",
    through_a_pickle: "detached",
    through_a_new_parameter: "detached",
    through_an_operator_without_a_derivative: "detached",
    through_data: "detached",
    under_no_grad: "detached",
    under_inference_mode: "detached",
    tiny_and_detached: "detached",
    rounded_through_data: "detached",
    sampled_without_reparameterising: "detached",
    clipping_hook: "wrong-backward",
    overwritten_through_numpy: "wrong-backward",
    fake_quantised: "wrong-backward",
    norm_at_zero: "non-finite",
    underflow_in_float16: "precision-loss",
}


def build(term, dtype=torch.float32):
    x = torch.randn(16, 6, dtype=dtype)
    weights = {n: torch.randn(6, 4, dtype=dtype, requires_grad=True) for n in ("guilty", "other")}

    def loss_fn():
        suspect = term(0.5 * x @ weights["guilty"])
        return {
            "main": (x @ weights["other"]).square().mean(),
            "suspect": torch.zeros(()) + suspect,
        }

    return loss_fn, weights


@pytest.mark.parametrize("fault", FAULTS)
def test_fault(fault):
    if fault is overwritten_through_numpy and not torch.empty(0).is_cpu:
        pytest.skip("NumPy shares memory only on the CPU")
    report = gradaudit.audit(*build(fault))
    finding = only_error(report, FAULTS[fault])
    assert is_marked(finding), str(report)
    assert (culprits(report), finding.term) == ({"guilty"}, "suspect")


@pytest.mark.parametrize("fault", [through_item, through_data, under_no_grad, clipping_hook])
def test_fault_in_bfloat16(fault):
    assert is_marked(only_error(gradaudit.audit(*build(fault, torch.bfloat16)), FAULTS[fault]))


def test_float8():
    def stored(h):
        return 100 * h.to(torch.float8_e5m2).float().square().mean()

    def straight_through(h):
        return (h + (h.to(torch.float8_e4m3fn).float() - h).detach()).square().mean()

    def underflowing(h):
        return 1e-4 * h.to(torch.float8_e4m3fn).float().square().mean()  # cause

    def erased(h):
        return (1e-5 * h).to(torch.float8_e4m3fn).float().sum()  # cause

    assert is_marked(only_error(gradaudit.audit(*build(erased)), "phantom-gradient"))
    assert_clean(gradaudit.audit(*build(stored)))
    assert_clean(gradaudit.audit(*build(straight_through)))
    assert is_marked(only_error(gradaudit.audit(*build(underflowing)), "precision-loss"))


def test_work_in_another_thread_is_inconclusive():
    def threaded(h):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(h.tanh).result().mean()

    report = gradaudit.audit(*build(threaded))
    assert report.verdict == "inconclusive" and "another thread" in report.unchecked[0]


def test_a_subgraph_is_inconclusive():
    def branching(h):
        return torch.cond(h.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (h,)).mean()

    assert gradaudit.audit(*build(branching)).verdict == "inconclusive"


def test_max_norm_is_a_mismatch_only_where_it_shortens_a_row():
    table = torch.nn.Embedding(4, 3, max_norm=10.0)

    def loss_fn():
        return table(torch.tensor([0, 1, 1])).sin().sum()

    assert_clean(gradaudit.audit(loss_fn, table))
    table.weight.data[1] = 20
    finding = only_error(gradaudit.audit(loss_fn, table), "detached")
    assert finding.regions == {"weight": [((1, 2), (0, 3))]}


def test_our_own_failure_is_inconclusive(monkeypatch):
    monkeypatch.setattr("gradaudit.auditing.analysis.rederive", lambda tape: 1 / 0)
    report = gradaudit.audit(*build(torch.mean))
    assert report.verdict == "inconclusive" and "ZeroDivisionError" in report.unchecked[0]


def test_a_faint_term_that_alone_moves_some_rows():
    table, tokens = torch.randn(10, 4, requires_grad=True), torch.arange(7)

    def loss_fn(strength):
        return {"task": table[tokens].exp().mean(), "decay": strength * table.square().sum()}

    report = gradaudit.audit(lambda: loss_fn(1e-9), {"table": table})
    assert_clean(report)
    (finding,) = report.findings
    assert (finding.rule, finding.severity, finding.term) == ("silent-term", "warning", "decay")
    assert finding.regions == {"table": [((7, 10), (0, 4))]}
    assert not gradaudit.audit(lambda: loss_fn(1e-2), {"table": table}).findings


def test_an_unused_parameter_is_a_warning():
    used, unused = (torch.randn(3, requires_grad=True) for _ in range(2))
    report = gradaudit.audit(lambda: used.square().sum(), {"used": used, "unused": unused})
    assert_clean(report)
    assert [(f.rule, f.parameters) for f in report.findings] == [("never-trained", ["unused"])]


def test_a_loss_that_uses_no_given_parameter_is_not_consistent():
    used, unused = (torch.randn(3, requires_grad=True) for _ in range(2))
    assert gradaudit.audit(lambda: used.square().sum(), [unused]).verdict == "inconclusive"


@pytest.mark.parametrize("source", ["tensors", "indices", "labels"])
def test_a_new_batch_on_each_call_is_inconclusive(source):
    weight, data, calls = (
        torch.randn(4, 3, requires_grad=True),
        torch.randn(50, 8, 4),
        itertools.count(),
    )
    batches, labels = iter([x.clone() for x in data]), iter([torch.randint(3, (8,)) for _ in data])
    loss_fn = {
        "tensors": lambda: (next(batches) @ weight).square().mean(),
        "indices": lambda: (data[next(calls)] @ weight).square().mean(),
        "labels": lambda: F.cross_entropy(data[0] @ weight, next(labels)),
    }[source]
    report = gradaudit.audit(loss_fn, [weight])
    assert report.verdict == "inconclusive"
    assert "same batch" in report.unchecked[0]


def test_a_loss_computed_beforehand_is_inconclusive():
    weight = torch.randn(4, requires_grad=True)
    loss = weight.exp().sum()
    report = gradaudit.audit(lambda: loss, [weight])
    assert report.verdict == "inconclusive"
    assert "before the recording" in report.unchecked[0]
    loss.backward()
    assert torch.equal(weight.grad, weight.exp())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("slots", "accumulate", "verdict"),
    [
        ([0, 2, 2], False, "mismatch"),
        ([0, 2, 2], True, "consistent"),
        ([0, 2, 1], False, "consistent"),
    ],
)
def test_assignments_that_collide(slots, accumulate, verdict, dtype):
    w, where = torch.randn(3, 2, dtype=dtype, requires_grad=True), (torch.tensor(slots),)
    report = gradaudit.audit(
        lambda: w.new_ones(4, 2).index_put(where, w, accumulate).exp().sum(), [w]
    )
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("is_a_count", [False, True])
def test_a_number_that_comes_back_is_seen_where_a_16_bit_step_curves_it(is_a_count):
    """At the long step it grows in both directions. A count may too, and has no derivative."""
    layers = [(nn.Linear(n, 256), nn.BatchNorm1d(256), nn.ReLU()) for n in (64, 256)]
    model = nn.Sequential(*layers[0], *layers[1], nn.Linear(256, 3))
    inputs, labels = torch.randn(64, 64), torch.randint(3, (64,))

    def loss_fn():
        with torch.autocast(inputs.device.type, torch.bfloat16):
            scores = model(inputs).float()
        if is_a_count:
            weight = 1 + (abs(scores.detach().cpu().numpy()) > 0.3).mean()
        else:
            weight = scores.square().mean().item()  # cause
        return F.cross_entropy(scores, labels) * weight

    report = gradaudit.audit(loss_fn, model)
    if is_a_count:
        assert_clean(report)
    else:
        assert is_marked(only_error(report, "detached"))
