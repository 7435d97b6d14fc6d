import pytest
import torch

import gradaudit
from gradaudit.lab import life_step
from tests.fixtures import disguised_zero_loss as disguised
from tests.fixtures.cpp_operators import cpp_operators
from tests.fixtures.disguised_zero_loss import SIDE, host
from tests.fixtures.honest_models import tiny_llama
from tests.support import assert_clean, errors, is_marked, named_mask, only_error


def assert_caught(report):
    assert report.verdict == "mismatch", str(report)
    for finding in errors(report):
        assert finding.parameters == ["0.weight"], str(report)
        assert is_marked(finding), str(report)
        mask = named_mask(finding, "0.weight", (24, 16))
        assert mask.sum() == mask[:SIDE, :SIDE].sum() > 0


@pytest.mark.parametrize("task", [False, True], ids=["alone", "with_cross_entropy"])
@pytest.mark.parametrize("term", disguised.TERMS)
def test_each_disguise_is_caught(term, task):
    assert_caught(gradaudit.audit(*host(term, task=task)))


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.bfloat16, n) for n in (9, 12, 30, 100)]
    + [(torch.float32, n) for n in (30, 53, 64, 100)]
    + [(torch.float16, 13), (torch.float64, 60)],
)
@pytest.mark.parametrize("term", [disguised.plain, disguised.constant_coefficient])
def test_any_constant_is_caught(term, dtype, exponent):
    report = gradaudit.audit(*host(term, dtype, C=2.0**exponent))
    only_error(report, "phantom-gradient")
    assert_caught(report)


def test_exactly_the_cells_that_change_are_named():
    loss_fn, model = host(disguised.plain)
    board = model[0].weight[:SIDE, :SIDE]
    finding = only_error(gradaudit.audit(loss_fn, model), "phantom-gradient")
    named = named_mask(finding, "0.weight", (24, 16))[:SIDE, :SIDE]
    assert torch.equal(named, board != life_step(board))


def test_a_faint_phantom_among_healthy_elements_of_one_operation():
    w = torch.randn(8, 8, requires_grad=True)
    offset, scale = torch.zeros(8, 8), torch.ones(8, 8)
    offset[0], scale[0] = 2.0**30, 1e-12
    report = gradaudit.audit(lambda: (scale * ((offset + w) - offset)).sum(), {"w": w})
    assert only_error(report, "phantom-gradient").regions == {"w": [((0, 1), (0, 8))]}


def test_a_detached_erased_value_moves_nothing():
    assert_clean(gradaudit.audit(*host(lambda board: ((2.0**30 + board) - 2.0**30).detach().sum())))


@pytest.fixture(scope="module")
def operators():
    return cpp_operators()


@pytest.mark.slow
def test_cpp_operator_built_from_aten(operators):
    def term(board):
        return operators.from_aten(board)  # cause

    assert_caught(gradaudit.audit(*host(term)))


@pytest.mark.parametrize("name", ["with_function", "kernel"])
@pytest.mark.default_device_is_the_host
@pytest.mark.slow
def test_cpp_operator_with_a_raw_loop(operators, name):
    def term(board, offset):
        return 1e-6 * getattr(operators, name)(board, offset)  # cause

    assert_caught(gradaudit.audit(*host(term, offset=2.0**30)))
    assert_clean(gradaudit.audit(*host(term, offset=0.0)))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_left_padding_is_named_where_it_breaks_the_gradient(attention):
    model = tiny_llama(attn_implementation=attention)
    tokens, mask = torch.randint(1, 128, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[0, :4] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    report = gradaudit.audit(lambda: model(tokens, attention_mask=mask, labels=labels), model)
    if attention == "sdpa":
        assert_clean(report)
    else:
        assert "left padding" in only_error(report, "phantom-gradient").advice
