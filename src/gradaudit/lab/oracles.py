"""Plain Python answers to check the experiments against. No torch, and no code of theirs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction

Cell = tuple[int, int]


def quarter_turns(start: complex, count: int) -> list[list[float]]:
    points = [start * 1j**n for n in range(1, count + 1)]
    return [[round(point.real), round(point.imag)] for point in points]


def life_generation(alive: frozenset[Cell], height: int, width: int) -> frozenset[Cell]:
    neighbours = Counter(
        ((row + down) % height, (column + right) % width)
        for row, column in alive
        for down in (-1, 0, 1)
        for right in (-1, 0, 1)
        if down or right
    )
    return frozenset(cell for cell, n in neighbours.items() if n == 3 or (n == 2 and cell in alive))


def absorbed_by(constant: int, significand_bits: int) -> tuple[float, float]:
    """Half the distance from a representable integer to each of its neighbours."""
    above = Fraction(2) ** (constant.bit_length() - significand_bits)
    below = above / 2 if constant.bit_count() == 1 else above
    return float(-below / 2), float(above / 2)


def adam_steps(gradients: Sequence[float], momentum: float) -> list[float]:
    """Adam's steps in units of the learning rate."""
    steps, mean, square = [], 0.0, 0.0
    for t, gradient in enumerate(gradients, start=1):
        mean += (1 - momentum) * (gradient - mean)
        square += 0.001 * (gradient**2 - square)
        steps.append(-mean / (1 - momentum**t) / math.sqrt(square / (1 - 0.999**t)))
    return steps


def interpret(source: str, a: int, b: int) -> Iterator[tuple[int, int, int]]:
    """The (line, a, b) of a two-counter program before each instruction; a halt repeats."""
    lines = [line.split() for line in source.split(";")]
    counters, at = {"a": a, "b": b}, 0
    while True:
        yield at, counters["a"], counters["b"]
        match lines[at]:
            case ["inc", name, then]:
                counters[name], at = counters[name] + 1, int(then)
            case ["dec", name, then, _] if counters[name]:
                counters[name], at = counters[name] - 1, int(then)
            case ["dec", _, _, if_zero]:
                at = int(if_zero)
