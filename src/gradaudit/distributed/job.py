"""Ties a watch to torch.distributed, whose process group may be made at any time."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch.distributed as dist

from gradaudit.distributed.ranks import Ranks
from gradaudit.live.backward_hook import after_each_call
from gradaudit.torch_api import distributed
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.watching.monitor import Monitor
from gradaudit.watching.peers import Peers
from gradaudit.watching.run_header import launched_rank
from gradaudit.watching.verdict import Decision


class _NotJoinedYet(Peers):
    def __init__(self, join: Callable[[], Ranks]) -> None:
        self._join = join

    def refreshed(self) -> Peers:
        return self._join() if distributed.is_initialized() else self


def current_rank() -> int | None:
    return dist.get_rank() if distributed.world_size() > 1 else launched_rank()


def attach_to_job(monitor: Monitor, deliver: Callable[[Decision], None], stack: ExitStack) -> None:
    """Give the monitor its ranks as soon as there is a process group, until the stack is closed."""
    if not dist.is_available():
        return

    def group_made(*_: Any) -> None:
        """Plan again for a group that comes after the optimizer, as DeepSpeed's does."""
        if monitor.work.is_users_turn() and not isinstance(monitor.peers, Ranks):
            monitor.recorder.discard()  # its tape would not follow collectives
            monitor.plan_again()

    def around_join(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def __exit__(join: Any, kind: Any, *details: Any) -> Any:
            ranks = monitor.peers
            if kind is not None or not isinstance(ranks, Ranks) or not monitor.work.is_users_turn():
                return original(join, kind, *details)
            ranks.run_out_of_batches()
            result = original(join, kind, *details)
            ranks.catch_up()
            return result

        return __exit__

    monitor.peers = _NotJoinedYet(lambda: Ranks(monitor, deliver, stack))
    patches = {Patch.SET_DEFAULT_GROUP: after_each_call(group_made), Patch.JOIN_EXIT: around_join}
    stack.enter_context(applied(patches))
