"""Losses that call ``autograd.grad``, whose inner backward runs on autograd's device thread."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import gradaudit
from tests.fixtures.training import nothing

pytestmark = pytest.mark.accelerator


class Cube(torch.autograd.Function):
    """Its backward calls another Function, as a kernel with a second derivative does."""

    @staticmethod
    def forward(ctx, x, curvature):
        ctx.save_for_backward(x)
        ctx.curvature = curvature
        return x**3

    @staticmethod
    def backward(ctx, upstream):
        return upstream * CubeSlope.apply(*ctx.saved_tensors, ctx.curvature), None


class CubeSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, curvature):
        ctx.save_for_backward(x)
        ctx.curvature = curvature
        return 3 * x**2

    @staticmethod
    def backward(ctx, upstream):  # cause
        return upstream * ctx.curvature * ctx.saved_tensors[0], None


def gradient_penalty(model, data, create_graph=True):
    points = data.clone().requires_grad_()
    scores = model(points).sum()
    (slope,) = torch.autograd.grad(scores, points, None, True, create_graph)  # cause
    return scores / 8 + (slope.norm(dim=1) - 1).square().mean()


def penalty_without_a_graph(model, data):
    return gradient_penalty(model, data, create_graph=False)


def penalty_that_is_meant_to_be_cut(model, data):
    with gradaudit.intended("only a statistic"):
        return gradient_penalty(model, data, create_graph=False)


def force_field(model, data, curvature=6):
    positions = data.clone().requires_grad_()
    energy = Cube.apply(model(positions) + 1, curvature).sum()
    (forces,) = torch.autograd.grad(-energy, positions, create_graph=True)
    return (forces - data.flip(0)).square().mean()


def force_field_with_a_wrong_kernel(model, data):
    return force_field(model, data, curvature=3)


def force_field_with_a_cut_in_a_hook(model, data):
    positions = data.clone().requires_grad_()
    hidden = model[:2](positions)
    calls = iter([True, False])

    def cut_once(gradient):
        return gradient.detach() if next(calls) else gradient  # cause

    hidden.register_hook(cut_once)
    (forces,) = torch.autograd.grad(-model[2](hidden).sum(), positions, create_graph=True)
    return (forces - data.flip(0)).square().mean()


LOSSES = [
    (gradient_penalty, []),
    (force_field, []),
    (penalty_without_a_graph, [("detached", "error")]),
    (penalty_that_is_meant_to_be_cut, [("detached", "intended")]),
    (force_field_with_a_wrong_kernel, [("wrong-backward", "error")]),
    (force_field_with_a_cut_in_a_hook, [("detached", "error")]),
]


def built_on(device):
    torch.manual_seed(0)
    with torch.device("cpu"):
        model = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 1))
        return model.to(device), torch.randn(8, 3).to(device)


def audited(loss_fn, device):
    model, data = built_on(device)
    return gradaudit.audit(lambda: loss_fn(model, data), model)


def watched(loss_fn, device, start=gradaudit.watch):
    model, data = built_on(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with start(model, optimizer, on_finding=nothing) if start else nullcontext() as watch:
        for _ in range(3):
            optimizer.zero_grad()
            loss_fn(model, data).backward()
            optimizer.step()
    return watch.report if start else model


def lines_of(finding):
    places = filter(None, (finding.location, *finding.callers))
    return [place.line for place in places if not place.function.startswith("test_")]


def outcome(report):
    findings = [(f.rule, f.severity, sorted(f.parameters), lines_of(f)) for f in report.findings]
    return report.verdict, list(report.unchecked), findings


@pytest.mark.parametrize("judge", [audited, watched])
@pytest.mark.parametrize(("loss_fn", "expected"), LOSSES)
def test_verdicts_and_lines_are_those_of_the_cpu(loss_fn, expected, judge, device):
    report = judge(loss_fn, device)
    findings = [finding for finding in report.findings if finding.rule != "never-trained"]
    assert [(f.rule, f.severity) for f in findings] == expected, str(report)
    assert not report.unchecked, str(report)
    assert all(f.location.source.endswith("# cause") for f in findings), str(report)
    with torch.device("cpu"):
        assert outcome(report) == outcome(judge(loss_fn, "cpu"))


@pytest.mark.parametrize("loss_fn", [gradient_penalty, force_field])
def test_a_guard_refuses_no_honest_step(loss_fn, device):
    report = watched(loss_fn, device, gradaudit.guard)
    assert report.verdict == "consistent" and not report.refused, str(report)
