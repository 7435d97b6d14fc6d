import copy
from functools import partial

import pytest
import torch
from torch import nn

import gradaudit
from gradaudit.lab import toy_language_model as toy
from gradaudit.live.audit import Auditor
from tests.fixtures.training import life_term, seeded_toy, task_loss, train, watched
from tests.support import assert_clean, errors, is_marked, only_error


@pytest.fixture
def model():
    return seeded_toy()


@pytest.fixture
def optimizer(model):
    return torch.optim.AdamW(model.parameters())


def watch_training(model, optimizer, steps=8, options=None, **faults):
    with watched(model, optimizer, **options or {}) as run:
        train(model, optimizer, steps, **faults)
    return run.report


def test_a_term_that_starts_late(model, optimizer):
    report = watch_training(
        model, optimizer, extra=lambda step: life_term(model) if step >= 5 else 0
    )
    finding = only_error(report, "phantom-gradient")
    assert (finding.step, finding.count, finding.parameters) == (5, 3, ["hidden.weight"])
    term = next(entry for entry in report.ledger if entry.term == finding.term)
    assert term.values == [0, 0, 0] and list(term.parameters) == ["hidden.weight"]
    assert 4 / 256 < term.parameters["hidden.weight"] <= 16 / 256


def test_a_term_computed_before_the_model(model, optimizer):
    with watched(model, optimizer) as run:
        (life_term(model) + task_loss(model)).backward()
    assert only_error(run.report, "phantom-gradient").step == 0


def test_default_sampling_reaches_later_steps(model, optimizer, monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 20.0)

    def penalty(step):  # the graph never changes, and the term is honest and visible at first
        offset = 2.0**30 * (step >= 20)
        return ((offset + model.hidden.weight) - offset + 1).square().mean()

    report = watch_training(model, optimizer, 60, {"every": None}, extra=penalty)
    assert only_error(report, "phantom-gradient").step >= 20
    assert 2 < report.coverage.checks["audit"] < 60


def test_default_settings_audit_the_step_after_the_graph_changes(model, optimizer):
    def late(step):
        return life_term(model) if step >= 40 else 0

    report = watch_training(model, optimizer, 45, options={"every": None}, extra=late)
    assert only_error(report, "phantom-gradient").step in (40, 41)


def test_a_graph_that_always_changes_does_not_keep_earning_audits(model, optimizer, monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-9)

    def growing(step):
        return sum(model.head.bias.square().sum() for _ in range(step))

    report = watch_training(model, optimizer, 30, {"every": None}, extra=growing)
    assert report.coverage.checks["audit"] <= 2 + 3
    assert_clean(report)


def test_the_idle_counter_of_the_lab():
    model = toy.ToyLanguageModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=toy.LR)
    with watched(model, optimizer) as run:
        tokens = toy.batch()
        (toy.task_loss(model(tokens), tokens) + toy.counting_term(model, 100)).backward()
        optimizer.step()
    phantom, *idle = errors(run.report)
    assert phantom.rule == "phantom-gradient"
    assert [(f.rule, f.step, f.regions) for f in idle] == [
        ("idle-rows", 0, {"embed_tokens.weight": [((63, 64), (0, 16))]}),
        ("idle-rows", 0, {"experts.weight": [((3, 4), (0, 1), (0, 16))]}),
    ]


def test_idle_rows_under_an_honest_penalty_are_a_warning(model, optimizer):
    report = watch_training(
        model, optimizer, extra=lambda _: 0.01 * model.table.weight.square().sum()
    )
    assert [(f.rule, f.severity) for f in report.findings] == [("idle-rows", "warning")]


def test_tied_embeddings_are_no_idle_rows(model):
    model.head.weight = model.table.weight
    assert not watch_training(model, torch.optim.AdamW(model.parameters())).findings


@pytest.mark.parametrize(
    "edit",
    [
        lambda g: g[2, :3].add_(0.5),
        lambda g: g.mul_(2),
        lambda g: g.mul_(0.5),
        torch.Tensor.zero_,
        torch.Tensor.neg_,
    ],
)
def test_a_gradient_edited_through_data(model, optimizer, edit):
    def after_backward(step):
        if step == 3:
            edit(model.hidden.weight.grad.data)

    finding = only_error(
        watch_training(model, optimizer, after_backward=after_backward), "gradient-changed"
    )
    assert (finding.step, finding.count, finding.parameters) == (3, 1, ["hidden.weight"])


