import torch

from gradaudit.tape.origin import Origin, OriginsInTurn, any_is_compiled


def test_origins_in_turn_are_those_found_afresh():
    origins, pairs = OriginsInTurn(), []

    def look():
        pairs.append((origins.here(1).calls(), Origin.here(1).calls()))

    def descend(depth):
        look()
        if depth:
            descend(depth - 1)
            descend(0)

    def resumed():
        while True:
            yield look()

    def resume_elsewhere(generator):
        next(generator)

    descend(3)
    generator = resumed()
    next(generator)
    resume_elsewhere(generator)
    next(generator)
    assert len({tuple(afresh) for _, afresh in pairs}) == len(pairs) == 10
    assert all(in_turn == afresh for in_turn, afresh in pairs)


def test_a_compiled_caller_is_found_among_shared_ones():
    origins = OriginsInTurn()

    def look():
        return [origins.here(), Origin.here()]

    with torch.compiler.set_stance("force_eager"):
        plain, compiled = look(), torch.compile(look)()
    assert not any_is_compiled(plain)
    assert all(any_is_compiled([*plain, origin]) for origin in compiled)
