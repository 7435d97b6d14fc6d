"""The account of the update on ordinary steps, also for tensors larger than their fingerprints."""

import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradaudit
from tests.fixtures.devices import run_device
from tests.fixtures.loops import mse
from tests.fixtures.scripts import watch_everything
from tests.fixtures.training import nothing
from tests.fixtures.twins import assert_same_bits, assert_unchanged_and_consistent, trained
from tests.support import is_marked, only_error

pytestmark = pytest.mark.usefixtures("repeatable")
AT = 14


@pytest.fixture(autouse=True, params=["read at once", "read later"])
def _only_first_steps_are_audited(request, monkeypatch):
    monkeypatch.setattr("gradaudit.watching.scheduler.AUDIT_TIME_SHARE", 1e-12)
    if request.param == "read later":
        monkeypatch.setattr("gradaudit.numerics.readings.reads_are_free", lambda _: False)


def wide(dtype=torch.float32):
    layers = nn.Linear(8, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 4)
    return nn.Sequential(*layers).to(dtype)


def looping(before_step=nothing, after_step=nothing, every_step=nothing):
    def loop(model):
        optimizer, dtype = torch.optim.Adam(model.parameters(), lr=0.02), model[0].weight.dtype
        for step in range(AT + 4):
            optimizer.zero_grad()
            model(torch.randn(1 + step % 3, 8, dtype=dtype)).float().square().mean().backward()
            every_step(model)
            step == AT and before_step(model)
            optimizer.step()
            step == AT and after_step(model, optimizer)

    return loop


def by_norm(model):
    norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
    for parameter in model.parameters():
        parameter.grad.mul_((0.01 / norm).clamp(max=1))


def by_value(model):
    for parameter in model.parameters():
        parameter.grad.data.clamp_(-1e-3, 1e-3)


def by_value_anew(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad.clip(-1e-3, 1e-3)


def scaled_and_cut(model):
    for parameter in model.parameters():
        parameter.grad /= 3
        parameter.grad.clamp_(-1e-3, 1e-3)


CLIPPINGS = {
    "none": nothing,
    "torch's by norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "torch's by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-3),
    "torch's for each layer": lambda model: [
        nn.utils.clip_grad_norm_(p, 0.01) for p in model.parameters()
    ],
    "by norm": by_norm,
    "by value": by_value,
    "by value, anew": by_value_anew,
    "scaled and cut": scaled_and_cut,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CLIPPINGS)
def test_clipping_is_honest(name, dtype):
    loop = looping(every_step=CLIPPINGS[name])
    report = assert_unchanged_and_consistent(loop, "watch", lambda: wide(dtype))
    assert report.coverage.checks["gradient-changed"] == AT + 4


def flip_a_row(model):
    model[2].weight.grad.data[5].neg_()  # cause


@pytest.mark.parametrize("action", ["watch", "skip"])
@pytest.mark.parametrize("name", CLIPPINGS)
def test_one_flipped_row_on_one_step(name, action):
    _, report = trained(looping(flip_a_row, every_step=CLIPPINGS[name]), action, wide)
    finding = only_error(report, "gradient-changed")
    assert (finding.step, finding.count) == (AT, 1) and is_marked(finding)
    assert [refusal.step for refusal in report.refused] == [AT] * (action == "skip")
    if "cut" not in name and "by value" not in name:
        assert finding.regions == {"2.weight": [((5, 6), (0, 96))]}


@pytest.mark.default_device_is_the_host
def test_edits_through_numpy():
    def edit(tensor):
        tensor.detach().numpy()[7, 3] *= -1

    gradient = looping(before_step=lambda model: edit(model[2].weight.grad))
    weight = looping(after_step=lambda model, _: edit(model[2].weight))
    assert only_error(trained(gradient, "watch", wide)[1], "gradient-changed").step == AT
    assert only_error(trained(weight, "watch", wide)[1], "weights-changed").step == AT + 1


class Balancer(nn.Linear):
    def forward(self, model):
        flip_a_row(model)


def in_a_thread(model):
    thread = threading.Thread(target=flip_a_row, args=[model])
    thread.start()
    thread.join()


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("where", ["a module", "a thread"])
def test_an_edit_where_no_call_is_seen(where, micro_batches):
    def loop(model):
        optimizer, balancer = torch.optim.SGD(model.parameters(), lr=0.02), Balancer(1, 1)
        for step in range(AT + 2):
            optimizer.zero_grad()
            for part in range(micro_batches):
                model(torch.randn(3, 8)).square().mean().backward()
                if (step, part) == (AT, 0):
                    (balancer if where == "a module" else in_a_thread)(model)
            optimizer.step()

    report = trained(loop, "skip", wide)[1]
    assert only_error(report, "gradient-changed").step == AT
    assert [refusal.step for refusal in report.refused] == [AT]


def test_an_edit_of_the_optimizers_state():
    loop = looping(
        after_step=lambda model, optimizer: (
            optimizer.state[model[2].weight]["exp_avg"].data[3].zero_()
        )
    )
    assert only_error(trained(loop, "watch", wide)[1], "weights-changed").step == AT + 1


def test_an_intended_edit_on_every_step_hides_no_other():
    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(AT + 2):
            optimizer.zero_grad()
            mse(model).backward()
            optimizer.step()
            if step == AT:
                model[2].weight.data[0] += 1  # cause
            with gradaudit.intended("weight clipping"):
                model[2].weight.data.clamp_(-0.05, 0.05)

    finding = only_error(trained(loop, "watch", wide)[1], "weights-changed")
    assert (finding.step, finding.count) == (AT + 1, 1) and is_marked(finding)


def test_clipping_by_hand_before_a_scaler_has_unscaled():
    def scaled(edit):
        def loop(model):
            optimizer = torch.optim.Adam(model.parameters())
            scaler = torch.amp.GradScaler(run_device())
            for step in range(6):
                optimizer.zero_grad()
                scaler.scale(mse(model)).backward()
                edit(model, step)
                scaler.step(optimizer)
                scaler.update()

        return loop

    def by_tokens(model, step):
        for parameter in model.parameters():
            parameter.grad /= 1000 + 37 * step

    report = trained(scaled(lambda model, _: by_norm(model)), "watch", wide)[1]
    assert [finding.rule for finding in report.findings] == ["misplaced-clip"], str(report)
    assert_unchanged_and_consistent(scaled(by_tokens), "watch", wide)


def with_batch_norm():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))


