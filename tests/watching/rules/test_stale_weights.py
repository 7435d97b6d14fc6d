"""Copies of weights that outlive an update."""

import pytest
import torch

from tests.fixtures.devices import run_device
from tests.fixtures.loops import (
    assert_finds,
    assert_honest,
    mse,
    plain_steps,
    reports_of,
    sgd,
)
from tests.support import errors


def test_a_cast_that_is_made_once():
    def loop(model):
        optimizer, wide = sgd(model), model[0].weight.double()
        for _ in range(4):
            optimizer.zero_grad()
            (mse(model) + wide.square().sum()).backward()  # cause
            optimizer.step()

    finding = assert_finds("stale-weights", "error", loop)
    assert (finding.step, finding.parameters) == (1, ["0.weight"])


@pytest.mark.parametrize("clears_cache", [False, True])
def test_autocast_around_the_loop(clears_cache):
    def loop(model):
        optimizer = sgd(model)
        with torch.autocast(run_device(), torch.bfloat16):
            for _ in range(4):
                plain_steps(model, optimizer, 1)
                if clears_cache:
                    torch.clear_autocast_cache()

    assert_honest(loop) if clears_cache else assert_finds("stale-weights", "error", loop)


def test_autocast_around_each_step_and_its_micro_batches():
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            with torch.autocast(run_device(), torch.bfloat16):
                for _ in range(3):
                    mse(model).backward()
                optimizer.step()
            optimizer.zero_grad()

    assert_honest(loop)


def test_an_anchor_that_is_meant_to_stay_behind():
    def loop(model):
        anchor, optimizer = model[0].weight.detach().double(), sgd(model)
        for _ in range(4):
            optimizer.zero_grad()
            (mse(model) + (model[0].weight - anchor).square().sum()).backward()
            optimizer.step()

    assert not errors(reports_of(loop)[1])
