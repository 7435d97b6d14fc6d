"""How time grows with long chains, sums and many faulty lines, and what ODE solvers cost.

python -m benchmarks.scaling
"""

import time

import torch
import torchdiffeq
from torch import nn

import gradaudit


def discounted_sum(length):
    w = torch.randn(length, 4, requires_grad=True)
    return lambda: sum(0.9**i * w[i].square().sum() for i in range(length)), [w]


def euler_in_bfloat16(length):
    field, start = nn.Linear(8, 8).bfloat16(), torch.randn(16, 8).bfloat16()

    def loss_fn():
        state = start
        for _ in range(length):
            state = state + field(state).tanh() / length
        return state.square().mean()

    return loss_fn, field


def ode(solve):
    layers = nn.Sequential(nn.Linear(3, 14), nn.Tanh(), nn.Linear(14, 3))  # 101 weights
    start, times = torch.randn(4, 3), torch.tensor([0.0, 1.0])
    options = (
        {"adjoint_params": [*layers.parameters()]} if solve is torchdiffeq.odeint_adjoint else {}
    )

    def loss_fn():
        path = solve(lambda t, y: layers(y), start, times, rtol=1e-7, atol=1e-9, **options)
        return path[-1].square().mean()

    return loss_fn, layers


def timed(build, argument):
    torch.manual_seed(0)
    loss_fn, params = build(argument)
    start = time.perf_counter()
    verdict = gradaudit.audit(loss_fn, params).verdict
    return time.perf_counter() - start, verdict


def watch_of_faulty_lines(count):
    """Return the seconds for three steps of a loss with a detached factor on each of its lines."""
    lines = (f"    total = total + (w[{n}].detach().exp() * w[{n}]).sum()" for n in range(count))
    program = {}
    exec("\n".join(["def loss(w, total=0):", *lines, "    return total"]), program)
    model = nn.ParameterList(torch.randn(4) for _ in range(count))
    optimizer, start = torch.optim.AdamW(model.parameters()), time.perf_counter()
    with gradaudit.watch(model, optimizer, on_finding=lambda finding: None):
        for _ in range(3):
            optimizer.zero_grad()
            program["loss"](model).backward()
            optimizer.step()
    return time.perf_counter() - start


def main():
    timed(discounted_sum, 2)  # the first audit pays for imports
    print("| Loss | Lengths | Seconds | Ratio | Verdicts |\n|---|---|---|---|---|")
    for build, length in ((discounted_sum, 400), (euler_in_bfloat16, 100)):
        (short, first), (long, second) = timed(build, length), timed(build, 4 * length)
        sizes, seconds = f"{length}, {4 * length}", f"{short:.1f}, {long:.1f}"
        print(
            f"| {build.__name__} | {sizes} | {seconds} | {long / short:.1f} | {first}, {second} |"
        )
    for solve in (torchdiffeq.odeint, torchdiffeq.odeint_adjoint):
        seconds, verdict = timed(ode, solve)
        print(f"| {solve.__name__} | | {seconds:.1f} | | {verdict} |")
    _, few, many = map(watch_of_faulty_lines, (2, 20, 80))
    print(f"| a watch of faulty lines | 20, 80 | {few:.1f}, {many:.1f} | {many / few:.1f} | |")


if __name__ == "__main__":
    main()
