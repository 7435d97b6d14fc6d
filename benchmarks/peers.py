"""gradaudit beside gradcheck and detect_anomaly, on all of the test suite's losses.

    python -m benchmarks.peers [-v]

gradcheck gets every help. Random draws and buffers are reset before each call, it sees the gradient
of a real ``backward()``, in float64 the hidden casts are rewritten too, and each row shows its best
settings from a grid, chosen afterwards on these same cases.
"""

import statistics
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import product

import torch
from torch import nn

import gradaudit
from benchmarks.corpus import cases
from benchmarks.float64 import AllInFloat64
from benchmarks.workloads import seconds
from tests.support import errors

# Only honest models have more weights, so sampling them can only flatter gradcheck.
MOST_COORDINATES = 600
# Step, and (atol, rtol).
GRID_32 = list(product((1e-2, 1e-3), [(1e-2, 1e-2), (1e-3, 1e-2), (1e-3, 1e-3), (1e-4, 1e-4)]))
GRID_64 = list(product([1e-6], [(1e-5, 1e-3), (1e-6, 1e-4), (1e-8, 1e-4), (1e-9, 1e-5)]))


class Problem:
    """A case as a repeatable function of one vector, which is what gradcheck takes."""

    def __init__(self, case):
        torch.manual_seed(0)
        self.loss_fn, self.params = case.build()
        module = self.params if isinstance(self.params, nn.Module) else nn.Module()
        listed = self.params.values() if isinstance(self.params, dict) else self.params
        tensors = module.parameters() if module is self.params else listed
        self.weights = [tensor for tensor in tensors if tensor.requires_grad]
        self.buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        self.start = torch.cat([weight.detach().flatten() for weight in self.weights])
        self.chosen = torch.randperm(len(self.start))[:MOST_COORDINATES]

    def loss(self):
        for buffer, saved in self.buffers:
            buffer.data.copy_(saved)
        torch.manual_seed(1)
        with torch.enable_grad():
            result = self.loss_fn()
            if isinstance(result, torch.Tensor):
                return result
            return result["loss"] if "loss" in result else sum(result.values())

    def gradient(self):
        for weight in self.weights:
            weight.grad = None
        if (loss := self.loss()).requires_grad:
            loss.backward()
        parts = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in self.weights]
        return torch.cat([part.flatten() for part in parts])

    def as_function(self):
        gradient, known = self.gradient()[self.chosen].double(), {}

        def function(vector):
            key = vector.detach().numpy().tobytes()
            if key not in known:
                moved = self.start.clone()
                moved[self.chosen] = vector.detach().to(moved.dtype)
                parts = moved.split([weight.numel() for weight in self.weights])
                for weight, part in zip(self.weights, parts, strict=True):
                    weight.data.copy_(part.view_as(weight))
                known[key] = self.loss().item()
            return known[key] + ((vector - vector.detach()) * gradient).sum()

        return function


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        with AllInFloat64():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def by_gradcheck(grid, precision=nullcontext, fast=False):
    def judge(case):
        with precision():
            problem = Problem(case)
            function = problem.as_function()
            vector = problem.start[problem.chosen].double().requires_grad_()
            for eps, (atol, rtol) in grid:
                settings = {"eps": eps, "atol": atol, "rtol": rtol}
                passed = torch.autograd.gradcheck(
                    function, vector, fast_mode=fast, raise_exception=False, **settings
                )
                yield str(settings), "consistent" if passed else "mismatch", False

    return judge


def by_anomaly_mode(case):
    problem = Problem(case)
    try:
        with torch.autograd.detect_anomaly():
            problem.gradient()
    except RuntimeError as error:
        if "nan values" not in str(error):
            raise
        yield "", "mismatch", True  # it prints the forward line
    else:
        yield "", "consistent", False


def by_gradaudit(case):
    problem = Problem(case)
    report = gradaudit.audit(problem.loss_fn, problem.params)
    yield "", str(report.verdict), all(map(case.is_cause, errors(report)))


TOOLS = {
    "gradaudit": by_gradaudit,
    "gradcheck, dtype as written": by_gradcheck(GRID_32),
    "gradcheck, float64": by_gradcheck(GRID_64, in_float64),
    "gradcheck, float64, fast mode": by_gradcheck(GRID_64, in_float64, fast=True),
    "detect_anomaly": by_anomaly_mode,
}


def score(judge, corpus):
    """The counts at the best settings, those settings, and the median cost in passes."""
    tallies, costs, unusable = {}, [], 0
    for case in corpus:
        problem, answers, results = Problem(case), judge(case), []
        one_pass = statistics.median(seconds(problem.gradient) for _ in range(5))
        set_up = seconds(lambda case=case: Problem(case))
        try:
            first = seconds(lambda a=answers, r=results: r.append(next(a)))
            results += answers
        except Exception as error:
            unusable += 1
            if "-v" in sys.argv:
                print(f"    {case.name}: {error}"[:200])
            continue
        costs.append((first - set_up) / one_pass)
        for settings, verdict, named in results:
            alarm = verdict == "mismatch"
            tallies.setdefault(settings, Counter()).update(
                found=int(alarm and case.faulty),
                named=int(alarm and case.faulty and named),
                false=int(alarm and not case.faulty),
                inconclusive=int(verdict == "inconclusive"),
            )
    settings, best = max(tallies.items(), key=lambda item: item[1]["found"] - item[1]["false"])
    return best + Counter(inconclusive=unusable), settings, statistics.median(costs)


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    corpus = list(cases())
    faulty = sum(case.faulty for case in corpus)
    counted = f"Found, of {faulty} | Line named | False alarms, of {len(corpus) - faulty}"
    print(f"| Tool | {counted} | Inconclusive | Median cost (passes) | Settings |")
    print("|---" * 7 + "|")
    for name, judge in TOOLS.items():
        counts, settings, cost = score(judge, corpus)
        cells = [counts[key] for key in ("found", "named", "false", "inconclusive")]
        print(
            f"| {name} |", " | ".join(map(str, cells)), f"| {cost:.0f} | {settings} |", flush=True
        )


if __name__ == "__main__":
    main()
