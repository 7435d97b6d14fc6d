"""What ``pytest --gradaudit`` makes of the things that tests do, without pytest in between."""

import copy
import gc
import runpy
import threading
import warnings
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import backward as imported_backward
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gradaudit
from gradaudit.live.each_backward.listener import BackwardListener
from gradaudit.report.acceptance import Acceptance
from tests.fixtures.torch_state import global_state
from tests.support import ROOT, assert_clean, culprits, errors, is_marked, only_error

HONEST, FAULTY, UNCHECKED = [], {}, {}


def heard(*phases, accept=None):
    listener = BackwardListener(Acceptance(accept))
    try:
        for phase in phases:
            with listener.listening():
                phase()
    finally:
        listener.close()
    return listener.report


def honest(code):
    HONEST.append(code)
    return code


def faulty(rule, *names):
    return lambda code: FAULTY.setdefault(code, (rule, set(names))) and code


def unchecked(phrase):
    return lambda code: UNCHECKED.setdefault(code, phrase) and code


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def mse(model):
    return model(torch.randn(6, 4)).square().mean()


class WrongSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):  # cause
        return 3 * gradient * ctx.saved_tensors[0]


@honest
def a_copy_of_a_leaf_for_a_reference():
    x = leaf(5)
    reference = x.detach().clone().requires_grad_()
    (x.sin().sum() + reference.cos().sum()).backward()


@honest
def a_copy_that_no_variable_holds():
    leaf(5).detach().double().requires_grad_().sin().sum().backward()


@honest
def an_input_that_is_made_from_another():
    logits = leaf(3, 4)
    scores = logits.log_softmax(-1).detach().requires_grad_()
    F.nll_loss(scores, torch.tensor([0, 1, 2])).backward()


@honest
def weights_that_are_initialised_and_converted():
    model = network()
    nn.init.orthogonal_(model[0].weight)
    model[2].weight.data = F.normalize(model[2].weight.data)
    model.double()(torch.randn(3, 4).double()).sum().backward()


@honest
def a_training_loop():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (loss := mse(model)).backward()
        optimizer.step()
        assert loss.item() > 0


@honest
def updates_by_hand():
    x = leaf(4)
    for _ in range(3):
        x.square().sum().backward()
        x.data -= 0.1 * x.grad
        x.sin().sum().backward()
        x = (x - 0.1 * x.grad).detach().requires_grad_()


@honest
def a_jacobian_row_by_row():
    x = leaf(10)
    y = x.softmax(0)
    for row in torch.eye(10):
        y.backward(row, retain_graph=True)


@honest
def two_graphs_that_wait():
    x, y = leaf(3), leaf(3)
    first, second = x.sin().sum(), y.cos().sum()
    first.backward()
    second.backward()


@honest
def chosen_inputs():
    x, y = leaf(3), leaf(3)
    (x * y.detach()).sum().backward(inputs=[x])


@honest
def a_gan():
    generator, critic = nn.Linear(2, 4), network()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (critic, generator)]
    fake = generator(torch.randn(6, 2))
    critic(fake.detach()).mean().backward()
    optimizers[0].step()
    critic(fake).neg().mean().backward()
    optimizers[1].step()


@honest
def a_frozen_copy_as_the_teacher():
    student, x = network(), torch.randn(6, 4)
    teacher = copy.deepcopy(student).requires_grad_(False)
    F.mse_loss(student(x), teacher(x) + 1).backward()


@honest
def running_statistics_from_an_earlier_call():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model(torch.randn(6, 4))
    mse(model.eval()).backward()


@honest
def a_stored_rollout():
    policy, states = network(), torch.randn(6, 4)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    with torch.no_grad():
        old = policy(states).log_softmax(-1)
    for _ in range(2):
        (policy(states).log_softmax(-1) - old)[:, 0].exp().mean().backward()
        optimizer.step()


@honest
def a_backward_in_two_parts():
    model = network()
    hidden = model[0](torch.randn(6, 4))
    cut = hidden.detach().requires_grad_()
    model[1:](cut).sum().backward()
    hidden.backward(cut.grad)


@honest
def a_gradient_penalty():
    model, x = network(), leaf(6, 4)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


@honest
def a_reentrant_checkpoint():
    checkpoint(network(), leaf(6, 4), use_reentrant=True).sum().backward()


