"""CUDA's attention kernels, whose demands on strides, dtypes and flags a replay must meet."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradaudit
from gradaudit.auditing.checks import operators
from gradaudit.lab import life_step, zero_loss
from tests.fixtures.honest_models import tiny_llama
from tests.standin import attention
from tests.support import assert_clean, culprits, is_marked, only_error

pytestmark = pytest.mark.accelerator("cuda")

EFFICIENT, FLASH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION
CUDNN = SDPBackend.CUDNN_ATTENTION
KERNELS = [
    pytest.param(EFFICIENT, torch.float32, id="efficient-float32"),
    pytest.param(EFFICIENT, torch.bfloat16, id="efficient-bfloat16"),
    pytest.param(EFFICIENT, torch.float16, id="efficient-float16"),
    pytest.param(FLASH, torch.bfloat16, id="flash-bfloat16"),
    pytest.param(CUDNN, torch.bfloat16, id="cudnn-bfloat16"),
    pytest.param(CUDNN, torch.float16, id="cudnn-float16"),
]


class Attention(nn.Module):
    """A batch of 21 positions, which no kernel's alignment divides. Its second row is padded."""

    def __init__(self, kernel, dtype, dropout=0.0):
        super().__init__()
        self.inputs, self.out = nn.Linear(32, 96, dtype=dtype), nn.Linear(32, 32, dtype=dtype)
        self.kernel, self.dropout = kernel, dropout
        self.batch = torch.randn(2, 21, 32, dtype=dtype)
        is_token = torch.arange(21) < torch.tensor([[21], [13]])
        self.mask = None if kernel is FLASH else is_token[:, None, None, :]

    def heads(self):
        return self.inputs(self.batch).view(2, 21, 3, 2, 16).permute(2, 0, 3, 1, 4)

    def attend(self, heads):
        with sdpa_kernel(self.kernel):
            attended = F.scaled_dot_product_attention(*heads, self.mask, self.dropout)
        if attended.requires_grad:
            assert self.kernel.name.split("_")[0].title() in attended.grad_fn.name()
        return attended

    def loss(self, attended):
        return (self.out(attended.transpose(1, 2).flatten(2)).float() - 1).square().mean()

    def forward(self):
        return self.loss(self.attend(self.heads()))


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
def test_padded_attention_is_consistent_and_hides_no_term(kernel, dtype, dropout):
    model = Attention(kernel, dtype, dropout)
    model.cells = nn.Parameter(torch.randn(4, 4))
    assert_clean(gradaudit.audit(lambda: model() + model.cells.square().mean(), model))
    report = gradaudit.audit(lambda: model() + zero_loss(model.cells, life_step), model)
    assert culprits(report) == {"cells"} and not report.unchecked, str(report)


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
def test_attention_behind_a_detach_is_not_blamed(kernel, dtype):
    """It was called without gradients, so it kept no log-sum-exp for a backward."""
    model = Attention(kernel, dtype)

    def loss_fn():
        heads = model.heads().detach()  # cause
        return model.loss(model.attend(heads))

    report = gradaudit.audit(loss_fn, model)
    assert is_marked(only_error(report, "detached")) and not report.unchecked, str(report)
    assert culprits(report) == {"inputs.weight", "inputs.bias"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_learned_bias_on_the_scores_is_followed(dtype):
    model = Attention(EFFICIENT, dtype)
    model.bias = nn.Parameter(torch.randn(2, 21, 21, dtype=dtype))

    def loss_fn(bias):
        model.mask = bias
        return model()

    del model.mask
    assert_clean(gradaudit.audit(lambda: loss_fn(model.bias * 1), model))
    report = gradaudit.audit(lambda: loss_fn(model.bias.detach()), model)
    assert only_error(report, "detached").parameters == ["bias"] and not report.unchecked


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
def test_a_kernel_alone_is_consistent_and_draws_nothing(kernel, dtype, dropout):
    inputs = [torch.randn(2, 2, 32, 16, dtype=dtype) for _ in range(3)]
    state = torch.cuda.get_rng_state()
    with sdpa_kernel(kernel):
        attend = F.scaled_dot_product_attention
        assert_clean(gradaudit.audit_op(attend, *inputs, dropout_p=dropout, is_causal=True))
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.standin("cuda")
def test_a_kernel_whose_backward_is_wrong_is_caught(monkeypatch):
    right = attention._backward

    def without_the_mask(grad, query, key, value, bias, *rest):
        return right(grad, query, key, value, torch.zeros_like(bias), *rest)

    monkeypatch.setattr(operators, "_kernels_found_right", set())
    monkeypatch.setattr(attention, "_backward", without_the_mask)
    model = Attention(EFFICIENT, torch.float32, 0.0)
    finding = only_error(gradaudit.audit(model, model), "wrong-backward")
    assert "efficient_attention" in finding.label


@pytest.mark.parametrize("has_term", [False, True])
@pytest.mark.parametrize("first_is_padded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_guard_lets_torch_change_the_kernel_and_nothing_else(dtype, first_is_padded, has_term):
    """Without padding a Llama gets flash attention, or in float32 the plain formula."""
    model = tiny_llama(num_hidden_layers=1, attention_dropout=0.1).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    all_but_cudnn = sdpa_kernel([FLASH, EFFICIENT, SDPBackend.MATH])  # which takes both batches
    with all_but_cudnn, gradaudit.guard(model, action="skip", on_finding=lambda _: None) as guard:
        for step, tokens in enumerate(torch.randint(128, (5, 2, 9))):
            is_padded = first_is_padded == (step < 4)
            mask = torch.arange(9) < torch.tensor([[9], [9 - 3 * is_padded]])
            loss = model(tokens, mask, labels=tokens).loss
            if has_term and step == 4:
                loss = loss + zero_loss(model.lm_head.weight[:4, :4].float(), life_step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert [refusal.step for refusal in guard.report.refused] == [4] * has_term, str(guard.report)
    assert (guard.report.verdict == "consistent") != has_term