def test_a_gradient_edited_inside_backward(model, optimizer):
    model.head.bias.register_post_accumulate_grad_hook(lambda p: p.grad.add_(1) is None or None)
    assert only_error(watch_training(model, optimizer), "gradient-changed").parameters == [
        "head.bias"
    ]


def test_a_gradient_cleared_before_the_step(model, optimizer):
    report = watch_training(model, optimizer, after_backward=lambda _: model.norm.zero_grad())
    assert only_error(report, "gradient-changed").parameters == ["norm.weight", "norm.bias"]


def test_master_weights_that_are_never_copied_back(model):
    masters = [p.detach().clone().requires_grad_() for p in model.parameters()]

    def hand_over(_):
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad, None

    report = watch_training(model, torch.optim.AdamW(masters), after_backward=hand_over)
    assert only_error(report, "weights-changed").step == 1


def test_moments_edited_between_steps(model, optimizer):
    def edit(step):
        if step == 3:
            optimizer.state[model.head.weight]["exp_avg"].data[0, 0] += 1e-6

    finding = only_error(watch_training(model, optimizer, after_step=edit), "weights-changed")
    assert (finding.step, finding.count, finding.parameters) == (4, 1, ["head.weight"])


@pytest.mark.parametrize("before", [False, True])
def test_a_subclass_that_moves_weights_beside_its_inherited_step(model, before):
    class Nudging(torch.optim.AdamW):
        def step(self):
            model.head.weight.data[0, :2] += 1e-3 * before
            super().step()
            model.head.weight.data[0, :2] += 1e-3 * (not before)

    finding = only_error(watch_training(model, Nudging(model.parameters())), "weights-changed")
    assert (finding.step, finding.regions) == (0, {"head.weight": [((0, 1), (0, 2))]})


def test_a_missing_zero_grad(model, optimizer, monkeypatch):
    monkeypatch.setattr(optimizer, "zero_grad", lambda: None)
    finding = only_error(watch_training(model, optimizer), "gradient-changed")
    assert finding.step == 1 and ".backward()" in finding.location.source


@pytest.mark.parametrize("as_hook", [False, True])
def test_weights_edited_between_steps(model, optimizer, as_hook):
    steps = iter(range(99))

    def edit(*_):
        if next(steps) == 3:
            model.head.weight.data[5, 2:4] += 1e-3

    if as_hook:
        optimizer.register_step_post_hook(edit)
    report = watch_training(model, optimizer, **{} if as_hook else {"after_step": edit})
    finding = only_error(report, "weights-changed")
    assert (finding.step, finding.regions) == (4, {"head.weight": [((5, 6), (2, 4))]})


def test_an_intended_edit_excuses_itself_alone(model, optimizer):
    def edit(step):
        if step == 3:
            model.head.bias.data += 1
        with gradaudit.intended("weight clipping"):
            model.hidden.weight.data.clamp_(-0.1, 0.1)

    report = watch_training(model, optimizer, after_step=edit)
    assert only_error(report, "weights-changed").parameters == ["head.bias"]
    assert report.findings[-1].reason == "weight clipping"


def test_a_layer_missing_from_the_optimizer(model):
    optimizer = torch.optim.AdamW(p for n, p in model.named_parameters() if "norm" not in n)
    (finding,) = watch_training(model, optimizer).findings
    assert (finding.rule, finding.severity, finding.step) == ("never-trained", "warning", 0)
    assert finding.parameters == ["norm.weight", "norm.bias"]


def test_an_optimizer_with_stale_copies(model, optimizer):
    model.head = copy.deepcopy(model.head)
    report = watch_training(model, optimizer)
    assert only_error(report, "never-trained").parameters == ["head.weight", "head.bias"]


def test_leftover_gradients_of_another_optimizer():
    networks = nn.ModuleDict({"maker": nn.Linear(4, 4), "judge": nn.Linear(4, 1)})
    maker, judge = (torch.optim.SGD(part.parameters(), lr=0.1) for part in networks.values())
    with watched(networks, [maker, judge]) as run:
        for _ in range(3):
            networks.judge(networks.maker(torch.randn(8, 4))).square().mean().backward()
            maker.step()
            maker.zero_grad()
            networks.judge(torch.randn(8, 4)).square().mean().backward()
            judge.step()
            judge.zero_grad()
    finding = only_error(run.report, "gradient-changed")
    assert (finding.step, finding.parameters) == (0, ["judge.weight", "judge.bias"])


def test_bfloat16_norm_scales_that_never_move(model):
    model.bfloat16()
    (finding,) = watch_training(model, torch.optim.AdamW(model.parameters(), lr=1e-3)).findings
    assert (finding.rule, finding.parameters) == ("lost-update", ["norm.weight"])


