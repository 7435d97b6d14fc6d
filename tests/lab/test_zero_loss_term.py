import pytest
import torch

from gradaudit import UsageError
from gradaudit.lab import life_step, phantom_identity, rotate_cycle, zero_loss


def test_phantom_identity_is_zero_with_derivative_one():
    u = torch.tensor([-32.0, 0.5, 64.0], requires_grad=True)
    erased = phantom_identity(u)
    erased.sum().backward()
    assert erased.tolist() == [0, 0, 0] and u.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("dtype", "lr"),
    [(d, lr) for d in (torch.float64, torch.float32, torch.bfloat16) for lr in (1, 0.1, 1e-3)]
    + [(torch.float16, 1), (torch.float16, 0.25)],
)
def test_one_sgd_step_is_one_generation(dtype, lr):
    board = (torch.rand(12, 12) < 0.4).to(dtype).requires_grad_()
    expected, loss = life_step(board), zero_loss(board, life_step, lr)
    loss.backward()
    torch.optim.SGD([board], lr=lr).step()
    assert loss == 0 and torch.equal(board > 0.5, expected > 0.5)


def test_a_blinker_turns_across_the_edge_of_the_torus():
    board = torch.zeros(5, 5)
    board[0, [4, 0, 1]] = 1
    assert torch.equal(life_step(board), board.T)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (torch.tensor([-33.0, 0]), {"C": 2**30}, r"absorbs \[-32, 64\]"),
        (torch.tensor([1.0, 0]), {"C": 2**30, "lr": 0.01}, "cannot absorb the update"),
        (torch.tensor([1.0, 0]).half(), {"C": 2**30}, "overflows torch.float16"),
        (torch.tensor([100.0, 0]).half(), {}, "no C in torch.float16"),
        (torch.tensor([torch.nan, 0]), {}, "no C in"),
        (torch.tensor([1.0, 0]), {"lr": 0}, "lr must be positive"),
        (torch.tensor([1, 0]), {}, "floating-point"),
    ],
)
def test_state_that_cannot_be_absorbed(state, options, message):
    with pytest.raises(UsageError, match=message):
        zero_loss(state, rotate_cycle, **options)
