"""``audit`` and ``assert_op`` run compiled code, and hold it against eager code or itself."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter

import gradaudit
from gradaudit import InconsistentGradientError
from tests.fixtures import compilers
from tests.fixtures.compilers import Net, backend
from tests.support import assert_clean, is_marked, only_error

SLOW = pytest.mark.slow
RULE = "compiler-changed"
PRECISIONS = ["float32", "bfloat16", "autocast"]
MODELS = {
    "dropout": lambda: Net(nn.Dropout(0.3)),
    "kinks": lambda: Net(nn.Linear(16, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 16)),
    "batch norm": lambda: Net(nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.2)),
    "graph break": lambda: Net(nn.Dropout(0.1), compilers.GraphBreak(), nn.Linear(16, 16)),
    "transformer": lambda: compilers.transformer(0.1),
}


@pytest.fixture(autouse=True)
def _without_earlier_graphs():
    torch.compiler.reset()


def audit_of(model, compiler, precision="float32", **options):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    compiled = torch.compile(model.to(dtype), backend=compiler)
    x = torch.randn(8, 6, 8, dtype=dtype)

    def loss():
        with torch.autocast(x.device.type, torch.bfloat16, enabled=precision == "autocast"):
            output = compiled(x)  # cause
            return F.mse_loss(output, x[..., :4].tanh())

    return gradaudit.audit(loss, model, **options)


def refusal(*args, **kwargs):
    with pytest.raises(InconsistentGradientError) as raised:
        gradaudit.assert_op(*args, **kwargs)
    return raised.value.report


def gated(x, y):
    return torch.tanh(x) * y


class TestAgainstEager:
    @pytest.mark.parametrize(
        ("value", "gradient", "words"),
        [
            (1.5, 1, "different values"),
            (1.5, 1.5, "different values"),
            (1, 1.5, "different gradients"),
            (1, 1.001, "different gradients"),
            (1, float("nan"), "NaN"),
        ],
    )
    def test_a_wrong_back_end(self, value, gradient, words):
        report = audit_of(Net(), backend(value, gradient))
        finding = only_error(report, RULE)
        assert words in str(finding) and is_marked(finding) and not report.unchecked
        if words == "different gradients":
            assert finding.parameters == ["first.weight", "first.bias"]
            assert finding.relative_error == pytest.approx(gradient - 1, rel=0.01)

    @pytest.mark.parametrize("precision", PRECISIONS[1:])
    def test_a_fifth_is_seen_through_kinks_in_16_bits(self, precision):
        model = Net(nn.Linear(16, 16), nn.ReLU())
        only_error(audit_of(model, backend(gradient=1.2), precision), RULE)

    def test_the_wrong_one_of_two_compiled_parts_is_named(self):
        first, second, x = Net(), Net(), torch.randn(5, 8)
        right = torch.compile(first, backend=backend())
        wrong = torch.compile(second, backend=backend(gradient=0.5))

        def loss():
            hidden = right(x).repeat(1, 2)
            return wrong(hidden).square().mean()  # cause

        assert is_marked(only_error(gradaudit.audit(loss, {"a": first, "b": second}), RULE))

    def test_dropout_outside_the_compiled_loss_hides_no_wrong_value(self):
        model, x = Net(nn.Dropout(0.5)), torch.randn(5, 8)
        loss = torch.compile(lambda y: torch.tanh(y).sum(), backend=backend(1.01, 1.01))
        only_error(gradaudit.audit(lambda: loss(model(x)), model), RULE)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
    def test_a_compiler_may_keep_digits_that_eager_code_drops(self, dtype):
        def fusing(graph, _):
            def run(*inputs):
                return [y.to(dtype) for y in graph(*(x.double() for x in inputs))]

            return run

        w, offsets = torch.randn(64, dtype=dtype), torch.rand(64, dtype=dtype)
        large = 30 / torch.finfo(dtype).eps ** 0.7
        f = torch.compile(lambda w, offsets: w * (offsets + large).sin(), backend=fusing)
        assert not torch.allclose(f(w, offsets), w * (offsets + large).sin(), atol=1e-2)
        assert_clean(gradaudit.audit_op(f, w.requires_grad_(), offsets))

    def test_a_compiler_that_fails_leaves_it_unchecked(self):
        report = audit_of(Net(), lambda *_: 1 / 0)
        assert report.verdict == "inconclusive" and "ZeroDivisionError" in report.unchecked[0]

    def test_it_can_be_accepted(self):
        entry = {"rule": RULE, "parameters": ["first.*"], "reason": "a rough kernel"}
        report = audit_of(Net(), backend(gradient=1.1), accept=[entry])
        assert [finding.severity for finding in report.findings] == ["intended"]

    def test_more_back_ends_than_torch_would_compile_for(self):
        x = torch.randn(3, 4)
        with torch._dynamo.config.patch(recompile_limit=1):
            for _ in range(2):
                compiled = torch.compile(gated, backend=backend(gradient=2, inner="eager"))
                only_error(gradaudit.audit_op(compiled, x, x + 1), RULE)


class TestWithRandomDraws:
    @pytest.mark.parametrize(
        ("name", "precision"),
        [
            pytest.param(*case, marks=[] if case == ("kinks", "autocast") else [SLOW])
            for case in product(MODELS, PRECISIONS)
        ],
    )
    @pytest.mark.parametrize("gradient", [1, 1.5])
    def test_other_draws_than_eager(self, name, precision, gradient):
        compiler = backend(gradient=gradient, inner="eager", other_draws=True)
        report = audit_of(MODELS[name](), compiler, precision)
        assert not report.unchecked and "its own differences" in str(report)
        if gradient == 1:
            assert_clean(report)
        else:
            assert is_marked(only_error(report, RULE))

    @SLOW
    @pytest.mark.parametrize("precision", PRECISIONS)
    @pytest.mark.parametrize("name", ["batch norm", "transformer"])
    @pytest.mark.needs("Inductor")
    def test_inductor(self, name, precision):
        assert_clean(audit_of(MODELS[name](), "inductor", precision))
        only_error(audit_of(MODELS[name](), backend(1, 2, inner="inductor"), precision), RULE)

    @pytest.mark.parametrize(
        ("options", "named"),
        [
            ({"gradient": 1.01}, ["first.weight", "first.bias"]),
            ({"gradient": 0, "at": "last_parameters_bias"}, ["last.bias"]),
        ],
    )
    def test_a_slight_or_missing_part_is_named(self, options, named):
        compiler = backend(**options, inner="eager", other_draws=True)
        assert only_error(audit_of(MODELS["dropout"](), compiler), RULE).parameters == named

    def test_a_backward_that_draws_again(self):
        with torch._functorch.config.patch(activation_memory_budget=0.0):
            report = audit_of(MODELS["dropout"](), "aot_eager")
        assert "not its own derivative" in only_error(report, RULE).message

    @pytest.mark.parametrize("other_draws", [False, True])
    def test_a_wrong_forward_with_a_matching_backward(self, other_draws):
        def plain(x):
            return F.dropout(torch.tanh(x), 0.1)

        compiled = torch.compile(plain, backend=backend(1.5, 1.5, other_draws=other_draws))
        report = gradaudit.audit_op(compiled, torch.randn(16, 16))
        assert "different values" in only_error(report, RULE).message

    def test_a_loss_that_sets_its_own_seed(self):
        model, x = MODELS["dropout"](), torch.randn(5, 8)
        compiled = torch.compile(model, backend=backend(inner="eager", other_draws=True))

        def loss():
            torch.manual_seed(3)
            return compiled(x).square().mean()

        gradaudit.assert_consistent(loss, model)

    def test_an_intended_estimator_is_not_blamed_on_the_compiler(self):
        model = Net(compilers.StraightThrough(), nn.Dropout(0.2))
        report = audit_of(model, backend(inner="eager", other_draws=True))
        assert_clean(report)
        assert "was not judged for weights" in str(report)

    def test_experts_that_make_the_value_jump(self):
        model = Net(nn.Dropout(0.2), compilers.Experts())
        assert_clean(audit_of(model, backend(inner="eager", other_draws=True)))


class TestOperators:
    @pytest.mark.parametrize("reference", [None, gated])
    @pytest.mark.parametrize("factors", [(2, 2), (1, 2)])
    def test_a_wrong_back_end(self, factors, reference):
        compiled = torch.compile(gated, backend=backend(*factors, inner="eager"))
        report = refusal(compiled, (torch.randn(5, 7), torch.randn(5, 7)), reference=reference)
        assert only_error(report, RULE).on_operator

    def test_a_compiled_reference(self):
        inputs = torch.randn(5, 7), torch.randn(5, 7)
        gradaudit.assert_op(gated, inputs, reference=torch.compile(gated, backend="eager"))
        wrong = torch.compile(gated, backend=backend(2, 2, inner="eager"))
        assert "reference" in only_error(refusal(gated, inputs, reference=wrong), RULE).label

    def test_a_graph_that_is_wrong_only_for_strided_inputs(self):
        def compiler(graph, inputs):
            factor = 1 if all(x.is_contiguous() for x in inputs) else 2
            return backend(gradient=factor, inner="eager")(graph, inputs)

        report = refusal(
            torch.compile(lambda x: torch.tanh(x), backend=compiler), (torch.randn(5, 7),)
        )
        assert "transposed" in only_error(report, RULE).condition

    def test_an_output_without_gradient(self):
        def plain(x):
            return x.sin(), torch.tanh(x.detach())

        compiled = torch.compile(plain, backend=backend(2, inner="eager"))
        assert (
            "output[1]" in only_error(gradaudit.audit_op(compiled, torch.randn(5)), RULE).evidence
        )

    @pytest.mark.parametrize("factors", [(1, 1), (1.1, 1), (1, 1.1)])
    def test_compiled_halves_of_a_custom_function(self, factors):
        report = gradaudit.audit_op(compilers.tanh_of_compiled_parts(*factors), torch.randn(5, 7))
        assert [finding.rule for finding in report.findings] == [RULE] * (factors != (1, 1))
        assert not report.unchecked

    def test_dropout_with_a_reference(self):
        def plain(x):
            return F.dropout(x.sin(), 0.3)

        compiled = torch.compile(plain, backend=backend(inner="eager", other_draws=True))
        gradaudit.assert_op(compiled, (torch.randn(5, 7),), reference=plain)

    def test_a_second_derivative_that_compiled_code_cannot_take(self):
        compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
        assert "double backward" in refusal(compiled, (torch.randn(5),), order=2).unchecked[0]

    @SLOW
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.needs("Inductor")
    def test_inductor(self, dtype):
        def plain(x, y):
            return F.layer_norm(F.gelu(x) * y, (37,)).softmax(-1), (1 + 0.01 * x).log()

        inputs = torch.randn(9, 37, dtype=dtype), torch.randn(9, 37, dtype=dtype)
        gradaudit.assert_op(torch.compile(plain), inputs, reference=plain)


class TestNoHarm:
    def test_state_is_left_as_it_was(self):
        model = MODELS["batch norm"]()
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        compiled = torch.compile(model, backend=backend(1, 2, inner="eager", other_draws=True))
        x, calls = torch.randn(8, 6, 8), torch.zeros(())
        random_state = torch.get_rng_state()
        only_error(gradaudit.audit(lambda: compiled(x).sum() + 0 * calls.add_(1), model), RULE)
        assert all(torch.equal(before[name], t) for name, t in model.state_dict().items())
        assert torch.equal(torch.get_rng_state(), random_state) and not calls
        assert all(parameter.grad is None for parameter in model.parameters())

    @pytest.mark.parametrize("is_watched", [False, True])
    def test_one_graph_serves_all_audits_and_the_user(self, is_watched):
        model, counter, x = MODELS["batch norm"](), CompileCounter(), torch.randn(8, 6, 8)
        compiled = torch.compile(model, backend=counter, fullgraph=True)
        with gradaudit.watch(model, None) if is_watched else nullcontext():
            for _ in range(2):
                gradaudit.assert_consistent(lambda: compiled(x).square().sum(), model)
            compiled(x).sum().backward()
        assert counter.frame_count == 1

    @pytest.mark.skipif(torch.__version__ < "2.13", reason="it has one cache for all graphs")
    def test_other_layouts_use_up_none_of_the_users_recompiles(self):
        compiled = torch.compile(gated, backend="eager", fullgraph=True)
        with torch._dynamo.config.patch(recompile_limit=2):
            gradaudit.assert_op(compiled, (torch.randn(5, 7), torch.randn(5, 7)))
            assert compiled(torch.zeros(3), torch.ones(3)).tolist() == [0, 0, 0]
