"""Mismatches that people make on purpose are errors, with their own explanation."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import distributions

import gradaudit
from tests.auditing.test_operators import function, in_numpy
from tests.support import assert_clean, errors, only_error

spike = function(lambda x: (x > 0).to(x), lambda g, x: g / (1 + x.abs()) ** 2)
ACTIONS, RETURNS = torch.tensor([0, 1, 2, 1], device="cpu"), torch.arange(4.0, device="cpu")


def sampled(kind, *parameters):
    return lambda w: kind(*(w[n].exp() + 1 for n in parameters)).rsample().square().sum()


def hard_sample(logits):
    soft = F.gumbel_softmax(logits)
    return F.one_hot(soft.argmax(1), 4) - soft.detach() + soft


def policy_gradient(w):
    advantage = RETURNS.to(w) - w[:, 3]
    policy = distributions.Categorical(logits=w[:, :3])
    return -(policy.log_prob(ACTIONS.to(w.device)) * advantage.detach()).mean()


def gaussian_ppo(w):
    advantage = RETURNS.to(w) - w[:, 3].detach()
    ratio = distributions.Normal(w[:, 0], 1.0).log_prob(RETURNS.to(w)).exp()
    return -torch.min(ratio * advantage, ratio.clamp(0.01, 0.3) * advantage).mean()


def bootstrapped(distance):
    def loss(w):
        with torch.no_grad():
            target = 1 + 0.9 * w[1:].amax(1)
        return distance(w[:-1, 0], target)

    return loss


IDIOMS = {
    "gamma": (sampled(distributions.Gamma, 0, 1), "in expectation"),
    "beta": (sampled(distributions.Beta, 0, 1), "in expectation"),
    "dirichlet": (sampled(distributions.Dirichlet, 0), "in expectation"),
    "student_t": (sampled(distributions.StudentT, 0), "in expectation"),
    "gumbel": (
        lambda w: (hard_sample(w) * w.new_tensor([1, 2, 3, 4])).sum(),
        "Gumbel",
    ),
    "spikes": (lambda w: (spike(w) * w.new_tensor([1, 2, 3, 4])).sum(), "surrogate"),
    "td_target": (bootstrapped(F.smooth_l1_loss), "bootstrapped"),
    "td_target_by_hand": (bootstrapped(lambda a, b: (a - b).pow(2).mean()), "bootstrapped"),
    "advantage": (policy_gradient, "advantage"),
    "gaussian_advantage": (gaussian_ppo, "advantage"),
    "simsiam": (lambda w: -F.cosine_similarity(w[:2], w[2:].detach()).mean(), "SimSiam"),
    "byol": (lambda w: -(F.normalize(w[:2]) * F.normalize(w[2:].detach())).sum(), "SimSiam"),
    "dora": (lambda w: (w / w.norm(dim=1, keepdim=True).detach()).sin().sum(), "DoRA"),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_each_is_explained_as_itself(name):
    loss, phrase = IDIOMS[name]
    w = torch.randn(4, 4, requires_grad=True)
    report = gradaudit.audit(lambda: loss(w), [w])
    others = {other for _, other in IDIOMS.values()} - {phrase}
    assert errors(report), str(report)
    for finding in errors(report):
        assert phrase in finding.advice and not any(o in finding.advice for o in others), str(
            report
        )


@pytest.mark.parametrize("decompose", [torch.linalg.cholesky, lambda a: torch.linalg.eigh(a)[0]])
def test_a_symmetric_parameter(decompose):
    root = torch.randn(4, 4)
    matrix = (root @ root.T + torch.eye(4)).requires_grad_()
    report = gradaudit.audit(lambda: decompose(matrix).sin().sum(), [matrix])
    assert "symmetric directions" in only_error(report, "wrong-backward").advice
    assert_clean(gradaudit.audit(lambda: decompose((matrix + matrix.T) / 2).sin().sum(), [matrix]))


@pytest.mark.parametrize(("factor", "shown"), [(1.0003, "0.03%"), (2, "100%"), (0.5, "50%")])
@pytest.mark.parametrize("forward", [torch.sin, in_numpy(numpy.sin)], ids=["torch", "numpy"])
def test_the_headline_says_how_wrong_the_gradient_is(forward, factor, shown):
    w, kernel = (
        torch.randn(9, requires_grad=True),
        function(forward, lambda g, x: factor * g * x.cos()),
    )
    finding = only_error(gradaudit.audit(lambda: kernel(w).sum(), [w]), "wrong-backward")
    assert finding.message.endswith(f"(off by {shown})")
    assert finding.relative_error == pytest.approx(abs(factor - 1), rel=0.01)
