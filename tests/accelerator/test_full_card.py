"""On a card that a job nearly fills, the verdicts are those with room, and the job survives."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradaudit
from gradaudit.tape.memory import spare
from tests.fixtures import full_card
from tests.fixtures.full_card import JOBS, Job, card_of, peak_of

pytestmark = [pytest.mark.accelerator("cuda"), pytest.mark.needs_room]
slow = pytest.mark.slow
FAULTS = {
    "zero-loss term": (full_card.with_zero_loss_term, "phantom-gradient"),
    "detach": (full_card.with_detached_logits, "detached"),
    "wrong backward": (full_card.with_wrong_backward, "wrong-backward"),
    "erased logits": (full_card.with_erased_logits, "phantom-gradient"),
}
RECIPES = [
    pytest.param({}, id="float32"),
    pytest.param({"rank": 4}, id="LoRA", marks=slow),
    pytest.param({"autocast": torch.bfloat16}, id="bfloat16", marks=slow),
    pytest.param({"rank": 4, "autocast": torch.bfloat16}, id="LoRA in bfloat16", marks=slow),
]


def report_on_a_card(job, ratio, entry_point=gradaudit.watch):
    """Train on a card of this many times the job's own peak, and require the same weights."""
    (plain, _), peak = peak_of(replace(job, resets_peak=False).train)
    with card_of(ratio * peak):
        weights, report = job.train(entry_point)
    assert all(map(torch.equal, weights, plain))
    return report


def findings(report):
    assert not report.unchecked, str(report)
    return [(f.rule, f.severity, f.location, f.parameters) for f in report.findings]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", JOBS)
def test_a_guard_trains_an_honest_job_on_a_card_a_quarter_above_its_peak(kind, recipe):
    report = report_on_a_card(replace(JOBS[kind], **recipe), 1.25, gradaudit.guard)
    assert report.verdict == "consistent", str(report)


@pytest.mark.parametrize("kind", JOBS)
def test_a_loop_that_resets_its_peak_finishes_on_a_card_that_it_fills(kind):
    job = JOBS[kind]
    job = replace(job, lengths=job.lengths * 2, resets_peak=True)
    assert report_on_a_card(job, 1.08).verdict == "consistent"


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_watch_finds_what_it_finds_with_room(fault, recipe):
    loss, rule = FAULTS[fault]
    job = Job(loss=loss, lengths=(128,), **recipe)
    with_room = findings(job.train(gradaudit.watch)[1])
    assert with_room[0][0] == rule
    assert findings(report_on_a_card(job, 1.25)) == with_room


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "loss",
    [
        full_card.with_right_backward,
        full_card.with_detached_logits,
        *(pytest.param(FAULTS[name][0], marks=slow) for name in FAULTS if name != "detach"),
    ],
)
def test_an_audit_finds_what_it_finds_with_room(loss, recipe):
    job = Job(loss=loss, lengths=(128,), **recipe)
    with_room = findings(job.audit())
    assert bool(with_room) == (loss is not full_card.with_right_backward)
    _, peak = peak_of(job.backward_once)
    with card_of(1.25 * peak):
        assert findings(job.audit()) == with_room


def test_a_guard_drops_the_term_from_a_full_card():
    job = Job(loss=full_card.with_zero_loss_term)
    honest, _ = Job().train()
    with card_of(1.25 * peak_of(job.train)[1]):
        weights, report = job.train(gradaudit.guard, action="drop")
    assert all(map(torch.equal, weights, honest))
    assert "phantom-gradient" in [finding.rule for finding in report.findings]


