"""A watch for the Hugging Face Trainer, and the trainers built on it."""

from typing import Any

from transformers import TrainerCallback

from gradaudit.integrations.callback import WatchingCallback


class WatchCallback(WatchingCallback, TrainerCallback):
    """Pass it in ``callbacks=``, and read its ``report`` afterwards."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(kwargs["model"], kwargs["optimizer"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
