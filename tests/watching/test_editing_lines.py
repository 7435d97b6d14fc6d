"""Of several lines that write to the gradients, those that edit them are blamed."""

import pytest
import torch

import gradaudit
from tests.fixtures.loops import assert_honest, mse, network, reports_of, sgd
from tests.fixtures.training import nothing
from tests.support import errors, is_marked


def add_noise(parameter):
    parameter.grad = parameter.grad + torch.randn_like(parameter)  # cause


def flip_a_row(parameter):
    parameter.grad[0] *= -1  # cause


def amplify_matrices(parameter):
    parameter.grad.mul_(parameter.dim())  # cause


def divide(parameter):
    parameter.grad /= 7


def divide_anew(parameter):
    parameter.grad = parameter.grad / 3


def divide_data(parameter):
    parameter.grad.data = parameter.grad.data / 3


def clamp(parameter):
    parameter.grad.clamp_(-0.02, 0.02)


def writing(*writers, interleaved=False):
    def loop(model):
        optimizer, parameters = sgd(model), list(model.parameters())
        calls = [(write, p) for write in writers for p in parameters]
        if interleaved:
            calls = [(write, p) for p in parameters for write in writers]
        for _ in range(3):
            optimizer.zero_grad()
            mse(model).backward()
            for write, parameter in calls:
                write(parameter)
            optimizer.step()

    return loop


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("writers", "blamed"),
    [
        ((add_noise, divide), ["add_noise"]),
        ((divide_anew, flip_a_row, divide), ["flip_a_row"]),
        ((divide_data, add_noise, divide_data), ["add_noise"]),
        ((amplify_matrices, divide), ["amplify_matrices"]),
        ((add_noise, clamp), ["add_noise"]),
        ((add_noise, divide, flip_a_row), ["add_noise", "flip_a_row"]),
    ],
)
def test_only_the_lines_that_edit_are_blamed(writers, blamed, interleaved):
    for report in reports_of(writing(*writers, interleaved=interleaved)):
        assert [finding.location.function for finding in errors(report)] == blamed, str(report)


def test_lines_that_only_rescale_and_clip_are_no_fault():
    assert_honest(writing(divide, divide_anew, clamp))


def test_accepting_one_line_does_not_hide_another():
    model = network()
    entry = {"rule": "gradient-changed", "function": "add_noise", "reason": "private training"}
    with gradaudit.watch(model, every=1, accept=[entry], on_finding=nothing) as watch:
        writing(flip_a_row, add_noise, divide)(model)
    (finding,) = errors(watch.report)
    assert is_marked(finding) and finding.location.function == "flip_a_row"