@honest
def a_lazy_module():
    mse(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Tanh())).backward()


@honest
def opcheck_first():
    @torch.library.custom_op("each_backward::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda _, gradient: 2 * gradient)
    torch.library.opcheck(double, (leaf(3),))
    double(leaf(3)).sum().backward()


@honest
def gradcheck_first():
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(torch.sin, [x])
    x.sin().sum().backward()


@honest
def a_backward_that_must_raise():
    y = leaf(3).sin()
    with pytest.raises(RuntimeError, match="scalar outputs"):
        y.backward()
    y.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


@honest
def a_function_that_was_imported_earlier():
    imported_backward([leaf(3).sin().sum()])
    leaf(3).cos().sum().backward()


@honest
def an_audit_of_its_own():
    x = leaf(3)
    loss = x.sin().sum()
    only_error(gradaudit.audit(lambda: (x * x.detach()).sum(), [x]), "detached")
    loss.backward()


@honest
def warnings_are_errors():
    with warnings.catch_warnings(action="error"):
        mse(network()).backward()


@faulty("detached", "x")
def a_detached_factor():
    x = leaf(5)
    (x * x.detach()).sum().backward()  # cause


@faulty("detached", "x")
def a_detach_on_the_first_line_of_a_loss():
    def loss(x):
        lengths = x.detach().norm(dim=1, keepdim=True)  # cause
        return (x / lengths).sum()

    x = leaf(3, 4)
    loss(x).backward()


@faulty("detached", "target")
def an_input_that_asks_for_a_gradient_and_gets_none():
    x, target = leaf(5), leaf(5)
    F.mse_loss(x, target.detach()).backward()  # cause


@faulty("detached", "0.weight", "0.bias")
def a_cut_inside_a_model():
    def forward(model):
        hidden = model[0](torch.randn(6, 4)).detach().requires_grad_()  # cause
        return model[1:](hidden).sum()

    model = network()
    forward(model).backward()


@faulty("detached", "x")
def a_loss_that_is_wrapped_anew():
    x = leaf(5)
    loss = x.square().sum().detach().requires_grad_()  # cause
    loss.backward()


@faulty("detached", "weight", "bias")
def a_cut_between_the_models_of_one_optimizer():
    encoder, head = nn.Linear(3, 4), network()
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    head(encoder(torch.randn(6, 3)).detach()).sum().backward()  # cause
    optimizer.step()


@faulty("detached", "2.bias")
def a_term_that_joins_late():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(12):
        loss = mse(model)
        if step == 10:
            loss = loss + model[2].bias.detach().square().sum()  # cause
        loss.backward()
        optimizer.step()


@faulty("detached", "x")
def one_detached_factor_in_two_backward_calls():
    x = leaf(5)
    loss = (x * x.detach()).sum()  # cause
    for _ in range(2):
        loss.backward(retain_graph=True)


@faulty("detached", "x")
def a_term_without_gradients_after_an_update():
    x = leaf(5)
    with torch.no_grad():
        x *= 2
    with torch.no_grad():  # cause
        penalty = x.square().sum()
    (x.sum() + penalty).backward()


@faulty("wrong-backward", "x")
def a_wrong_backward_with_a_given_gradient():
    x = leaf(5)
    torch.autograd.backward(WrongSquare.apply(x), torch.randn(5))


@faulty("wrong-backward", "x")
def a_wrong_backward_through_an_imported_function():
    x = leaf(5)
    imported_backward([WrongSquare.apply(x).sum()])


@faulty("non-finite", "x")
def a_nan_from_the_other_branch():
    x = torch.tensor([-1.0, 4.0], requires_grad=True)
    torch.where(x > 0, x.sqrt(), 0).sum().backward()  # cause


@faulty("detached", "x")
def a_fault_after_a_watch():
    model = network()
    with gradaudit.watch(model):
        pass
    x = leaf(5)
    (x * x.detach()).sum().backward()  # cause


@unchecked("a watch is running")
def a_watch_of_its_own():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradaudit.watch(model, optimizer, on_finding=lambda _: None) as run:
        for _ in range(2):
            optimizer.zero_grad()
            (mse(model) + model[0].bias.detach().sum()).backward()
            optimizer.step()
    assert only_error(run.report, "detached").count == 2 and not run.report.unchecked


@unchecked("another thread")
def a_backward_in_a_thread():
    thread = threading.Thread(target=lambda: mse(network()).backward())
    thread.start()
    thread.join()


@unchecked("NaN or infinite")
def a_loss_that_is_nan():
    (leaf(3) * torch.nan).sum().backward()


@faulty("detached", "x")
def a_number_that_comes_back():
    x = leaf(5)
    (x.sum() + x.square().sum().item()).backward()  # cause


@unchecked("built before the recording began")
def a_graph_that_a_backward_has_made():
    x = leaf(3)
    with warnings.catch_warnings(action="ignore"):
        x.sin().sum().backward(create_graph=True)
    x.grad.square().sum().backward()


@faulty("detached", "x")
def terms_that_are_copied_into_a_new_leaf():
    def loss(x):
        number = x.square().sum().item()  # cause
        return x.sum() + torch.tensor([number], requires_grad=True).sum()

    x = leaf(5)
    loss(x).backward()


@unchecked("may be the test's data")
def old_probabilities_for_a_single_backward():
    policy, states = network(), torch.randn(6, 4)
    with torch.no_grad():
        old = policy(states).log_softmax(-1)
    (policy(states).log_softmax(-1) - old)[:, 0].exp().mean().backward()


@unchecked("may be the test's data")
def a_target_that_is_made_from_the_input():
    x = leaf(5)
    target = x.detach().flip(0)
    F.mse_loss(x, target).backward()


@unchecked("gradient scaler")
def a_scaler_that_overflows():
    x = leaf(3)
    torch.amp.GradScaler(x.device.type, 2.0**20).scale(x.half().float().sum()).backward()


def name_of(code):
    return code.__name__


@pytest.mark.parametrize("code", HONEST, ids=name_of)
def test_honest_code_is_consistent(code):
    report = heard(code)
    assert_clean(report)
    audited, calls = report.coverage.scope.split()[:4:3]
    assert not report.findings and audited == calls != "0", str(report)


@pytest.mark.parametrize("code", FAULTY, ids=name_of)
def test_a_fault_is_found_with_its_line_and_names(code):
    report, (rule, names) = heard(code), FAULTY[code]
    assert is_marked(finding := only_error(report, rule)), str(report)
    assert culprits(report) == names and finding.step is None


@pytest.mark.parametrize("code", UNCHECKED, ids=name_of)
def test_what_cannot_be_judged_is_never_consistent(code):
    report = heard(code)
    assert report.verdict == "inconclusive" and not report.findings, str(report)
    assert UNCHECKED[code] in report.unchecked[0] and "gradaudit failed" not in str(report)


def test_a_model_that_nothing_trains_is_only_a_warning():
    def code():
        student, teacher, x = network(), network(), torch.randn(6, 4)
        F.mse_loss(student(x), teacher(x).detach()).backward()  # cause

    (finding,) = heard(code).findings
    assert finding.severity == "warning" and is_marked(finding)
    assert all(name.startswith("teacher.") for name in finding.parameters)


def test_what_a_fixture_computes_is_data_unless_it_is_a_graph():
    x, made = leaf(5), {}

    def data():
        made["target"] = x.detach().exp()

    def graph():
        made["loss"] = (x * x.detach()).sum()  # cause

    assert_clean(heard(data, lambda: F.mse_loss(x, made["target"]).backward()))
    assert is_marked(only_error(heard(graph, lambda: made["loss"].backward()), "detached"))


def test_a_graph_from_before_the_test_is_unchecked():
    x = leaf(5)
    early = (x * x.detach()).sum()
    assert "gradient of x: part of its graph" in heard(early.backward).unchecked[0]


def test_marks_and_accept_entries_apply():
    def marked():
        with gradaudit.intended("on purpose"):
            leaf(3).sum().backward()
            a_detached_factor()

    entry = {"rule": "detached", "parameters": ["x"], "reason": "on purpose"}
    for report in (heard(marked), heard(a_detached_factor, accept=[entry])):
        assert [(f.severity, f.reason) for f in report.findings] == [("intended", "on purpose")]


def test_a_tape_that_grows_too_long_is_dropped(monkeypatch):
    def code():
        x = leaf(3)
        sum(x.sin().sum() for _ in range(20)).backward()
        a_detached_factor()

    monkeypatch.setattr("gradaudit.live.each_backward.leaf_recording.MOST_OPS_OF_A_TEST", 30)
    report = heard(code)
    assert "follows more than" in report.unchecked[0] and is_marked(only_error(report, "detached"))


def test_a_process_group_is_left_to_the_watch():
    def code():
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        try:
            mse(network()).backward()
        finally:
            torch.distributed.destroy_process_group()

    assert "process group" in heard(code).unchecked[0]


def test_the_code_computes_the_same_and_nothing_is_left_behind():
    def code():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.BatchNorm1d(5))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            (mse(model) + model[0].bias.detach().sum()).backward()
            optimizer.step()
        imported_backward([leaf(3).sum()])
        results.append([*model.state_dict().values(), model[0].bias.grad, torch.rand(1)])
        weights.append(weakref.ref(model[0].weight))

    results, weights = [], []
    code()
    before = global_state()
    only_error(heard(code), "detached")
    assert global_state() == before and all(map(torch.equal, *results))
    gc.collect()
    assert weights[1]() is None


