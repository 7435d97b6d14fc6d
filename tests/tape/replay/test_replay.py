import pytest
import torch
import torch.nn.functional as F

from gradaudit.numerics.precision import Precision
from gradaudit.tape.replay import forward
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.derivatives import jvp, vjp
from gradaudit.tape.replay.formulas import RULES
from gradaudit.tape.replay.forward import ReplayError, contents, replayed_values, run
from gradaudit.tape.replay.point import Point
from tests.fixtures.tapes import op_named, tape_of


@pytest.fixture
def w():
    return torch.rand(4, 4).add(0.1).requires_grad_()


def loss_at(tape, weights, precision=Precision.RECORDED, **options):
    moved = {tape.weights["w"]: weights}
    return replayed_values(tape.live, moved, [*tape.seeds], precision, **options)[0]


def test_a_wider_replay_keeps_what_float32_erased(w):
    tape = tape_of(lambda w: ((2.0**30 + w) - 2.0**30).sum(), w=w)
    assert loss_at(tape, w.detach()) == 0
    assert loss_at(tape, w.detach(), Precision.DOUBLE).item() == pytest.approx(w.sum().item())


def test_decisions_stay_as_recorded_unless_freed(w):
    tape = tape_of(lambda w: (w * (w > 0)).sum(), w=w)
    assert loss_at(tape, -w.detach()) == -w.sum()
    assert loss_at(tape, -w.detach(), free_decisions=True) == 0


def test_random_draws_are_repeated_and_the_generator_is_left_alone(w):
    tape = tape_of(lambda w: F.dropout(w, 0.5).sum(), w=w)
    state = torch.get_rng_state()
    assert loss_at(tape, 2 * w.detach()).item() == pytest.approx(2 * tape.total)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w: (w @ w.T).tanh().sum(),
        lambda w: (w.softmax(1) * w).sum() + w.log_softmax(0)[0].sum(),
        lambda w: (F.layer_norm(w, (4,), w[0], w[1]) * w.sigmoid()).sum(),
        lambda w: F.batch_norm(w, None, None, w[0], w[1], training=True).pow(3).sum(),
        lambda w: (F.silu(-w) * w.pow(2).mean(-1, keepdim=True).rsqrt()).mean() + (2**w).sum(),
        lambda w: w.mean((0, 1), keepdim=True).pow(2.0).sum() + w.mean(0).pow(w[0]).sum(),
        lambda w: torch.cat([w[:, -3::2], w[:, 9:], w.double(), w.new_ones(4, 1)], -1).sin().sum(),
        lambda w: torch.cat([w.new_empty(0), w[1:], w[:2]]).exp().sum(),
        lambda w: (w * (1 + 2j)).pow(2).neg().rsqrt().abs().sum(),
    ],
)
def test_a_backward_pass_gives_autograds_gradient(w, loss):
    tape = tape_of(loss, w=w)
    gradients = dict(BackwardPass(Point(), tape.seeds).weights(tape.live))
    torch.testing.assert_close(gradients["w"], w.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"scale": 0.3}, {"attn_mask": torch.eye(4, device="cpu")}],
    ids=str,
)
def test_attention_is_derived_from_its_recorded_output_as_autograd_does_it(w, options):
    def loss(w):
        heads = w.cpu()[None, None]
        return F.scaled_dot_product_attention(heads, heads.sin(), heads.exp(), **options).sum()

    op = op_named(tape_of(loss, w=w), "_scaled_dot_product_flash_attention_for_cpu")
    literal, gradient = Point(), torch.randn(1, 1, 4, 4, device="cpu")
    literal.is_literal = True
    found = RULES[op.traits.name](op, gradient, literal)
    torch.testing.assert_close(found, vjp(op, [gradient, None], Point()), rtol=0, atol=0)


def test_a_break_is_crossed_or_respected_on_request(w):
    tape = tape_of(lambda w: (w.detach() * w).sum(), w=w)
    for respected, factor in ((True, 1), (False, 2)):
        backward = BackwardPass(Point(), tape.seeds, stops=lambda op, r=respected: r)
        assert torch.equal(dict(backward.weights(tape.live))["w"], factor * w)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("sin", torch.sin),
        ("hardsigmoid", F.hardsigmoid),
        (
            "_scaled_dot_product_flash_attention_for_cpu",
            lambda w: F.scaled_dot_product_attention(*[w.cpu()[None, None]] * 3),
        ),
    ],
)
def test_jvp_needs_no_second_derivative(w, name, function):
    op, change = op_named(tape_of(lambda w: function(w).sum(), w=w), name), torch.randn(4, 4)
    inputs = [contents(value) for value in op.inputs]
    found = jvp(op, inputs, [change.to(x).reshape(x.shape) for x in inputs])
    ahead, behind = (function(w.detach().double() + h * change) for h in (1e-6, -1e-6))
    torch.testing.assert_close(found, ((ahead - behind) / 2e-6).float(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(RuntimeError("no kernel"), ReplayError), (torch.OutOfMemoryError(), torch.OutOfMemoryError)],
)
def test_out_of_memory_is_not_a_fact_about_an_operator(w, monkeypatch, raised, seen):
    op = op_named(tape_of(lambda w: w.sin().sum(), w=w), "sin")

    def fail(*_, **__):
        raise raised

    monkeypatch.setattr(forward, "call_interruptibly", fail)
    with pytest.raises(seen):
        run(op, [w.detach()], Precision.DOUBLE)
    with pytest.raises(seen):
        vjp(op, [torch.ones(4, 4)], Point())
