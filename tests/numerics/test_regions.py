import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradaudit.numerics.regions import boxes, count


def covered(regions, shape):
    mask = torch.zeros(shape, dtype=torch.bool)
    for box in regions:
        mask[tuple(slice(*span) for span in box)] = True
    return mask


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.floats(0, 1))
def test_boxes_cover_a_mask_exactly_and_once(shape, density):
    mask = torch.rand(shape) < density
    assert torch.equal(covered(boxes(mask), shape), mask)
    assert count(boxes(mask)) == mask.sum()


def test_a_ragged_mask_is_covered_without_leaving_its_block():
    mask = torch.zeros(500, 500, dtype=torch.bool)
    mask[100:400, 50:450] = torch.rand(300, 400) < 0.3
    cover = covered(boxes(mask), mask.shape)
    assert cover[mask].all() and cover.sum() == cover[100:400, 50:450].sum()