@pytest.mark.parametrize("resets_peak", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize(
    "schedule",
    [
        {"lengths": (4, 1024)},  # an audited step
        {"lengths": (4, 4, 4, 1024)},  # one that keeps copies, and is not recorded
        {"lengths": (4, 4), "evaluated": 1024},
        {"lengths": (4, 4, 4, 4), "evaluated": 1024},
    ],
    ids=str,
)
def test_copies_give_way_to_a_much_longer_batch(schedule, resets_peak):
    job = Job(resets_peak=resets_peak, **schedule)
    assert not report_on_a_card(job, 1.005).findings


def with_logged_entropy_and_dropout(model, tokens):
    torch.special.entr(model(tokens).softmax(-1)).sum().item()
    dropped = torch.nn.functional.dropout(model(tokens), 0.1)
    return dropped.logsumexp(-1).mean()


def with_a_checkpoint(model, tokens):
    return checkpoint(full_card.cross_entropy, model, tokens, use_reentrant=False)


@pytest.mark.parametrize(
    "loss", [full_card.with_logged_entropy, with_logged_entropy_and_dropout, with_a_checkpoint]
)
def test_a_tape_does_not_keep_alive_what_the_job_has_dropped(loss):
    assert report_on_a_card(Job(loss=loss), 1.08).verdict == "consistent"


def test_the_last_steps_logits_are_not_kept_for_having_been_read():
    def train(entry_point):
        model = Job().model()
        optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(256)
        with entry_point(model, optimizer) as watch:
            for _ in range(2):
                logits = model(tokens)
                torch.nn.functional.cross_entropy(logits, tokens).backward()
                optimizer.step()
                optimizer.zero_grad()
                logits.argmax(-1)
        return watch

    _, peak = peak_of(lambda: train(lambda *_: torch.enable_grad()))
    with card_of(1.08 * peak):
        assert train(gradaudit.watch).report.verdict == "consistent"


@pytest.mark.filterwarnings("ignore:gradaudit. the guard applied no step")
def test_a_skipped_step_of_an_optimizer_with_its_own_rule_needs_no_second_model():
    class Decay(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.mul_(0.9).sub_(weight.grad)

    def step(entry_point):
        job = replace(JOBS["optimizer state"], loss=full_card.with_detached_logits)
        model = job.model()
        optimizer = Decay(model.parameters(), {})
        with entry_point(model, optimizer, action="skip", on_finding=lambda _: None):
            job.loss_of(model, 8).backward()
            optimizer.step()
        return [(weight.detach().cpu(), weight.grad.cpu()) for weight in model.parameters()]

    before = [weight.detach().cpu() for weight in JOBS["optimizer state"].model().parameters()]
    plain, peak = peak_of(lambda: step(lambda *_, **__: torch.enable_grad()))
    with card_of(1.25 * peak):
        skipped = step(gradaudit.guard)
    for old, (_, gradient), (new, kept) in zip(before, plain, skipped, strict=True):
        assert torch.equal(new, old) and torch.equal(kept, gradient)


def test_without_room_on_the_host_either_the_result_is_inconclusive(monkeypatch):
    monkeypatch.setattr(spare, "free_physical_memory", lambda: 2**24)
    report = report_on_a_card(Job(lengths=(2048,)), 1.25)
    assert report.verdict == "inconclusive" and not report.findings
    assert "too little memory" in report.unchecked[0]


def test_the_peak_statistics_are_never_reset():
    module = torch.get_device_module()
    with card_of(2**23):
        torch.empty(2**23 - 1024, dtype=torch.uint8)
        peak = module.max_memory_allocated()
        Job(lengths=(8,)).train(gradaudit.watch)
        assert module.max_memory_allocated() >= peak


@slow
@pytest.mark.default_device_is_the_host
@pytest.mark.parametrize("has_term", [False, True])
@pytest.mark.parametrize("recipe", [{}, {"bf16": True, "lora": True}], ids=["full", "LoRA"])
def test_the_trainer_on_a_full_card(recipe, has_term, tmp_path):
    from tests.fixtures.full_card_trainer import train

    (plain, _), peak = peak_of(lambda: train(tmp_path, has_term, **recipe))
    options = {} if has_term else {"guard": "stop"}
    with card_of(1.25 * peak):
        weights, report = train(tmp_path, has_term, options, **recipe)
    assert all(map(torch.equal, weights, plain))
    assert [rule for rule, *_ in findings(report)] == ["phantom-gradient"] * has_term
