"""A watch for the Hugging Face Trainer, and the trainers built on it."""

from functools import cache, wraps
from typing import Any

from transformers import Trainer, TrainerCallback

from gradaudit.integrations.callback import WatchingCallback


class WatchCallback(WatchingCallback, TrainerCallback):
    """Pass it in ``callbacks=``, and read its ``report`` afterwards."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _end_watches_on_exceptions()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(kwargs["model"], kwargs["optimizer"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()


@cache
def _end_watches_on_exceptions() -> None:
    """The Trainer tells no callback of an exception, and a watch must not outlive its run."""
    original = Trainer.train

    @wraps(original)
    def train(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(trainer, *args, **kwargs)
        except BaseException as error:
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, WatchCallback):
                    callback._stop(type(error))
            raise

    Trainer.train = train  # type: ignore[method-assign,assignment]
