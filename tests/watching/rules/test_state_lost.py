"""Resumes that lose the optimizer's moments, and loads that are meant to bring none."""

import copy

import pytest

from tests.fixtures.loops import (
    adamw,
    assert_finds,
    assert_honest,
    network,
    plain_steps,
    sgd,
)
from tests.support import is_marked


def resuming(restore, make_optimizer=adamw):
    def loop(model):
        optimizer = make_optimizer(model)
        plain_steps(model, optimizer, 3)
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer = restore(model, make_optimizer(model), saved)
        plain_steps(model, optimizer, 3)

    return loop


def whole(model, optimizer, saved):
    optimizer.load_state_dict(saved)
    return optimizer


def settings_alone(model, optimizer, saved):
    optimizer.load_state_dict(saved | {"state": {}})  # cause
    return optimizer


def keys_as_text(model, optimizer, saved):
    state = {str(key): moments for key, moments in saved["state"].items()}
    optimizer.load_state_dict(saved | {"state": state})  # cause
    return optimizer


def one_is_missing(model, optimizer, saved):
    del saved["state"][0]
    optimizer.load_state_dict(saved)  # cause
    return optimizer


def a_template_of_zeros(model, optimizer, saved):
    for state in saved["state"].values():
        state["exp_avg"].zero_()
        state["exp_avg_sq"].zero_()
    optimizer.load_state_dict(saved)  # cause
    return optimizer


def then_replaced(model, optimizer, saved):
    optimizer.load_state_dict(saved)  # cause
    return adamw(model)


def a_fresh_one(model, optimizer, saved):
    return optimizer


def a_fresh_one_that_a_library_moves_to_its_device(model, optimizer, saved):
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


@pytest.mark.parametrize(
    "restore", [settings_alone, keys_as_text, one_is_missing, a_template_of_zeros, then_replaced]
)
def test_lost_state(restore):
    finding = assert_finds("state-lost", "warning", resuming(restore))
    assert is_marked(finding) and finding.step == 3
    assert len(finding.parameters) == (1 if restore is one_is_missing else 4)


@pytest.mark.parametrize(
    "restore", [whole, a_fresh_one, a_fresh_one_that_a_library_moves_to_its_device]
)
def test_a_right_resume_or_a_second_stage(restore):
    assert assert_honest(resuming(restore)).coverage.steps == 6


def test_an_optimizer_that_keeps_no_state():
    assert_honest(resuming(settings_alone, sgd))


def test_in_a_new_process_the_fresh_state_is_filled_from_a_checkpoint():
    def loop(model):
        optimizer = adamw(model)
        template = optimizer.state_dict()
        model.load_state_dict(network().state_dict())
        optimizer.load_state_dict(template)  # cause
        plain_steps(model, optimizer)

    assert_finds("state-lost", "warning", loop)


@pytest.mark.parametrize("weights_first", [True, False])
def test_a_search_for_the_rate_starts_again_from_step_zero(weights_first):
    def loop(model):
        optimizer = adamw(model)
        start = [(part, copy.deepcopy(part.state_dict())) for part in (model, optimizer)]
        plain_steps(model, optimizer, 3)
        for part, state in start if weights_first else reversed(start):
            part.load_state_dict(state)
        plain_steps(model, optimizer, 3)

    assert_honest(loop)


def test_a_layer_that_was_frozen_until_the_resume():
    def loop(model):
        model[0].requires_grad_(False)
        resuming(lambda m, *rest: whole(m.requires_grad_(), *rest))(model)

    assert_honest(loop)
