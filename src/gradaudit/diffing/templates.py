"""Renders a chat as transformers does, in a worker: a template is a program."""

from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from gradaudit.diffing.worker import LimitError

_MOST_TEMPLATE_GROWTH, _MOST_TEMPLATE_TEXT = 16, 2**17  # times the chat, and characters beyond that


def render(template: str, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
    text = render_jinja_template([messages], chat_template=template, **options)[0][0]
    given = len(repr((template, messages, options)))
    limit = _MOST_TEMPLATE_TEXT + _MOST_TEMPLATE_GROWTH * given
    if len(text) > limit:
        raise LimitError(f"writes more than the limit of {limit:,} characters for one chat")
    return str(text)
