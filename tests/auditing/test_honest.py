import pytest
import torch
import torch.nn.functional as F

import gradaudit
from tests.fixtures import honest_models
from tests.support import assert_clean

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("build", honest_models.BUILDERS)
def test_real_architectures(build, dtype):
    report = gradaudit.audit(*build(dtype))
    assert_clean(report)
    assert not report.findings


def two_sum(a, b):
    total = a + b
    seen_b = total - a
    return total, (a - (total - seen_b)) + (b - seen_b)


def kahan(terms):
    total = lost = terms.new_zeros(())
    for term in terms:
        adjusted = term - lost
        updated = total + adjusted
        lost, total = (updated - total) - adjusted, updated
    return total


def cascade(terms):
    total = lost = terms.new_zeros(())
    for term in terms:
        total, error = two_sum(total, term)
        lost = lost + error
    return total + lost


def double_double_square(terms):
    high, low = two_sum(terms[:1], terms[1:])
    return (high * high + 2 * high * low).sum()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("decades", [1, 6, 12])
@pytest.mark.parametrize("summation", [kahan, cascade, double_double_square])
def test_error_free_transformations(summation, decades, dtype):
    weight = torch.randn(24, dtype=dtype, requires_grad=True)
    scale = torch.logspace(2, 2 - decades, 24).to(dtype)
    assert_clean(gradaudit.audit(lambda: summation(scale * weight.square()), [weight]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_preference_loss_against_the_same_model_without_its_adapter(dtype):
    _, model = honest_models.lora(dtype)
    tokens = torch.randint(128, (2, 16))

    def log_probability():
        logits = model(tokens).logits[:, :-1]
        return logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).sum((1, 2))

    def loss_fn():
        with torch.no_grad(), model.disable_adapter():
            reference = log_probability()
        chosen, rejected = log_probability() - reference
        return -F.logsigmoid(0.1 * (chosen - rejected))

    assert_clean(gradaudit.audit(loss_fn, model))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_epsilon_that_absorbs_the_empty_bins_of_a_histogram(dtype):
    layer, x = torch.nn.Linear(4, 1).to(dtype), torch.rand(200, 4).to(dtype)
    centres = torch.linspace(0, 1, 23).to(dtype)

    def loss_fn():
        pair = layer(x).sigmoid(), 0.3 + 0.4 * x[:, :1]
        a, b = (F.normalize((-900 * (v - centres) ** 2).exp(), p=1) for v in pair)
        joint, product = a.T @ b / 200, a.mean(0)[:, None] * b.mean(0)
        return (joint * ((joint + 1e-7) / (product + 1e-7) + 1e-7).log()).sum()

    assert not gradaudit.audit(loss_fn, layer).findings


@pytest.mark.parametrize("shares_its_weight", [True, False])
def test_a_log_determinant_that_absorbs_its_small_eigenvalues(shares_its_weight):
    scales = torch.ones(2, requires_grad=True)
    spectrum, owners = torch.tensor([1.0] + [3e-8] * 100), [0] + [int(not shares_its_weight)] * 100
    report = gradaudit.audit(lambda: (1 + scales[owners] * spectrum).log().sum(), [scales])
    # A weight that only erased values move is still a phantom.
    assert [f.rule for f in report.findings] == ["phantom-gradient"] * (not shares_its_weight)


def ctc(h):
    return F.ctc_loss(h[:, None].log_softmax(2), torch.tensor([[1, 2, 3]]), [16], [3])


def saturated_probabilities(h):
    return F.binary_cross_entropy((12 * h).sigmoid(), (h.flip(0) > 0).float())


def nearly_singular(h):
    return torch.linalg.pinv(h).square().sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", [ctc, saturated_probabilities, nearly_singular])
def test_delicate_operators_in_float32_after_a_bfloat16_layer(loss, seed):
    torch.manual_seed(seed)
    layer, x = torch.nn.Linear(6, 8).bfloat16(), torch.randn(16, 6).bfloat16()
    assert_clean(gradaudit.audit(lambda: loss(layer(x).float()), layer))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("confidence", [1, 30, 300])
@pytest.mark.parametrize("constant", [torch.Tensor.detach, torch.Tensor.item])
def test_a_shift_that_softmax_ignores(constant, confidence, dtype):
    weight = torch.randn(6, 5, dtype=dtype, requires_grad=True)
    x = confidence * torch.randn(32, 6, dtype=dtype)
    labels = (x @ weight).argmax(1)

    def loss_fn():
        logits = x @ weight
        return F.cross_entropy(logits - constant(logits.max()), labels)

    assert_clean(gradaudit.audit(loss_fn, [weight]))


@pytest.mark.parametrize("seed", range(3))
def test_ctc_behind_layers_that_magnify_their_rounding(seed):
    """Its backward holds only for log-probabilities, so it is measured along changes of those."""
    torch.manual_seed(seed)
    model = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(6))
    x = torch.randn(16, 8)

    def loss_fn():
        h = x
        with torch.autocast(x.device.type, torch.bfloat16):
            for layer in model:
                h = (6 * layer(h)).sin()
        return ctc(4 * h.float())

    assert_clean(gradaudit.audit(loss_fn, model))


def test_ctc_behind_layers_that_magnify_a_tiny_move():
    weight, x = (1e-6 * torch.randn(8, 8)).requires_grad_(), 1e6 * torch.randn(16, 8)
    assert_clean(gradaudit.audit(lambda: ctc(x @ weight), [weight]))
