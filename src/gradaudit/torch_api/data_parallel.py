"""Recognises ``nn.DataParallel`` on several devices, whose forward no recording can follow.

It copies a module to each device, runs each replica in a new thread, and gathers the outputs.
Torch's modes belong to one thread. With one device there is neither a replica nor a thread.
"""

from collections.abc import Sequence

from torch.autograd.graph import Node
from torch.nn.parallel._functions import Broadcast, Gather

from gradaudit.torch_api import private

UNSEEN_REPLICAS = (
    "the forward under DataParallel: its replicas run in other threads; use one GPU, as with "
    "CUDA_VISIBLE_DEVICES=0, or one process for each, as with torchrun or accelerate launch"
)
# The modules that copy weights to the replicas, and that hand them inputs and collect outputs.
REPLICATE, SCATTER_GATHER = "torch.nn.parallel.replicate", "torch.nn.parallel.scatter_gather"
_NODES_AROUND_REPLICAS = {Broadcast._backward_cls, Gather._backward_cls}


def has_replicas_in_threads(nodes: Sequence[Node]) -> bool:
    """Whether the graph with these nodes passes through replicas that ran in several threads.

    Each thread numbers its nodes from 0, so then some share a number.
    """
    if _NODES_AROUND_REPLICAS.isdisjoint(map(type, nodes)):
        return False
    numbers = [private.node_sequence(n) for n in nodes if type(n) is not private.LeafNode]
    return len(set(numbers)) < len(numbers)
