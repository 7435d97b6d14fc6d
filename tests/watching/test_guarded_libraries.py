"""Libraries with loops of their own train under a guard to the same bits, with nothing refused."""

import random
from contextlib import nullcontext

import numpy
import pytest
import torch
from torch import nn

from tests.fixtures.scripts import watch_everything

# These libraries warn of what they themselves use.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def keras_fit(folder):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Dense(16, "relu", kernel_regularizer="l2"),
            layers.BatchNormalization(),
            layers.Dropout(0.1),
            layers.Dense(3),
        ]
    )
    inputs, labels = torch.randn(100, 8).numpy(), torch.randint(3, (100,)).numpy()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for optimizer in (keras.optimizers.Adam(clipnorm=1.0), keras.optimizers.SGD(momentum=0.9)):
        model.compile(optimizer, loss, metrics=["accuracy"])
        model.fit(inputs, labels, batch_size=16, epochs=3, validation_split=0.1, verbose=0)
        model.layers[0].trainable = False
    return model


def fastai_fine_tune(folder):
    fastai = pytest.importorskip("fastai.basics")
    pytest.importorskip("fastai.callback.schedule")
    body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU())
    model = nn.Sequential(body, nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 3)))
    data = list(zip(torch.randn(100, 8), torch.randint(3, (100,)), strict=True))
    loaders = fastai.DataLoaders(*(fastai.DataLoader(data, bs=16) for _ in range(2)))
    learner = fastai.Learner(
        loaders,
        model,
        fastai.CrossEntropyLossFlat(),
        splitter=lambda model: [list(part.parameters()) for part in model],
        path=folder,
    )
    learner.fine_tune(3)
    return model


def botorch_search(folder):
    botorch = pytest.importorskip("botorch")
    gpytorch = pytest.importorskip("gpytorch")
    points = torch.rand(10, 2, dtype=torch.float64)
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
    for _ in range(2):
        values = (3 * points).sin().sum(1, keepdim=True)
        model = botorch.models.SingleTaskGP(points, values)
        botorch.fit_gpytorch_mll(gpytorch.ExactMarginalLogLikelihood(model.likelihood, model))
        gain = botorch.acquisition.LogExpectedImprovement(model, values.max())
        best, _ = botorch.optim.optimize_acqf(gain, bounds, q=1, num_restarts=2, raw_samples=8)
        points = torch.cat([points, best])
    return model


@pytest.mark.parametrize("action", ["stop", "drop"])
@pytest.mark.parametrize("train", [keras_fit, fastai_fine_tune, botorch_search])
def test_a_guard_changes_nothing(train, action, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    weights = []
    for context in (nullcontext(), watch_everything(action=action)):
        torch.manual_seed(0)
        random.seed(0)
        numpy.random.seed(0)  # noqa: NPY002
        with context as run:
            weights.append(list(train(tmp_path).parameters()))
    assert run.report.verdict == "consistent" and not run.report.refused, str(run.report)
    assert run.report.coverage.steps > 10
    torch.testing.assert_close(*weights, rtol=0, atol=0)
