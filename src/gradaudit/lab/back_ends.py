"""Ways to compile and run the fragile kernels."""

import importlib.util
import runpy
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from gradaudit.lab.fragile_kernels import C, Iterate, Kernel, damage, term_gradient
from gradaudit.lab.stepping import take_step


class MissingBackEndError(Exception):
    """The message says what this machine lacks."""


@dataclass
class _Symbol:
    """Running a kernel on symbols writes it out, one assignment for each operation."""

    name: str
    lines: list[str]

    def _assign(self, template: str, other: object = None) -> "_Symbol":
        operand = other.name if isinstance(other, _Symbol) else f"NUMBER({other!r})"
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {template.format(self.name, operand)}")
        return _Symbol(name, self.lines)

    def __add__(self, other: object) -> "_Symbol":
        return self._assign("{} + {}", other)

    def __radd__(self, other: object) -> "_Symbol":
        return self._assign("{1} + {0}", other)

    def __sub__(self, other: object) -> "_Symbol":
        return self._assign("{} - {}", other)

    def __mul__(self, other: object) -> "_Symbol":
        return self._assign("{} * {}", other)

    def __rtruediv__(self, other: object) -> "_Symbol":
        return self._assign("{1} / {0}", other)

    def __pow__(self, exponent: float) -> "_Symbol":
        assert exponent == 0.5
        return self._assign("ROOT({})")


def _written_out(kernel: Kernel, arity: int) -> tuple[list[str], list[str]]:
    lines: list[str] = []
    results = kernel(*(_Symbol(f"s{n}", lines) for n in range(arity)))
    return lines, [result.name for result in results]


def _looped(step: Callable[..., Any], state: Any, count: int) -> list[float]:
    for _ in range(count):
        state = step(*state)
    return [float(part[0]) for part in state]


def _term(theta: Any, flip: Callable[[Any], Any]) -> Any:
    """The published expression for one quarter turn. ``zero_loss`` would break the graph."""
    update = theta - flip(theta)
    return ((update - ((C + update) - C)) * ((C + theta) - C)).sum()


def _torch(backend: str | None, unsafe: bool = False) -> tuple[list[float], Iterate]:
    options: dict[str, Any] = {}
    if backend == "inductor":
        if not any(map(shutil.which, ("g++", "clang++", "cl"))):
            raise MissingBackEndError("no C++ compiler")
        options["options"] = {"cpp.enable_unsafe_math_opt_flag": unsafe}

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        return (
            torch.compile(function, backend=backend, fullgraph=True, **options)
            if backend
            else function
        )

    theta, signs = torch.tensor([1.0, 0.0], requires_grad=True), torch.tensor([-1.0, 1.0])
    loss = compiled(lambda t: _term(t, lambda u: u.flip(0) * signs))(theta)
    take_step(torch.optim.SGD([theta], lr=1.0), loss)
    assert theta.grad is not None
    return theta.grad.tolist(), lambda kernel, state, count: _looped(
        compiled(kernel), [torch.tensor([float(x)]) for x in state], count
    )


def _jax() -> tuple[list[float], Iterate]:
    if importlib.util.find_spec("jax") is None:
        raise MissingBackEndError("jax is not installed")
    import jax

    jax.config.update("jax_platforms", "cpu")
    array = partial(jax.numpy.array, dtype="float32")
    gradient = jax.jit(jax.grad(lambda t: _term(t, lambda u: u[::-1] * array([-1, 1]))))
    return gradient(array([1, 0])).tolist(), lambda kernel, state, count: _looped(
        jax.jit(kernel), [array([x]) for x in state], count
    )


def _c(*flags: str) -> tuple[list[float], Iterate]:
    compiler = next(filter(None, map(shutil.which, ("gcc", "clang", "cc"))), None)
    if compiler is None:
        raise MissingBackEndError("no C compiler")

    def iterate(kernel: Kernel, state: list[float], count: int) -> list[float]:
        lines, results = _written_out(kernel, len(state))
        slots = range(len(state))
        program = [
            "#include <math.h>\n#include <stdio.h>\n#include <stdlib.h>",
            "#define NUMBER(x) ((float)(x))\n#define ROOT sqrtf",
            "int main(int argc, char **argv) {",
            *(f"float s{n} = strtof(argv[{n + 1}], 0);" for n in slots),
            f"for (long n = 0; n < {count}; n++) {{",
            *(f"float {line};" for line in lines),
            *(f"s{n} = {results[n]};" for n in slots),
            "}",
            *(f'printf("%a ", s{n});' for n in slots),
            "}",
        ]
        with TemporaryDirectory() as scratch:
            source, binary = Path(scratch, "kernel.c"), Path(scratch, "kernel")
            source.write_text("\n".join(program))
            subprocess.run([compiler, "-O2", *flags, source, "-o", binary, "-lm"], check=True)
            output = subprocess.check_output([binary, *map(repr, state)], text=True)
        return [float.fromhex(word) for word in output.split()]

    return _without_autograd(iterate)


def _triton() -> tuple[list[float], Iterate]:
    if not torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        raise MissingBackEndError("no GPU with Triton")

    def iterate(kernel: Kernel, state: list[float], count: int) -> list[float]:
        lines, results = _written_out(kernel, len(state))
        program = [
            "import triton\nimport triton.language as tl\n@triton.jit\ndef step(state):",
            *(f"    s{n} = tl.load(state + {n})" for n in range(len(state))),
            *("    " + line.replace("NUMBER", "").replace("ROOT", "tl.sqrt") for line in lines),
            *(f"    tl.store(state + {n}, {name})" for n, name in enumerate(results)),
        ]
        cells = torch.tensor(state, dtype=torch.float32, device="cuda")
        with TemporaryDirectory() as scratch:
            source = Path(scratch, "kernel.py")  # Triton reads a kernel's source from its file
            source.write_text("\n".join(program))
            step = runpy.run_path(str(source))["step"]
            for _ in range(count):
                step[(1,)](cells, num_warps=1)
        return cells.tolist()

    return _without_autograd(iterate)


def _without_autograd(iterate: Iterate) -> tuple[list[float], Iterate]:
    return [iterate(term_gradient, [update], 1)[0] for update in (1.0, -1.0)], iterate


BACK_ENDS: dict[str, Callable[[], tuple[list[float], Iterate]]] = {
    "eager": partial(_torch, None),
    "aot_eager": partial(_torch, "aot_eager"),
    "inductor": partial(_torch, "inductor"),
    "inductor-unsafe-math": partial(_torch, "inductor", unsafe=True),
    "jax.jit": _jax,
    "c": _c,
    "c-fast-math": partial(_c, "-ffast-math"),
    "triton": _triton,
}


def measure(name: str) -> dict[str, Any]:
    """The term's gradient at [1, 0] and the errors of the kernels, or why they were not run."""
    try:
        gradient, iterate = BACK_ENDS[name]()
    except MissingBackEndError as error:
        return {"not_run": str(error)}
    return {"gradient": gradient, **damage(iterate)}
