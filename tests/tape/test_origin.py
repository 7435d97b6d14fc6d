from gradaudit.tape.origin import Origin, OriginsInTurn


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
