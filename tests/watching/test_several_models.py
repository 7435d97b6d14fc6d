"""Runs with a second network, or with several backward calls on one forward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.auditing.test_loss_styles import Scaled
from tests.fixtures.training import assert_harmless, seeded_toy, task_loss, watched
from tests.support import is_marked, only_error

STEPS = 12


def adversarial(watching, every=1, factor=1.0):
    """The usual order: the generator's graph is built once, before the critic's step."""
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(), nn.Linear(8, 1))
    networks = nn.ModuleDict({"maker": nn.Linear(4, 4), "critic": critic})
    for_maker, for_critic = (torch.optim.Adam(part.parameters()) for part in networks.values())
    with watched(networks, [for_maker, for_critic], watching, every=every) as watch:
        for _ in range(STEPS):
            for_critic.zero_grad()
            F.softplus(-critic(torch.randn(8, 4))).mean().backward()
            fake = Scaled.apply(networks.maker(torch.randn(8, 4)), factor)
            F.softplus(critic(fake.detach())).mean().backward()
            for_critic.step()
            for_maker.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            for_maker.step()
    return networks, watching and watch.report


@pytest.mark.parametrize("every", [1, 3, None])
def test_a_gan(every):
    assert_harmless(lambda watching: adversarial(watching, every), audited=2)
    finding = only_error(adversarial(True, every, factor=1.01)[1], "wrong-backward")
    assert is_marked(finding) and set(finding.parameters) == {"maker.weight", "maker.bias"}
    assert finding.step == 0


def in_place(teacher, student):
    with torch.no_grad():
        for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
            old.lerp_(new, 0.1)


def through_data(teacher, student):
    for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
        old.data = 0.9 * old.data + 0.1 * new.data


def copied(teacher, student):
    teacher.load_state_dict(student.state_dict())


@pytest.mark.parametrize("given", [False, True], ids=["student", "both"])
@pytest.mark.parametrize("follow", [in_place, through_data, copied])
def test_a_teacher_that_follows_its_student(follow, given):
    def run(watching):
        student = seeded_toy()
        teacher, optimizer = copy.deepcopy(student), torch.optim.AdamW(student.parameters())
        teacher.requires_grad_(given)
        with watched([student, teacher] if given else student, optimizer, watching) as watch:
            for tokens in torch.randint(24, (STEPS, 4, 8)):
                with torch.no_grad():
                    target = teacher(tokens)
                F.mse_loss(student(tokens), target).backward()
                optimizer.step()
                optimizer.zero_grad()
                follow(teacher, student)
        if watching and given:
            assert watch.report.findings.pop().rule == "never-trained"
        return student, watching and watch.report

    assert_harmless(run, audited=STEPS)


def two_backward_calls(watching, factor=1.0):
    model = seeded_toy()
    optimizer = torch.optim.AdamW(model.parameters())
    with watched(model, optimizer, watching) as watch:
        for tokens in torch.randint(24, (STEPS, 4, 8)):
            logits = model(tokens)
            first, second = logits.mean(), Scaled.apply(logits, factor).square().mean()
            first.backward(retain_graph=True)
            second.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model, watching and watch.report


def test_two_backward_calls_on_one_forward():
    assert_harmless(two_backward_calls, audited=STEPS)
    assert is_marked(only_error(two_backward_calls(True, 1.01)[1], "wrong-backward"))


def test_a_layer_that_is_unfrozen_during_the_run():
    def run(watching):
        model = seeded_toy()
        model.table.requires_grad_(False)
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        with watched(model, optimizer, watching, every=None) as watch:
            for step in range(STEPS):
                if step == 4:
                    optimizer.add_param_group({"params": model.table.requires_grad_().parameters()})
                task_loss(model).backward()
                optimizer.step()
                optimizer.zero_grad()
        return model, watching and watch.report

    assert_harmless(run, audited=3)
