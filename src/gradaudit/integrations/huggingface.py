"""A watch for the Hugging Face Trainer, and the trainers built on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.integrations.integration_utils import (
    INTEGRATION_TO_CALLBACK,
    DVCLiveCallback,
    TensorBoardCallback,
)

from gradaudit.integrations.callback import WatchingCallback
from gradaudit.integrations.metrics import FINDINGS_TAG, Metrics


class WatchCallback(WatchingCallback, TrainerCallback):
    """Pass it in ``callbacks=``, and read its ``report`` afterwards."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._trainer: Trainer | None = None  # while it trains
        self._late_error: Exception | None = None
        _follow_each_training()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        loggers = [partial(_log, trainer, each) for each in _loggers_of(trainer)] if trainer else []
        self._start(kwargs["model"], kwargs["optimizer"], state.global_step, loggers)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._write(is_logging_step=control.should_log)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._checkpoint()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
        error, self._late_error = self._late_error, None
        if error is not None:
            raise error


class _EndsWatchEarly(TrainerCallback):
    """Comes before the loggers, which close at the end. An error waits until they have closed."""

    def __init__(self, callback: WatchCallback) -> None:
        self._callback = callback

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            self._callback._stop()
        except Exception as error:
            self._callback._late_error = error


def _loggers_of(trainer: Trainer) -> list[TrainerCallback]:
    """Those that ``report_to`` can name. DVCLive would count each of our writes as a step."""
    kinds = tuple(INTEGRATION_TO_CALLBACK.values())
    loggers: list[Any] = [c for c in trainer.callback_handler.callbacks if isinstance(c, kinds)]
    return [logger for logger in loggers if not isinstance(logger, DVCLiveCallback)]


def _log(trainer: Trainer, logger: TrainerCallback, metrics: Metrics) -> None:
    """Not through ``Trainer.log``, which also prints, and adds a row to the run's history."""
    logs: dict[str, float | str] = dict(metrics.scalars)
    if metrics.text and isinstance(logger, TensorBoardCallback):
        logs[FINDINGS_TAG] = metrics.text
    logger.on_log(trainer.args, trainer.state, trainer.control, logs=logs, model=trainer.model)


@cache
def _follow_each_training() -> None:
    """The Trainer tells a callback neither of the other callbacks nor of an exception."""
    original = Trainer.train

    @wraps(original)
    def train(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        with _followed(trainer):
            return original(trainer, *args, **kwargs)

    Trainer.train = train  # type: ignore[method-assign,assignment]


@contextmanager
def _followed(trainer: Trainer) -> Iterator[None]:
    handler = trainer.callback_handler
    ours = [callback for callback in handler.callbacks if isinstance(callback, WatchCallback)]
    enders = [_EndsWatchEarly(callback) for callback in ours]
    handler.callbacks[:0] = enders
    for callback in ours:
        callback._trainer = trainer
    try:
        yield
    except BaseException as error:
        for callback in handler.callbacks:
            if isinstance(callback, WatchCallback):
                callback._stop(type(error))  # a watch must not outlive its run
        raise
    finally:
        handler.callbacks[:] = [other for other in handler.callbacks if other not in enders]
        for callback in ours:
            callback._trainer = callback._late_error = None
