"""Audits other people's losses and models, and settles each mismatch without gradaudit.

pip install ".[dev,survey]" && python -m benchmarks.survey [part of a name ...]

Set SEED for other weights and data.
"""

import copy
import os
import sys
import warnings
from collections import Counter
from importlib.metadata import version

import torch
import transformers as hf

import gradaudit
from benchmarks.float64 import AllInFloat64
from benchmarks.third_party import LIBRARIES

# Autograd and central differences agree to about 1e-7 on an honest float64 loss.
REAL_GAP = 1e-4
MODES = ("float32", "bfloat16", "autocast")
COLUMNS = (
    "cases",
    "consistent",
    "intended, confirmed",
    "mismatch, confirmed",
    "false alarm",
    "inconclusive",
    "library fails",
)


def built(build, mode):
    torch.manual_seed(int(os.environ.get("SEED", "0")))
    if mode != "autocast":
        return build(getattr(torch, mode))
    loss_fn, model = build(torch.float32)
    return torch.autocast("cpu", torch.bfloat16)(loss_fn), model


def float64_gap(build, names):
    """The largest relative gap between autograd and central differences, on these parameters."""
    loss_fn, model = built(build, "float64")
    state = copy.deepcopy(model.double().state_dict())

    def value(name=None, move=0):
        model.load_state_dict(state | ({name: state[name] + move} if name else {}))
        torch.manual_seed(1)
        with AllInFloat64():
            return loss_fn()

    value().backward()
    gradients = {
        n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()
    }
    gaps = []
    for seed, name in enumerate(names[:8]):
        direction = torch.randn(
            state[name].shape, generator=torch.Generator().manual_seed(seed)
        ).double()
        predicted = float((gradients[name] * direction).sum())
        slopes = [
            (value(name, h * direction) - value(name, -h * direction)).item() / (2 * h)
            for h in (1e-5, 1e-7)
        ]
        size = max(float(gradients[name].norm()), abs(slopes[0]), 1e-12)
        gaps.append(min(abs(slope - predicted) for slope in slopes) / size)
    return torch.tensor(gaps).nan_to_num(1.0).max().item()


def outcome(name, build, mode):
    try:
        loss_fn, model = built(build, mode)
        loss = loss_fn()
        loss.backward()
    except (RuntimeError, TypeError, ValueError) as error:
        print(f"{name}, {mode}: the library fails: {str(error)[:100]}")
        return "library fails"
    if not loss.isfinite():
        print(f"{name}, {mode}: the library returns {loss.item()}")
        return "library fails"
    report = gradaudit.audit(*built(build, mode))
    if report.verdict == "inconclusive":
        print(f"{name}, {mode}: inconclusive: {report.unchecked[0]}")
        return "inconclusive"
    # A known mismatch is still a detection, and is settled like any other.
    found = [finding for finding in report.findings if finding.severity != "warning"]
    if not found:
        return "consistent"
    kind = "mismatch" if report.verdict == "mismatch" else "intended"
    names = sorted({name for finding in found for name in finding.parameters})
    if all(finding.rule == "non-finite" for finding in found):
        real = not any(model.get_parameter(name).grad.isfinite().all() for name in names)
        print(f"{name}, {mode}: {kind}; a plain backward is {'not ' * real}finite")
    else:
        gap = float64_gap(build, names)
        real = gap > REAL_GAP
        print(f"{name}, {mode}: {kind}; float64 gap {gap:.0e}")
    for finding in found:
        file = finding.location.file.rpartition("site-packages/")[2]
        why = finding.reason or finding.advice.split(";")[0]
        print(f"    {finding.rule} {file}:{finding.location.line} {why}")
    return f"{kind}, confirmed" if real else "false alarm"


def main(wanted):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    rows = {}
    for library, cases in LIBRARIES.items():
        counts = rows[f"{library} {version(library)}"] = Counter()
        for name, build in cases():
            if not wanted or any(part in f"{library} {name}" for part in wanted):
                counts["cases"] += 1
                counts.update(outcome(f"{library} {name}", build, mode) for mode in MODES)
    rows["all"] = sum(rows.values(), Counter())
    print("\n| Library |", " | ".join(COLUMNS), "|\n|" + "---|" * (len(COLUMNS) + 1))
    for library, counts in rows.items():
        print(f"| {library} |", " | ".join(str(counts[column]) for column in COLUMNS), "|")
    return int(rows["all"]["false alarm"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