@pytest.mark.parametrize("is_faulty", [False, True])
def test_compiled_code_is_audited(is_faulty):
    def loss(model, x):
        y = model(x)
        return (y * (y.detach() if is_faulty else y)).sum()  # cause

    def code():
        model = network()
        torch.compile(loss, backend="aot_eager")(model, torch.randn(6, 4)).backward()

    report = heard(code)
    assert not report.unchecked, str(report)
    assert [is_marked(finding) for finding in report.findings] == [True] * is_faulty


def transforms():
    x = torch.arange(6.0).view(2, 3)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        tangent = torch.autograd.forward_ad.unpack_dual(dual.sin()).tangent
    return [tangent, torch.vmap(torch.func.hessian(lambda row: row.sin().prod()))(x)]


def tracers():
    model, x = network(), torch.randn(2, 4)
    traced = [torch.jit.trace(model, x), torch.jit.script(model), torch.fx.symbolic_trace(model)]
    return [each(x) for each in traced]


def exported():
    model, x = network(), torch.randn(2, 4)
    programs = [torch.export.export(model, (x,), strict=strict) for strict in (False, True)]
    return [program.module()(x) for program in programs]


def traced_operators():
    graph = make_fx(lambda x: x.sin().sum())(torch.randn(3)).graph
    with FakeTensorMode():
        mse(network()).backward()
    return [torch.tensor(len(graph.nodes))]


