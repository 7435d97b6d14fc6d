"""Loops that use several streams and pinned memory. gradaudit must add no race to them."""

from contextlib import contextmanager

import pytest
import torch

import gradaudit
from tests import standin
from tests.fixtures.loops import assert_honest, network, sgd
from tests.support import assert_clean, is_marked, only_error

pytestmark = [
    pytest.mark.accelerator("cuda"),
    # torch says this of any weight that is used on two streams.
    pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream does not match"),
]


@contextmanager
def races():
    """Yield a list that gets the stand-in's races at the end. A real card does not report any."""
    found = []
    if not standin.is_installed():
        yield found
        return
    with standin.counted(under="gradaudit/") as counts:
        yield found
    found += [place for place in counts.places if place[0] == "race"]


def prefetched(side, is_recorded=True):
    """Copy a batch from pinned memory on the side stream, as a prefetching loader does."""
    on_host = torch.randn(8, 8, device="cpu").pin_memory()
    with torch.cuda.stream(side):
        batch = on_host.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    if is_recorded:
        batch.record_stream(torch.cuda.current_stream())
    return batch


def with_a_prefetched_batch(model, side):
    return model(prefetched(side)).square().mean()


def with_a_branch_on_the_side(model, side, joins=True):
    main, batch = torch.cuda.current_stream(), torch.randn(8, 8)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        branch = model(batch).square().mean()
    batch.record_stream(side)
    if joins:
        main.wait_stream(side)
    branch.record_stream(main)
    return branch + model(batch).mean()


each_loss = pytest.mark.parametrize("loss", [with_a_prefetched_batch, with_a_branch_on_the_side])


@pytest.mark.standin("cuda")
def test_the_stand_in_reports_a_missing_wait():
    model, side = network(), torch.cuda.Stream()
    with races() as found, torch.no_grad():
        with_a_branch_on_the_side(model, side, joins=False)
    assert found


@pytest.mark.standin("cuda")
@pytest.mark.parametrize("is_recorded", [False, True])
def test_the_stand_in_reports_a_block_that_is_reused_too_early(is_recorded):
    side = torch.cuda.Stream()
    with races() as found:
        for _ in range(2):
            prefetched(side, is_recorded).sum()
    assert bool(found) != is_recorded


@each_loss
def test_an_audit(loss):
    model, side = network(), torch.cuda.Stream()

    def cut():
        value = loss(model, side)
        return value * value.detach()  # cause

    with races() as found:
        assert_clean(gradaudit.audit(lambda: loss(model, side), model))
        assert is_marked(only_error(gradaudit.audit(cut, model), "detached"))
    assert not found


@each_loss
def test_a_watch(loss):
    def loop(model):
        optimizer, side = sgd(model), torch.cuda.Stream()
        for _ in range(4):
            optimizer.zero_grad()
            loss(model, side).backward()
            optimizer.step()

    with races() as found:
        assert_honest(loop)
    assert not found


def test_activations_that_are_saved_in_pinned_memory():
    def loop(model):
        optimizer = sgd(model)
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autograd.graph.save_on_cpu(pin_memory=True):
                loss = model(torch.randn(8, 8)).square().mean()
            loss.backward()
            optimizer.step()

    assert_honest(loop)
