"""A watch for Lightning's Trainer."""

from lightning.pytorch import Callback, LightningModule, Trainer

from gradaudit.integrations.callback import WatchingCallback


class WatchCallback(WatchingCallback, Callback):
    """Pass it in ``callbacks=``, and read its ``report`` afterwards."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(pl_module, trainer.optimizers, _steps_so_far(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop(type(exception))


def _steps_so_far(trainer: Trainer) -> int:
    """Lightning counts the steps of several optimizers one by one, and a watch together."""
    return trainer.global_step // max(len(trainer.optimizers), 1)
