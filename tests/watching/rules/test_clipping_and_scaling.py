"""Clipping and loss scaling, in the wrong order and in every right one."""

from functools import partial

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.fixtures.devices import run_device
from tests.fixtures.loops import (
    adamw,
    assert_finds,
    assert_honest,
    mse,
    sgd,
)
from tests.fixtures.training import nothing
from tests.support import is_marked


def by_norm(model, threshold):
    clip_grad_norm_(model.parameters(), threshold)


def by_value(model, threshold):
    clip_grad_value_(model.parameters(), threshold / 10)


def scaled(between, fused=False, step=None, scale=1024.0):
    def loop(model):
        optimizer = adamw(model, fused=fused)
        scaler = torch.amp.GradScaler(run_device(), init_scale=scale)
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(mse(model)).backward()
            between(model, optimizer, scaler)
            if step is None:
                scaler.step(optimizer)
                scaler.update()
            else:
                step(optimizer)

    return loop


def accumulating(each=nothing, before=nothing, after=nothing):
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            for _ in range(3):
                mse(model).backward()
                each(model)
            before(model)
            optimizer.step()
            after(model)
            optimizer.zero_grad()

    return loop


@pytest.mark.parametrize("clip", [by_norm, by_value])
class TestClipping:
    @pytest.mark.parametrize("fused", [False, True])
    def test_before_unscaling(self, clip, fused):
        loop = scaled(lambda model, *_: clip(model, 1.0), fused)
        assert "loss scale" in assert_finds("misplaced-clip", "warning", loop).message

    @pytest.mark.parametrize("fused", [False, True])
    def test_after_unscaling(self, clip, fused):
        assert_honest(scaled(lambda m, o, scaler: (scaler.unscale_(o), clip(m, 0.1)), fused))

    def test_with_a_threshold_that_is_scaled_too(self, clip):
        assert_honest(scaled(lambda model, _, scaler: clip(model, 0.1 * scaler.get_scale())))

    def test_after_each_micro_batch(self, clip):
        finding = assert_finds("misplaced-clip", "warning", accumulating(lambda m: clip(m, 0.1)))
        assert "micro-batches" in finding.message and "clip_grad_" in finding.location.source

    def test_a_norm_that_is_only_measured(self, clip):
        measure = partial(clip, threshold=float("inf"))
        assert_honest(accumulating(measure, measure, measure))

    def test_after_the_step(self, clip):
        loop = accumulating(after=lambda model: clip(model, 0.1))
        assert "after the step" in assert_finds("misplaced-clip", "warning", loop).message

    def test_before_the_step_and_again_after_it(self, clip):
        assert_honest(accumulating(before=lambda m: clip(m, 0.1), after=lambda m: clip(m, 0.05)))

    def test_each_layer_by_its_own_threshold(self, clip):
        assert_honest(accumulating(before=lambda m: (clip(m[0], 0.1), clip(m[2], 0.03))))

    def test_all_parameters_before_each_of_two_optimizers(self, clip):
        def loop(model):
            optimizers = sgd(model[0]), sgd(model[2])
            for _ in range(4):
                for optimizer in optimizers:
                    optimizer.zero_grad()
                    mse(model).backward()
                    clip(model, 0.1)
                    optimizer.step()

        assert_honest(loop)

    @pytest.mark.parametrize("edit_first", [True, False])
    def test_it_excuses_only_its_own_coefficient(self, clip, edit_first):
        def edit(model):
            model[0].weight.grad.mul_(0.5)  # cause

        def both(model):
            for action in (edit, partial(clip, threshold=0.1))[:: 1 if edit_first else -1]:
                action(model)

        finding = assert_finds("gradient-changed", "error", accumulating(before=both))
        assert finding.parameters == ["0.weight"] and is_marked(finding)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scale_that_is_never_removed(fused):
    loop = scaled(nothing, fused, step=lambda optimizer: optimizer.step())
    assert "1,024 times" in assert_finds("scale-not-removed", "warning", loop).evidence


def test_a_scale_that_is_removed_by_hand():
    def divide(model, _, scaler):
        for parameter in model.parameters():
            parameter.grad /= scaler.get_scale()

    assert_honest(scaled(divide, step=lambda optimizer: optimizer.step()))


def test_unscaling_followed_by_a_plain_step():
    def unscale(_, optimizer, scaler):
        scaler.unscale_(optimizer)
        scaler.update()

    assert_honest(scaled(unscale, step=lambda optimizer: optimizer.step()))


def test_a_scaler_that_is_switched_off():
    def loop(model):
        optimizer, scaler = sgd(model), torch.amp.GradScaler(run_device(), enabled=False)
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(mse(model)).backward()
            by_norm(model, 0.1)
            optimizer.step()

    assert_honest(loop)


def test_one_of_two_optimizers_steps_without_the_scaler():
    def loop(model):
        first, second, scaler = sgd(model[0]), adamw(model[2]), torch.amp.GradScaler(run_device())
        for _ in range(4):
            model.zero_grad()
            scaler.scale(mse(model)).backward()
            scaler.step(first)
            second.step()  # cause
            scaler.update()

    assert assert_finds("scale-not-removed", "warning", loop).parameters == ["2.weight", "2.bias"]


def test_a_backward_after_unscaling():
    def late(model, optimizer, scaler):
        scaler.unscale_(optimizer)
        scaler.scale(mse(model)).backward()

    assert "still carries" in assert_finds("scale-not-removed", "warning", scaled(late)).message


@pytest.mark.parametrize("fused", [False, True])
def test_a_second_loss_with_and_without_the_scale(fused):
    finding = assert_finds(
        "scale-not-removed", "warning", scaled(lambda model, *_: mse(model).backward(), fused)
    )
    assert "never scaled" in finding.message and "lambda" in finding.location.source
    assert_honest(scaled(lambda model, _, scaler: scaler.scale(mse(model)).backward(), fused))
