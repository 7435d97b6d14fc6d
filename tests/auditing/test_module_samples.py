"""PyTorch's own samples for its modules. Run with -s to see the counts."""

from collections import Counter

import pytest
import torch

import gradaudit

pytestmark = pytest.mark.slow

EXPLAINED = {
    "nn.CTCLoss": "its backward is right only behind a log_softmax, which the sample leaves out",
}


def samples():
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            if not info.is_lazy and torch.float32 in info.dtypes:
                torch.manual_seed(0)
                options = {"dtype": torch.float32, "requires_grad": True, "training": training}
                for sample in info.module_inputs_func(info, device="cpu", **options):
                    given = sample.constructor_input
                    module = info.module_cls(*given.args, **given.kwargs).train(training).float()
                    yield info.name, module, sample.forward_input


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch warns of its own samples
def test_every_mismatch_is_explained():
    counts, unusual = Counter(), Counter()
    for name, module, given in samples():
        try:
            report = gradaudit.audit_op(module, *given.args, **given.kwargs)
        except gradaudit.UsageError as error:
            assert "fn returned" in str(error)  # an empty batch, or inputs outside the domain
            counts["refused: empty or NaN output"] += 1
            continue
        counts[str(report.verdict)] += 1
        if report.verdict != "consistent":
            unusual[name, str(report.verdict)] += 1
            if name not in EXPLAINED and unusual[name, str(report.verdict)] == 1:
                print(name, module, report, sep="\n", flush=True)
    print(dict(counts), dict(unusual))
    assert set(unusual) == {(name, "mismatch") for name in EXPLAINED}
