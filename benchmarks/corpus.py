"""The test suite's ordinary faulty and honest losses, as one list."""

import runpy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tests.auditing import test_cases, test_faults, test_honest, test_loss_styles
from tests.fixtures import disguised_zero_loss, honest_models
from tests.support import is_marked


class Case(NamedTuple):
    name: str
    faulty: bool
    build: Callable
    is_cause: Callable = is_marked


def _summation(summation):
    weight, scale = torch.randn(24, requires_grad=True), torch.logspace(2, -4, 24)
    return (lambda: summation(scale * weight.square())), [weight]


def cases():
    for path in test_cases.CASES:
        if path.parent.name == "hard":
            continue  # chosen for what gradaudit once got wrong, so no sample of real faults
        case, lines = runpy.run_path(str(path)), test_cases.acceptable_lines(path)
        faulty = case["EXPECT"] == "mismatch"
        yield Case(path.stem, faulty, case["build"], lambda f, at=lines: f.location.line in at)
        if "build_fixed" in case:
            yield Case(f"{path.stem}, repaired", False, case["build_fixed"])
    for term in disguised_zero_loss.TERMS:
        yield Case(f"zero loss, {term.__name__}", True, partial(disguised_zero_loss.host, term))
    for fault in test_faults.FAULTS:
        yield Case(fault.__name__, True, partial(test_faults.build, fault))
    for name, style in test_loss_styles.STYLES.items():
        yield Case(name, False, partial(test_loss_styles.build, style, 1.0))
        yield Case(f"{name}, 0.1% off", True, partial(test_loss_styles.build, style, 1.001))
    for summation in (test_honest.kahan, test_honest.cascade, test_honest.double_double_square):
        yield Case(summation.__name__, False, partial(_summation, summation))
    for build in honest_models.BUILDERS:
        for dtype in (torch.float32, torch.bfloat16):
            yield Case(f"{build.__name__}, {dtype}", False, partial(build, dtype))
