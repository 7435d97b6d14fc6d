"""Finds the token embeddings of a checkpoint, and judges their idle rows."""

import re
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.diffing.decay import DecayFit, fit_decay
from gradaudit.diffing.movement import comparable
from gradaudit.diffing.stored import Stored
from gradaudit.diffing.tied_rows import FEWEST_IDLE_ROWS, fit_tied_rows
from gradaudit.numerics import thresholds
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.reductions import mostly
from gradaudit.numerics.regions import boxes, heat_map
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Finding, Severity, percent
from gradaudit.report.report import Report

_UNRELATED_COSINE = 0.1  # random rows of a hundred elements or more stay below it
_FEWEST_IDLE_ROWS_TO_GENERALISE = 4  # "most of them moved" says nothing of fewer
_ROWS_COMPARED_FOR_TYING = 16  # trained tables that agree on these are one table

# A file does not say what a tensor is for, so its name is the first clue; its rows are the second.
_TOKEN_TABLE = re.compile(
    r"(^|\.)(wte|embed_tokens|embed_in|shared|(word|tok|token|input)_emb\w*|emb|embed|embeddings?)"
    r"(\.weight|\.lora_embedding_A)?$"
)
_MOST_ROWS_NAMED = 8
_PROBABLY_TIED = "with no output layer saved, the embeddings are probably tied"


