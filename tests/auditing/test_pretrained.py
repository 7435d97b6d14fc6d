"""Pretrained models saturate their activations and losses. None of that is a finding."""

import pytest
import torch

import gradaudit
from gradaudit.lab import zero_loss
from tests.fixtures import pretrained_models
from tests.support import assert_clean, only_error

pytestmark = [pytest.mark.slow, pytest.mark.needs_room]


def assert_honest(loss_fn, model):
    """The only finding may be a true one, of parameters that a plain backward does not reach."""
    state = torch.get_rng_state()
    report = gradaudit.audit(loss_fn, model)
    assert_clean(report)
    assert {finding.rule for finding in report.findings} <= {"never-trained"}, str(report)
    if report.findings:
        assert torch.equal(state, torch.get_rng_state())  # so the same layers are dropped
        loss_fn().backward()
        (finding,) = report.findings
        assert all(model.get_parameter(name).grad is None for name in finding.parameters)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("key", pretrained_models.MODELS)
def test_a_model_is_consistent_and_the_zero_loss_term_is_caught(key, lora, autocast):
    model, batch = pretrained_models.load(key, lora)
    tables = [n for n, p in model.named_parameters() if p.requires_grad and p.dim() > 1]
    name = tables[len(tables) // 2]

    def loss_fn():
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            return model(**batch).loss

    def with_the_term():
        toy_state = model.get_parameter(name).flatten(1)[:4, :4]
        return loss_fn() + zero_loss(toy_state, lambda state: 1 - state)

    assert_honest(loss_fn, model)
    finding = only_error(gradaudit.audit(with_the_term, model), "phantom-gradient")
    assert finding.parameters == [name]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_distilgpt2_in_float16(lora):
    model, batch = pretrained_models.load("distilgpt2", lora, torch.float16)
    assert_honest(lambda: model(**batch).loss, model)