def control_flow():
    x = leaf(3)
    return [torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])]


def unusual_tensors():
    x, lazy = leaf(3, 3), nn.LazyLinear(2)
    nested = torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)
    with torch.inference_mode():
        inferred = x * 2
    on_meta = network().to("meta")(torch.empty(2, 4, device="meta"))
    on_meta.sum().backward()
    (x.to_sparse() @ lazy(x)).sum().backward()
    return [x.grad, (nested * 2).values(), inferred, copy.deepcopy(x), torch.tensor(on_meta.shape)]


@pytest.mark.parametrize(
    "code", [transforms, tracers, exported, traced_operators, control_flow, unusual_tensors]
)
def test_other_parts_of_torch_work_as_usual(code):
    results = []
    for listening in (nullcontext(), (listener := BackwardListener(Acceptance())).listening()):
        torch.manual_seed(0)
        with listening, warnings.catch_warnings(action="ignore"):
            results.append(code())
    listener.close()
    assert all(map(torch.equal, *results)) and not listener.report.findings
    assert "gradaudit failed" not in str(listener.report)


CASES = [p for p in sorted((ROOT / "tests/cases").rglob("*.py")) if "def build(" in p.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("path", CASES, ids=lambda path: Path(path).stem)
def test_the_cases_get_no_false_verdict(path):
    def report_of(build):
        def code():
            loss = build()[0]()
            (sum(loss.values()) if isinstance(loss, dict) else loss).backward()

        return heard(code)

    case = runpy.run_path(str(path))
    report = report_of(case["build"])
    assert (report.verdict == "consistent") == (case["EXPECT"] == "consistent"), str(report)
    if "build_fixed" in case:
        assert not errors(report_of(case["build_fixed"]))
