import random

import pytest
import torch

from gradaudit.tape import flags


def random_flags(seed):
    """Flags of every kind, with their answers. Those that are set have one element that is."""
    chance = random.Random(seed)
    for _ in range(60):
        size = chance.choice([(), (0,), (1,), (3, 5), (2000,), (70_000,)])
        tensor = torch.zeros(size, dtype=chance.choice([torch.bool, torch.float32]))
        is_set = bool(tensor.numel()) and chance.random() < 0.4
        if is_set:
            tensor.view(-1)[chance.choice([0, -1])] = chance.choice([1, torch.nan])
        yield is_set if chance.random() < 0.1 else tensor.t(), is_set


@pytest.mark.parametrize("seed", range(3))
def test_flags_read_together_give_each_its_own_answer(seed):
    given, answers = zip(*random_flags(seed), strict=True)
    assert flags.read_together(given) == list(map(flags.read_now, given)) == list(answers)


@pytest.mark.parametrize("most_elements", [0, 3000, 10**9])
def test_each_inquiry_gets_its_own_answers_in_order(most_elements):
    def inquiry(pairs, heard):
        for flag, _ in pairs:
            heard.append((yield flag))

    inquiries = flags.Inquiries(most_elements)
    runs = [(list(random_flags(seed))[: 3 * seed], []) for seed in range(6)]
    for pairs, heard in runs:
        inquiries.start(inquiry(pairs, heard))
    inquiries.finish()
    assert all(heard == [answer for _, answer in pairs] for pairs, heard in runs)


def test_an_inquiry_that_holds_much_does_not_wait_however_small_its_flag():
    def inquiry(heard):
        heard.append((yield torch.ones(1)))

    inquiries, heard = flags.Inquiries(1000), []
    inquiries.start(inquiry(heard), elements_held=600)
    assert heard == []
    inquiries.start(inquiry(heard), elements_held=600)
    assert heard == [True, True]


@pytest.mark.parametrize("position", [None, 0, 7, 19])
def test_one_flag_among_many_is_not_lost(position):
    gathered = flags.AnyFlag()
    for number in range(20):
        gathered.add(torch.arange(50_000) == (123 if number == position else -1))
    assert gathered.read() == (position is not None)


@pytest.mark.parametrize("position", [None, *range(6)])
def test_one_flag_among_many_shapes_is_not_lost(position):
    gathered = flags.AnyFlag()
    gathered.add(torch.ones(0, 3, dtype=torch.bool))
    for number, shape in enumerate([(), (), (2, 3), (3, 2), (2, 3), (5,)]):
        gathered.add(torch.full(shape, number == position))
    assert gathered.read() == (position is not None)


def test_bits_tell_the_two_zeros_apart_and_take_nan_for_itself():
    zero, nan = torch.zeros(2), torch.full((2,), torch.nan)
    assert flags.read_now(flags.bits_differ(zero, -zero))
    assert not flags.read_now(flags.bits_differ(nan, nan.clone()))
    assert flags.read_now(flags.may_differ(nan, zero))
    assert flags.may_differ(zero, zero[:1]) and flags.may_differ(zero, zero.double())


LAYOUTS = {
    "whole": lambda flat: flat[: 300 * 304].view(300, 304),
    "transposed": lambda flat: flat[: 300 * 304].view(304, 300).t(),
    "odd start": lambda flat: flat[1 : 300 * 304 + 1].view(300, 304),
    "with gaps": lambda flat: flat[: 300 * 312].view(300, 312)[:, :304],
    "odd length": lambda flat: flat[: 301 * 301].view(301, 301),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_changed_element_of_a_large_tensor_is_seen_in_any_layout(layout, dtype):
    old = LAYOUTS[layout](torch.randint(100, (100_000,)).to(dtype))
    for other in LAYOUTS.values():
        new = other(torch.zeros(100_000, dtype=dtype))
        if new.shape != old.shape:
            continue
        for corner in ((0, 0), (-1, -1)):
            assert not flags.read_now(flags.bits_differ(new.copy_(old), old))
            new[corner] += 1
            assert flags.read_now(flags.bits_differ(new, old))