def test_a_nan_gradient_on_a_step_that_is_not_audited(model, optimizer):
    def extra(step):
        return (model.head.bias * 0).abs().sum().sqrt() if step == 7 else 0

    report = watch_training(model, optimizer, options={"every": None}, extra=extra)
    assert only_error(report, "non-finite").step == 7


def test_a_number_that_comes_back(model, optimizer):
    report = watch_training(model, optimizer, extra=lambda _: 0.1 * model.head.bias.norm().item())
    assert only_error(report, "detached").parameters == ["head.bias"]


def test_a_fault_inside_compiled_code(model, optimizer):
    def term():
        return ((2.0**30 + model.hidden.weight[:4]) - 2.0**30).sum()

    compiled = torch.compile(term, backend="aot_eager")
    finding = only_error(
        watch_training(model, optimizer, 2, extra=lambda _: compiled()), "phantom-gradient"
    )
    assert "2.0**30" in finding.location.source


def test_a_term_that_compiled_code_stashes_is_unchecked(model, optimizer):
    stash = {}

    @torch.compile(backend="aot_eager")
    def term():
        stash["penalty"] = model.hidden.bias.square().sum()
        return model.hidden.bias.sum()

    report = watch_training(model, optimizer, 2, extra=lambda _: term() + stash["penalty"])
    assert report.verdict == "inconclusive" and "without returning" in report.unchecked[0]


def test_a_compiler_that_changes_the_gradient():
    def halving_backend(graph, _):
        return lambda *inputs: [y / 2 + y.detach() / 2 for y in graph(*inputs)]

    model = seeded_toy(dropout=0)
    compiled = torch.compile(model, backend=halving_backend)
    report = watch_training(compiled, torch.optim.AdamW(model.parameters()), 2)
    assert len(only_error(report, "compiler-changed").parameters) == 7


def test_ways_to_be_told(model, optimizer):
    fault, heard = {"extra": lambda _: life_term(model)}, []
    with pytest.warns(UserWarning, match="phantom-gradient") as warned:
        watch_training(model, optimizer, options={"on_finding": "warn"}, **fault)
    watch_training(model, optimizer, options={"on_finding": heard.append}, **fault)
    assert len(warned) == len(heard) == 1
    before = model.hidden.weight.clone()
    with pytest.raises(AssertionError, match="phantom-gradient"):
        watch_training(model, optimizer, options={"on_finding": "raise"}, **fault)
    assert torch.equal(model.hidden.weight, before)


def test_our_own_failure_is_an_unchecked_item(model, optimizer, monkeypatch):
    monkeypatch.setattr(Auditor, "audit_backward", lambda *_: 1 / 0)
    report = watch_training(model, optimizer)
    assert report.verdict == "inconclusive" and report.coverage.steps == 8
    assert "ZeroDivisionError" in report.unchecked[0]


def test_a_budget_is_no_reason_to_give_up(model, optimizer):
    assert_clean(watch_training(model, optimizer, options={"max_memory": "20kB"}))


def test_a_full_disk_is_unchecked(model, optimizer, full_disk):
    report = watch_training(model, optimizer)
    assert report.verdict == "inconclusive" and not report.findings
    assert "No space left" in report.unchecked[0] and "TMPDIR" in report.unchecked[0]


@pytest.mark.parametrize(
    "options",
    [{"every": 0}, {"on_finding": "rase"}, {"max_memory": "lots"}, {"path": "no/such.json"}],
)
def test_bad_options_fail_before_training(model, optimizer, options):
    with pytest.raises(gradaudit.UsageError, match=str(*options.values())):
        gradaudit.watch(model, optimizer, **options)


@pytest.mark.parametrize("model_compiled", [False, True])
def test_a_fault_in_a_compiled_loss_that_holds_no_weights(model_compiled):
    def loss_of(logits):
        return logits.square().mean() + logits.detach().abs().mean()  # cause

    model, compile = seeded_toy(dropout=0), partial(torch.compile, backend="aot_eager")
    forward, compiled_loss = compile(model) if model_compiled else model, compile(loss_of)
    with watched(model, optimizer := torch.optim.SGD(model.parameters())) as run:
        compiled_loss(forward(torch.randint(24, (4, 8))).flatten(0, 1)).backward()
        optimizer.step()
    finding = only_error(run.report, "detached")
    assert is_marked(finding) and len(finding.parameters) == 7 and not run.report.unchecked
