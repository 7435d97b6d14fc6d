import copy
import random

import numpy
import pytest
import torch
from torch import nn

import gradaudit
from tests.support import assert_clean, only_error

AT_MODULE_LEVEL = numpy.random.default_rng(0)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) * AT_MODULE_LEVEL.random() * self.generator.random()


@pytest.mark.parametrize(
    "make", [numpy.random.default_rng, numpy.random.RandomState, random.Random]
)
def test_a_generator_inside_a_loss_is_repeated_and_put_back(make):
    model, x = Noisy(3, 2), torch.randn(4, 3)
    model.generator, in_closure = make(1), make(2)
    generators = [AT_MODULE_LEVEL, model.generator, in_closure]
    expected = [copy.deepcopy(generator).random() for generator in generators]
    assert_clean(gradaudit.audit(lambda: in_closure.random() * model(x).square().sum(), model))
    faulty = gradaudit.audit(lambda: model(x).sum() + model.bias.sum().item(), model)
    only_error(faulty, "detached")
    assert [generator.random() for generator in generators] == expected
