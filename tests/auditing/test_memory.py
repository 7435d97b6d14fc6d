"""An audit with too little memory, or too little disk."""

import gc
import weakref

import pytest
import torch

import gradaudit
from gradaudit.tape.memory import spare
from gradaudit.tape.memory.spill import DiskFullError, SpillFile
from gradaudit.tape.record import listeners
from tests.fixtures.training import life_term, seeded_toy, task_loss
from tests.support import assert_clean, culprits


@pytest.fixture
def writes(monkeypatch):
    """The sizes of what is written to disk."""
    sizes, write = [], SpillFile.write
    monkeypatch.setattr(SpillFile, "write", lambda f, t: sizes.append(t.nbytes) or write(f, t))
    return sizes


@pytest.mark.parametrize("has_term", [False, True])
def test_a_budget_changes_nothing_in_the_report(has_term, writes, monkeypatch):
    monkeypatch.setattr("gradaudit.tape.memory.budget.SMALLEST_SPILLED_BYTES", 1)
    model = seeded_toy()

    def loss_fn():
        return task_loss(model) + (life_term(model) if has_term else 0)

    roomy, tight = (gradaudit.audit(loss_fn, model, max_memory=size) for size in (None, "20kB"))
    assert writes and str(tight) == str(roomy) and not tight.unchecked
    assert culprits(tight) == ({"hidden.weight"} if has_term else set())


@pytest.mark.parametrize("has_term", [False, True])
def test_what_the_user_drops_after_an_audit_is_freed_without_a_collection(has_term):
    model = seeded_toy()
    task_loss(model).backward()
    weight, gradient = (
        weakref.ref(tensor.untyped_storage())
        for tensor in (model.hidden.weight, model.hidden.weight.grad)
    )
    gc.disable()
    try:
        gradaudit.audit(lambda m=model: task_loss(m) + (life_term(m) if has_term else 0), model)
        assert gradient() is not None
        model.zero_grad()
        assert gradient() is None
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("size", ["plenty", "-1GB", 0, True])
def test_a_budget_must_be_a_size(size):
    model = seeded_toy()
    with pytest.raises(gradaudit.UsageError, match="max_memory"):
        gradaudit.audit(lambda: task_loss(model), model, max_memory=size)


@pytest.mark.parametrize("share", [0.0, 0.05, 0.3, 0.6, 0.9, 0.99])
def test_whenever_the_disk_fills_it_is_unchecked_and_the_model_is_as_it_was(
    share, everything_spilled, writes, monkeypatch
):
    model = torch.nn.Sequential(seeded_toy(), torch.nn.BatchNorm1d(8))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_clean(gradaudit.audit(lambda: task_loss(model), model))
    room, write = int(share * len(writes)), SpillFile.write
    writes.clear()

    def write_until_full(file, data):
        if len(writes) >= room:
            raise DiskFullError("No space left on device")
        return write(file, data)

    monkeypatch.setattr(SpillFile, "write", write_until_full)
    report = gradaudit.audit(lambda: task_loss(model), model)
    assert report.verdict == "inconclusive" and not report.findings
    assert "No space left" in report.unchecked[0]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_an_analysis_that_would_not_fit_is_not_begun(monkeypatch):
    monkeypatch.setattr(spare, "free_memory", lambda device: 2**20)
    w = torch.ones(2**19, device="cpu", requires_grad=True)
    report = gradaudit.audit(lambda: w.square().sum(), [w])
    assert report.verdict == "inconclusive" and "too little memory" in report.unchecked[0]


def test_a_forward_that_goes_on_and_on_is_cut_off(monkeypatch):
    monkeypatch.setattr("gradaudit.tape.memory.budget.LEAST_FOR_RECORDS", 0)
    w = torch.ones(3, requires_grad=True)
    report = gradaudit.audit(lambda: sum(w.sum() for _ in range(100)), [w], max_memory="100kB")
    assert report.verdict == "inconclusive" and "so many operations" in report.unchecked[0]


def test_we_make_way_for_an_operator_that_runs_out_of_memory(writes, monkeypatch):
    def call(func, *args, original=listeners.call_interruptibly, **kwargs):
        if "cos" in func.__name__ and not writes:
            raise torch.OutOfMemoryError
        return original(func, *args, **kwargs)

    monkeypatch.setattr(listeners, "call_interruptibly", call)
    model = torch.nn.Linear(64, 64, device="cpu")
    with gradaudit.watch(model, optimizer := torch.optim.SGD(model.parameters())) as run:
        model(torch.ones(64, 64, device="cpu")).sin().cos().sum().backward()
        optimizer.step()
    assert writes
    assert_clean(run.report)