def overflowing(leaves_out=False):
    def loop(model):
        optimizer, scaler = (
            torch.optim.Adam(model.parameters()),
            torch.amp.GradScaler(run_device(), 64.0),
        )
        for step in range(AT + 3):
            inputs = torch.randn(8, 8) * (1e6 if step == AT else 1)
            if step == AT and leaves_out:
                continue
            with torch.autocast(run_device(), torch.float16):
                loss = model(inputs).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update(64.0)

    return loop


def test_statistics_that_a_skipped_step_leaves_nan():
    finding = only_error(trained(overflowing(), "watch", with_batch_norm)[1], "non-finite")
    assert finding.step == AT and "1.running_mean" in finding.evidence
    model, _ = trained(overflowing(), "skip", with_batch_norm)
    assert_same_bits(model, trained(overflowing(leaves_out=True), None, with_batch_norm)[0])


def diverged():
    model = with_batch_norm()
    model(torch.full((8, 8), torch.nan))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_model_that_diverged_earlier_is_not_held_against_the_next(is_dropped):
    earlier = [diverged(), diverged()]  # as in a notebook's earlier cells
    with watch_everything(action="skip") as run:
        model = with_batch_norm()
        for step in range(8):
            if is_dropped and step == 4:
                del earlier[0]
                gc.collect()
            model.zero_grad()
            mse(model).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
    assert not run.report.findings and not run.report.refused, str(run.report)


def test_a_guard_refuses_once_for_a_nan_that_it_cannot_take_back():
    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(8):
            optimizer.zero_grad()
            mse(model).backward()
            optimizer.step()
            if step == 3:
                model[1].running_mean = torch.full((16,), torch.nan)
                model[1].num_batches_tracked = model[1].num_batches_tracked.int()  # another form

    report = trained(loop, "skip", with_batch_norm)[1]
    assert [refusal.step for refusal in report.refused] == [4], str(report)


def with_masters(micro_batches=1, scale=1.0, fault=None, adds_to_masters=False):
    def loop(model):
        masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
        optimizer, pairs = (
            torch.optim.AdamW(masters, lr=0.01),
            list(zip(masters, model.parameters(), strict=True)),
        )

        def hand_over():
            for master, weight in pairs:
                earlier = 0 if master.grad is None else master.grad
                master.grad, weight.grad = earlier + weight.grad.float() / scale, None

        for step in range(AT + 3):
            optimizer.zero_grad()
            for n in range(micro_batches):
                outputs = model(torch.randn(8, 8).bfloat16()).float()
                (scale * F.mse_loss(outputs, torch.randn(8, 4))).backward()
                if adds_to_masters or n == micro_batches - 1:
                    hand_over()
            if (step, fault) == (AT, "gradient"):
                masters[2].grad.neg_()
            nn.utils.clip_grad_norm_(masters, 0.1)
            optimizer.step()
            for master, weight in pairs[(step >= AT and fault == "copy") * 3 :]:
                weight.data.copy_(master)

    return loop


@pytest.mark.parametrize("action", ["watch", "stop"])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 1024.0}, {"micro_batches": 3}, {"micro_batches": 3, "adds_to_masters": True}],
    ids=str,
)
def test_honest_master_weights(options, action):
    loop = with_masters(**options)
    report = assert_unchanged_and_consistent(loop, action, lambda: wide(torch.bfloat16))
    assert report.coverage.checks["gradient-changed"] >= AT and "trusted" not in str(report)


@pytest.mark.parametrize(
    ("fault", "rule", "step"),
    [("gradient", "gradient-changed", AT), ("copy", "weights-changed", AT + 1)],
)
def test_a_fault_on_the_way_to_the_masters_or_back(fault, rule, step):
    _, report = trained(with_masters(fault=fault), "watch", lambda: wide(torch.bfloat16))
    assert only_error(report, rule).step == step


def test_the_summary_says_how_much_time_gradaudit_took():
    report = trained(looping(), "watch", wide)[1]
    assert 0 < report.run.own_seconds <= report.run.seconds
    assert "gradaudit took " in str(report)
