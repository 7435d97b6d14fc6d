"""Micro-batches that are thrown away, and gradients that are rightly cleared."""

import pytest
import torch

from tests.fixtures.loops import (
    adamw,
    assert_finds,
    assert_honest,
    mse,
    network,
    plain_steps,
    sgd,
)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_inside_the_accumulation(set_to_none):
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            for _ in range(4):
                optimizer.zero_grad(set_to_none)
                (mse(model) / 4).backward()  # cause
            optimizer.step()

    finding = assert_finds("discarded-batch", "error", loop)
    assert finding.evidence == "of 4 backward calls, 3 are lost"


def test_zero_grad_after_each_batch_and_a_step_after_every_second():
    def loop(model):
        optimizer = adamw(model)
        for batch in range(8):
            mse(model).backward()  # cause
            if batch % 2:
                optimizer.step()
            model.zero_grad()

    assert_finds("discarded-batch", "error", loop)


def test_one_layer_loses_its_micro_batches():
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            for _ in range(3):
                model[0].zero_grad()
                mse(model).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert assert_finds("discarded-batch", "error", loop).parameters == ["0.weight", "0.bias"]


def test_a_gan_discards_a_leftover_gradient_through_one_helper():
    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def loop(model):
        for_maker, for_critic = sgd(model[0]), sgd(model[2])
        for _ in range(6):
            for optimizer in (for_maker, for_critic):
                update(optimizer, mse(model))

    assert_honest(loop)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_batch_is_retried_after_running_out_of_memory(where):
    def run_out(_=None):
        raise torch.OutOfMemoryError

    def accumulate(model, parts):
        for part in range(parts):
            loss = mse(model, 16 // parts) / parts
            if (parts, part) == (2, 1):
                run_out() if where == "forward" else loss.register_hook(run_out)
            loss.backward()

    def loop(model):
        optimizer = sgd(model)
        for _ in range(6):
            for parts in (2, 4):
                try:
                    accumulate(model, parts)
                    break
                except torch.OutOfMemoryError:
                    optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()

    assert_honest(loop)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sam_takes_both_gradients_on_one_line(dtype):
    def loop(model):
        optimizer = sgd(model, lr=0.5)
        for x in torch.randn(6, 8, 8, dtype=dtype):
            for uphill in (True, False):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                if uphill:
                    moves = [0.05 * p.grad for p in model.parameters()]
                for parameter, move in zip(model.parameters(), moves, strict=True):
                    parameter.data.add_(move, alpha=1 if uphill else -1)
            optimizer.step()

    assert_honest(loop, lambda: network().to(dtype))


def test_an_attack_on_the_input_comes_first():
    def loop(model):
        optimizer = sgd(model)
        for x in torch.randn(6, 8, 8):
            for attacking in (True, True, True, False):
                x = x.detach().requires_grad_(attacking)
                optimizer.zero_grad()
                model(x).square().mean().backward()
                x = x + 0.1 * x.grad.sign() if attacking else x
            optimizer.step()

    assert_honest(loop)


def test_spikes_and_the_rest_of_an_epoch_are_dropped_now_and_then():
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            optimizer.zero_grad()
            for batch in range(5):
                mse(model).backward()
                if batch % 2:
                    optimizer.step()
                    optimizer.zero_grad()

    assert_honest(loop)


def numpy(tensor):
    return tensor.cpu().numpy()


@pytest.mark.parametrize("read", [torch.norm, torch.clone, numpy, torch.Tensor.tolist])
def test_a_gradient_is_measured_on_another_batch(read):
    def loop(model):
        optimizer = sgd(model)
        for _ in range(6):
            mse(model).backward()
            read(model[0].weight.grad)
            plain_steps(model, optimizer, 1)
            optimizer.zero_grad()

    assert_honest(loop)


def test_the_backward_that_counts_is_audited_after_those_that_do_not():
    def loop(model):
        optimizer = sgd(model)
        for x in torch.randn(2, 8, 8):
            for attacking in (True, True, True, False):
                optimizer.zero_grad()
                loss = model(x.requires_grad_(attacking)).square().mean()
                penalty = 0 if attacking else model[0].bias.detach().sum()  # cause
                (loss + penalty).backward()
            optimizer.step()

    assert_finds("detached", "error", loop)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_between_two_losses(set_to_none):
    def loop(model):
        optimizer = sgd(model, foreach=True)
        for _ in range(4):
            optimizer.zero_grad(set_to_none)
            mse(model).backward()  # cause
            optimizer.zero_grad(set_to_none)
            mse(model).sqrt().backward()
            optimizer.step()

    assert_finds("discarded-batch", "error", loop)


def test_hooks_take_statistics_from_an_extra_backward():
    def loop(model):
        optimizer, statistics = sgd(model), []
        for x in torch.randn(6, 8, 8):
            optimizer.zero_grad()
            (output := model(x)).register_hook(statistics.append)
            output.square().sum().backward(retain_graph=True)
            optimizer.zero_grad()
            output.tanh().mean().backward()
            optimizer.step()

    assert_honest(loop)
