"""Finds copies of weights that the loss reads although the weights have moved on."""

from gradaudit.numerics.tensors import same_bits
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.builder import TapeBuilder
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.tracked import Tracked

_COPIES = ("ToCopyBackward", "CloneBackward")


def stale_copies(builder: TapeBuilder, inventory: Inventory) -> dict[Tracked, Origin]:
    """Each such weight, with the place that reads its copy."""
    stale = {}
    differentiated = builder.tape.differentiated() if builder.older_nodes else set()
    for value, node in builder.older_nodes.items():
        readers = [op for op in value.consumers if not differentiated.isdisjoint(op.outputs)]
        if value not in differentiated or not readers or not node.name().startswith(_COPIES):
            continue
        source = getattr(node.next_functions[0][0], "variable", None)
        parameter = None if source is None else inventory.get(source)
        if parameter is None or value.stored is None or parameter.weight.shape != value.shape:
            continue
        if not same_bits(value.recorded, parameter.weight.to(value.device, value.dtype)):
            stale[parameter] = readers[0].origin
    return stale