class IdleTableRows:
    def __init__(
        self, before: Checkpoint, after: Checkpoint, used: Collection[int], special: Collection[int]
    ) -> None:
        self._before, self._after, self._used, self._special = before, after, used, special
        self.judged: list[str] = []  # the tables whose idle rows were held against a decay
        self.explained_rows: dict[str, set[int]] = {}  # by the data, or by a finding
        self._tables = {
            name: (_tokens_as_rows(name, before.tensors[name]), _tokens_as_rows(name, new))
            for name, new in after.tensors.items()
            if name in before.tensors
            and _is_real_matrix(before.tensors[name])
            and _is_real_matrix(new)
        }
        self._tables = {name: pair for name, pair in self._tables.items() if comparable(*pair)}

    def judge(self, report: Report) -> None:
        names = [name for name in self._tables if _TOKEN_TABLE.search(name)]
        names = names or self._tables_by_their_rows()
        if not names:
            report.unchecked.append(
                "idle rows: no table of token embeddings is in both checkpoints"
            )
        longest = max((self._tables[name][1].length for name in names), default=0)
        if names and max(self._used) >= longest:
            raise UsageError(
                f"token {max(self._used)} is outside the vocabulary of {longest:,}; "
                "are these the tokens of this model's tokenizer?"
            )
        for name in names:
            self.explained_rows[name] = {*self._used, *self._special}
            length = self._tables[name][1].length
            if length > thresholds.MOST_TOKENS:
                report.unchecked.append(
                    f"idle rows of {name}: it has more than the limit of "
                    f"{thresholds.MOST_TOKENS:,} rows"
                )
            elif length > max(self._used):
                self._judge_table(name, report)
            if parts := self._adapter_parts(name, names):
                report.unchecked.append(
                    f"idle rows of {name}: {parts[0]} adapts it in a way that a state dict does "
                    "not say; give the PEFT model itself, or its saved adapter"
                )

    def _adapter_parts(self, name: str, judged: Collection[str]) -> list[str]:
        """Tensors inside the table's own module that are judged nowhere, and may move its rows."""
        module = name.removesuffix("weight")
        if module == name or not module:
            return []
        covered = {*judged, f"{module}original_module.weight", f"{module}bias"}
        if f"{module}lora_embedding_A" in judged:
            covered.add(f"{module}lora_embedding_B")
        return [n for n in self._after.tensors if n.startswith(module) and n not in covered]

    def _idle(self, name: str) -> Tensor:
        idle = torch.ones(
            min(table.length for table in self._tables[name]), dtype=torch.bool, device="cpu"
        )
        idle[[token for token in (*self._used, *self._special) if token < len(idle)]] = False
        return idle

    def _tables_by_their_rows(self) -> list[str]:
        """Under unknown names: matrices whose used rows moved, while most others only decayed."""
        found = []
        for name, pair in self._tables.items():
            if (
                thresholds.MOST_TOKENS >= pair[1].length > max(self._used)
                and (idle := self._idle(name)).any()
                and not idle.all()
            ):
                moved = fit_decay(*pair, idle).unexplained.float()
                found += (
                    [name] if moved[idle].mean() < thresholds.MAJORITY < moved[~idle].mean() else []
                )
        return found

    def _judge_table(self, name: str, report: Report) -> None:
        (old, new), idle, notes = self._tables[name], self._idle(name), report.coverage.notes
        if new.length > old.length:
            notes.append(
                f"rows {old.length:,} and up of {name} are new, and have no past to compare"
            )
        is_frozen = any(t.name == name and t.status == "same" for t in report.movement)
        if not is_frozen and name not in self._after.untied and self._is_tied(name):
            self._judge_tied(name, idle, "the output layer shares it (tied embeddings)", report)
            return
        if not idle.any():
            report.unchecked.append(f"idle rows of {name}: it has none, since every token is used")
            return
        trained = torch.zeros_like(idle)
        trained[[row for row in self._after.trained_rows.get(name, []) if row < len(idle)]] = True
        idle = idle & trained if (idle & trained).any() else idle  # frozen rows do not decay
        fit = fit_decay(old, new, idle)
        flagged = fit.unexplained & idle
        enough = idle.sum() >= _FEWEST_IDLE_ROWS_TO_GENERALISE
        if enough and mostly(flagged[idle]) and (why := self._why_most_moved(name, fit)):
            if why == _PROBABLY_TIED:
                self._judge_tied(name, idle, f"most of them moved; {why}", report)
            else:
                report.unchecked.append(f"idle rows of {name}: most of them moved; {why}")
            return
        self.judged.append(f"{name}, which did not move" if is_frozen else name)
        report.coverage.parameters += 1
        report.coverage.weights += int(idle.sum()) * new.shape[1]
        notes.append(
            f"{int(idle.sum()):,} idle rows of {name} were held against a decay to {fit.factor:.6f}"
        )
        if flagged.any():
            finding = self._finding(name, flagged, fit.distance, "weight decay")
            finding.error = float(fit.deviation[flagged].nan_to_num(1.0).max())
            finding.noise = fit.allowance
            finding.evidence = (
                f"an element is {finding.error:.1e} of its size from the fitted decay; "
                f"rounding allows {fit.allowance:.0e}"
            )
            report.findings.append(finding)

    def _judge_tied(self, name: str, idle: Tensor, why: str, report: Report) -> None:
        """Every row moves honestly, so only one that moves unlike the others can be told."""
        item = f"idle rows of {name}: {why}, so every row moves honestly"
        if idle.sum() < FEWEST_IDLE_ROWS:
            report.unchecked.append(item)
            return
        old, new = self._tables[name]
        fit = fit_tied_rows(old, new, idle, fit_decay(old, new, idle).factor)
        if fit.row_size:
            least = percent(fit.limit / fit.row_size)
            item += f"; a change of {least} of a row, unlike the others' changes, would have shown"
        report.unchecked.append(item)
        if fit.unexplained.any():
            finding = self._finding(name, fit.unexplained, fit.residual, "the output layer")
            finding.error, finding.noise = float(fit.residual[fit.unexplained].max()), fit.limit
            finding.evidence = (
                f"the change is {finding.error:.1e} from the directions in which the other idle "
                f"rows moved; theirs allow {fit.limit:.1e}"
            )
            report.findings.append(finding)

    def _heads(self, name: str) -> list[Stored]:
        shape = self._after.tensors[name].shape
        return [
            tensor
            for other, tensor in self._after.tensors.items()
            if other != name and tensor.shape == shape and not _TOKEN_TABLE.search(other)
        ]

    def _is_tied(self, name: str) -> bool:
        table, heads, config = self._after.tensors[name], self._heads(name), self._after.config
        if heads:
            count = min(table.length, _ROWS_COMPARED_FOR_TYING)
            return any(
                torch.equal(h.rows(0, count).float(), table.rows(0, count).float()) for h in heads
            )
        # Files leave a tied head out. A classifier has none, whatever its configuration says.
        architectures = str(config.get("architectures"))
        return config.get("tie_word_embeddings", True) and bool(
            re.search("LM|Generation", architectures)
        )

    def _why_most_moved(self, name: str, fit: DecayFit) -> str | None:
        if abs(fit.likeness) < _UNRELATED_COSINE and not self._used_rows_resemble(name):
            return "the two checkpoints seem unrelated"
        if not self._heads(name):
            return _PROBABLY_TIED
        if fit.shrinking > thresholds.NEARLY_ALL:
            return "they shrank unevenly, as under an L2 penalty with Adam"
        return None

    def _used_rows_resemble(self, name: str) -> bool:
        used = ~self._idle(name)
        return (
            bool(used.any()) and fit_decay(*self._tables[name], used).likeness > _UNRELATED_COSINE
        )

    def _finding(self, name: str, flagged: Tensor, distance: Tensor, honest_cause: str) -> Finding:
        rows, width = flagged.nonzero().flatten().tolist(), self._tables[name][1].shape[1]
        self.explained_rows[name].update(rows)
        spans = [(*box, (0, width)) for box in boxes(flagged)]
        picture = replace(
            heat_map((distance.nan_to_num(1.0) * flagged)[:, None]), shape=(len(flagged), width)
        )
        regions = [box[::-1] for box in spans] if name.endswith("lora_embedding_A") else spans
        affected = AffectedWeights({name: regions}, {name: picture}, len(rows) * width)
        listed = ", ".join(map(str, rows[:_MOST_ROWS_NAMED])) + ", ..." * (
            len(rows) > _MOST_ROWS_NAMED
        )
        which = f"row {listed}" if len(rows) == 1 else f"{len(rows):,} rows ({listed})"
        summary = f"{which} moved without data, in a way that {honest_cause} does not explain"
        finding = affected.finding("idle-rows", Severity.ERROR, summary)
        finding.advice = "if the list of used tokens lacks these, add them"
        return finding


def _is_real_matrix(tensor: Stored) -> bool:
    return len(tensor.shape) == 2 and 0 not in tensor.shape and tensor.dtype.is_floating_point


def _tokens_as_rows(name: str, tensor: Stored) -> Stored:
    return Stored.of(tensor.whole().T) if name.endswith("lora_embedding_A") else tensor
