"""A watch for Lightning's Trainer."""

from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from gradaudit.integrations.callback import WatchingCallback
from gradaudit.integrations.metrics import FINDINGS_TAG, Metrics


class WatchCallback(WatchingCallback, Callback):
    """Pass it in ``callbacks=``, and read its ``report`` afterwards."""

    _last_step = 0  # the trainer's, when the last batch had ended

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loggers = [partial(_log, trainer, logger) for logger in trainer.loggers]
        self._start(pl_module, trainer.optimizers, _steps_so_far(trainer), loggers)
        self._last_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """A batch that only accumulates its gradient is no step."""
        earlier, step = self._last_step, trainer.global_step
        gap = trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._last_step = step
        if step > earlier:
            self._write(is_logging_step=gap > 0 and step // gap > earlier // gap)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._checkpoint()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop(type(exception))


def _steps_so_far(trainer: Trainer) -> int:
    """Lightning counts the steps of several optimizers one by one, and a watch together."""
    return trainer.global_step // max(len(trainer.optimizers), 1)


def _log(trainer: Trainer, logger: Logger, metrics: Metrics) -> None:
    """Not through ``LightningModule.log``, whose values other callbacks would see."""
    if not trainer.is_global_zero:
        return
    logger.log_metrics(dict(metrics.scalars), step=trainer.global_step)
    if metrics.text and isinstance(logger, TensorBoardLogger):
        logger.experiment.add_text(FINDINGS_TAG, metrics.text, trainer.global_step)
