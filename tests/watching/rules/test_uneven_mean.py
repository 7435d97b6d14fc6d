"""Means over micro-batches of different sizes."""

import pytest
import torch
import torch.nn.functional as F

from tests.fixtures.loops import assert_finds, assert_honest, mse, sgd


def accumulating(loss_of, counts=(8, 8, 8, 3)):
    def loop(model):
        optimizer = sgd(model)
        for _ in range(3):
            for count in counts:
                labels = torch.randint(4, (8,)).masked_fill(torch.arange(8) >= count, -100)
                loss_of(model(torch.randn(8, 8)), labels, count).backward()
            optimizer.step()
            optimizer.zero_grad()

    return loop


def token_losses(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


OWN_MEANS = {
    "ignored labels": lambda x, y, _: F.cross_entropy(x, y) / 4,
    "no division": lambda x, y, _: F.cross_entropy(x, y),
    "a sum over its own count": lambda x, y, n: F.cross_entropy(x, y, reduction="sum") / n / 4,
    "a mask": lambda x, y, _: token_losses(x, y).sum() / (y >= 0).sum(),
    "short batches": lambda x, _, n: F.mse_loss(x[:n], torch.ones(n, 4)) / 4,
    "beside a penalty": lambda x, y, _: (F.cross_entropy(x, y) + x.square().mean()) / 4,
}
RIGHT = {
    "a global divisor": lambda x, y, _: F.cross_entropy(x, y, reduction="sum") / 27,
    "a mask and a global divisor": lambda x, y, _: token_losses(x, y).sum() / 27,
    "means weighted by their counts": lambda x, y, n: F.cross_entropy(x, y) * n / 27,
    "sums": lambda x, y, _: F.cross_entropy(x, y, reduction="sum") / 100,
    "padding counts as zeros": lambda x, y, _: token_losses(x, y).mean() / 4,
}


@pytest.mark.parametrize("name", OWN_MEANS)
def test_uneven_counts(name):
    finding = assert_finds("uneven-mean", "warning", accumulating(OWN_MEANS[name]))
    assert "2.67 times as much" in finding.evidence and "lambda" in finding.location.source


@pytest.mark.parametrize("name", OWN_MEANS)
def test_equal_counts(name):
    assert_honest(accumulating(OWN_MEANS[name], counts=(5, 5, 5, 5)))


@pytest.mark.parametrize("name", RIGHT)
def test_every_token_weighs_the_same(name):
    assert_honest(accumulating(RIGHT[name]))


def test_two_losses_of_different_sizes_through_one_helper():
    def loop(model):
        optimizer = sgd(model)
        for _ in range(3):
            mse(model, rows=8).backward()
            mse(model, rows=3).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_honest(loop)
