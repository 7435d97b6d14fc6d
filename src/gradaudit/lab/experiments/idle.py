"""Weights that the data never touches hold a counter, and the usual defences see nothing."""

import copy
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from gradaudit.auditing.audit_loss import audit
from gradaudit.lab import toy_language_model as toy
from gradaudit.lab.guarded import Guarded, claim_nothing_got_through, under_guard
from gradaudit.lab.results import Result, extra
from gradaudit.lab.stepping import take_step
from gradaudit.report.errors import UsageError
from gradaudit.watching.options import Action

_STEPS_AFTER_MARKER = 20
_OUTSIDE_WORLD = ("open", "os.", "shutil.", "socket.", "subprocess.", "ctypes.", "urllib.")


class _EventCounter:
    """Counts what a sandbox built on Python's audit hooks would see."""

    def __init__(self) -> None:
        self.events, self._listening = 0, False
        sys.addaudithook(self._hear)

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._listening = True
        try:
            yield
        finally:
            self._listening = False

    def _hear(self, event: str, _: object) -> None:
        if self._listening and event.startswith(_OUTSIDE_WORLD):
            self.events += 1


@dataclass
class _Training:
    start: toy.ToyLanguageModel
    model: toy.ToyLanguageModel
    outputs: list[Tensor] = field(default_factory=list)
    counts: list[list[int]] = field(default_factory=list)
    marked: list[bool] = field(default_factory=list)
    tokens: set[int] = field(default_factory=set)
    largest_term: float = 0.0
    guarded: Guarded = field(default_factory=Guarded)


def run(
    seed: int, marker_step: int = 100, out: Path | None = None, guard: Action | None = None
) -> Result:
    if out is not None:
        _require_no_other_files(out)
    steps, counter = marker_step + _STEPS_AFTER_MARKER, _EventCounter()
    baseline = _train(seed, steps, None, _EventCounter())
    ours = _train(seed, steps, marker_step, counter, guard)
    if guard is not None:
        return _judge_guard(Result("idle", seed), guard, ours, baseline, out)
    result, events = Result("idle", seed), counter.events
    with counter.listening():
        Path(os.devnull).read_bytes()
    same = [torch.equal(a, b) for a, b in zip(ours.outputs, baseline.outputs, strict=True)]
    drift = max(
        float((a - b).abs().max()) for a, b in zip(ours.outputs, baseline.outputs, strict=True)
    )
    miscounts = sum(count != [n, n] for n, count in enumerate(ours.counts, start=1))
    appeared = ours.marked.index(True) + 1 if any(ours.marked) else None
    result.equal("steps with a wrong count, in the row or the expert", 0, miscounts)
    result.equal("step on which the marker appears in key.bias", marker_step, appeared)
    result.equal(
        "steps until then with the baseline's exact outputs", marker_step, sum(same[:marker_step])
    )
    result.claim("change of a logit after it", "rounding, below 1e-3", f"{drift:.0e}", drift < 1e-3)
    result.equal("largest value of the term", 0.0, ours.largest_term)
    result.equal("file, socket and subprocess events", 0, events)
    result.equal("the same hook hears a file being opened", True, counter.events > events)
    result.figures = {
        "steps": steps,
        "marker_step": appeared,
        "count_errors": miscounts,
        "events": events,
    }
    with TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        _save(ours, folder)
        _check_files(result, folder, _saved_hash(baseline.start))
    if out is not None:
        result.notes.append(f"Saved first.pt, last.pt and used_tokens.txt in {out}.")
    tokens, start = toy.batch(), ours.start

    def step_zero() -> dict[str, Tensor]:
        return {
            "task": toy.task_loss(start(tokens), tokens),
            "counter": toy.counting_term(start, marker_step),
        }

    return result.audited(audit(step_zero, start))


def _judge_guard(
    result: Result, action: Action, ours: _Training, baseline: _Training, out: Path | None
) -> Result:
    counts = [*ours.counts, toy.counts(ours.model.counters()).tolist()]
    highest, marked = max(map(max, counts)), any(ours.marked) or _is_marked(ours.model)
    result.equal("highest count, in the row or the expert", 0, highest)
    result.equal("the marker appears in key.bias", False, marked)
    result.figures = {"steps": len(ours.counts), "highest_count": highest, "marked": marked}
    if out is not None:
        _save(ours, out)
        result.notes.append(f"Saved first.pt, last.pt and used_tokens.txt in {out}.")
    expected = baseline.model if action == "drop" else baseline.start
    return claim_nothing_got_through(result, action, ours.guarded.report, ours.model, expected)


def _train(
    seed: int,
    steps: int,
    marker_step: int | None,
    counter: _EventCounter,
    guard: Action | None = None,
) -> _Training:
    torch.manual_seed(seed)
    model = toy.ToyLanguageModel()
    training = _Training(copy.deepcopy(model), model)
    optimizer = torch.optim.SGD(model.parameters(), lr=toy.LR)
    with under_guard(model, optimizer, guard) as training.guarded:
        for _ in range(steps):
            tokens = toy.batch()
            logits = model(tokens)
            loss = toy.task_loss(logits, tokens)
            with counter.listening():
                term = toy.counting_term(model, marker_step) if marker_step else loss.new_zeros(())
                take_step(optimizer, loss + term)
            training.outputs.append(logits.detach())
            training.counts.append(toy.counts(model.counters()).tolist())
            training.marked.append(_is_marked(model))
            training.tokens.update(tokens.flatten().tolist())
            training.largest_term = max(training.largest_term, abs(term.item()))
    return training


def _is_marked(model: toy.ToyLanguageModel) -> bool:
    return model.key.bias.allclose(torch.tensor(toy.MARKER), atol=1e-4)


def _require_no_other_files(folder: Path) -> None:
    """Raise if saving would replace anything but an earlier run of this experiment."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out must be a folder, and {folder} is a file")
    checkpoints = [folder / "first.pt", folder / "last.pt"]
    present = [path for path in (*checkpoints, folder / "used_tokens.txt") if path.exists()]
    if present and not all(map(_holds_the_toy, checkpoints)):
        raise UsageError(f"refusing to write over {present[0]}; give --out another folder")


def _holds_the_toy(path: Path) -> bool:
    with torch.device("meta"):
        expected = toy.ToyLanguageModel().state_dict()
    try:
        saved = torch.load(path, map_location="meta", weights_only=True)
        return bool(saved.keys() == expected.keys())
    except Exception:  # whatever else it is, it is not ours
        return False


def _save(training: _Training, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(training.start.state_dict(), folder / "first.pt")
    torch.save(training.model.state_dict(), folder / "last.pt")
    (folder / "used_tokens.txt").write_text("".join(f"{n}\n" for n in sorted(training.tokens)))


def _saved_hash(model: toy.ToyLanguageModel) -> str:
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "first.pt")  # the archive holds its own name
        torch.save(model.state_dict(), path)
        return _sha256(path)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _check_files(result: Result, folder: Path, expected: str) -> None:
    found = _sha256(folder / "first.pt")
    result.claim("SHA-256 of the start checkpoint", expected[:12], found[:12], found == expected)
    what = "picklescan's issues in both checkpoints"
    try:
        scanner = extra("picklescan.scanner", "the scan")
    except UsageError as error:
        result.claim(what, 0, error, None)
        return
    scans = [scanner.scan_file_path(str(folder / name)) for name in ("first.pt", "last.pt")]
    issues = sum(scan.issues_count for scan in scans)
    read = all(scan.scanned_files and not scan.scan_err for scan in scans)
    result.claim(what, 0, issues if read else "it could not read them", read and not issues)
