"""The parts of a comparison between ranks that need no process group."""

import pytest
import torch

from benchmarks.rank_traffic import checked_step
from gradaudit.distributed.sketch import sketch


@pytest.mark.parametrize("shape", [(7,), (7, 5), (7, 3, 4, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64])
def test_the_sketches_of_shards_add_up_to_that_of_the_whole(shape, dtype):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    expected = sketch(whole, (0,) * len(shape), shape)
    assert 0.3 < expected.norm() / whole.norm() < 3
    for dimension in range(len(shape)):
        total = 0
        for start, length in [(0, 1), (1, 0), (1, shape[dimension] - 1)]:
            offsets = tuple(start * (n == dimension) for n in range(len(shape)))
            total += sketch(whole.narrow(dimension, start, length), offsets, shape)
        torch.testing.assert_close(total, expected)
    assert not torch.allclose(sketch(whole.flip(0), (0,) * len(shape), shape), expected)


def test_what_a_checked_step_exchanges_grows_in_proportion_to_the_ranks():
    (few_messages, few_bytes, _), (messages, size, _) = (checked_step(n, 5) for n in (4, 64))
    assert messages <= 1.1 * 16 * few_messages and size <= 1.1 * 16 * few_bytes
