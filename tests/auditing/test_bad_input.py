import pytest
import torch

import gradaudit

weight = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize(
    ("loss_fn", "params", "message"),
    [
        (lambda: weight * 2, [weight], r"must be a scalar, but has shape \(3,\)"),
        (lambda: {"kl": weight * 2}, [weight], "the term 'kl' must be a scalar"),
        (lambda: weight.sum() / 0, [weight], r"not finite \(inf\)"),
        (lambda: {"a": weight.sum(), "b": (-weight).log().sum()}, [weight], "'b' is not finite"),
        (lambda: weight.sum().item(), [weight], "returned float"),
        (lambda: None, [weight], "returned NoneType"),
        (lambda: weight.argmax(), [weight], "floating-point"),
        (weight.sum(), [weight], "must be a function"),
        (weight.sum, [], "no trainable parameter"),
        (weight.sum, [torch.ones(3)], "no trainable parameter"),
        (weight.sum, [weight * 2], "computed from other tensors"),
        (weight.sum, {"w": 3}, "must be a tensor"),
        (weight.sum, None, "params must be"),
    ],
)
def test_the_cause_is_named(loss_fn, params, message):
    with pytest.raises(gradaudit.UsageError, match=message):
        gradaudit.audit(loss_fn, params)


@pytest.mark.parametrize(
    ("fn", "given", "message"),
    [
        (torch.neg, torch.arange(3), "no floating-point input"),
        (torch.argmax, weight, "must return a floating-point"),
        (lambda x: x * torch.nan, weight, "returned NaN"),
        (lambda x: x[:0], weight, "no finite"),
    ],
)
def test_audit_op_names_the_cause(fn, given, message):
    with pytest.raises(gradaudit.UsageError, match=message):
        gradaudit.audit_op(fn, given)
