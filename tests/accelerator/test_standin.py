"""The stand-in alone, without gradaudit, in the run's pose."""

import pytest
import torch

from tests import standin

pytestmark = pytest.mark.standin


def test_waits_and_copies_are_counted():
    x = torch.arange(6.0)
    with standin.counted() as counts:
        x.sum().item()
        x.cpu()
        x[x > 1]
        (x * 2).view(2, 3)
    assert (counts.waits, counts.to_host, counts.bytes_to_host) == (3, 1, 24)
