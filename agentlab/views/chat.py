"""The messages that a user and an agent exchanged, as chat bubbles."""

from collections.abc import Iterable
from typing import Any

from markupsafe import Markup

from agentlab.trace import Span, Trace
from agentlab.views.markup import render_template

ChatMessage = tuple[str, Any]  # the speaker and the text


def is_conversation(trace: Trace) -> bool:
    """Return whether the run of `trace` called `reply_to_user`."""
    return any(span.ends_turn for span in trace.spans)


def list_messages(spans: Iterable[Span], user_label: str = "user") -> list[ChatMessage]:
    """Return the replies, questions and answers in `spans`. `user_label` names the user."""
    messages: list[ChatMessage] = []
    for span in spans:
        if span.kind == "human":
            messages.append(("agent", span.input))
            if span.output is not None:
                messages.append((user_label, span.output))
    return messages


def render_messages(messages: Iterable[ChatMessage], text_limit: int = 20_000) -> Markup:
    """Return `messages` as HTML for the "chat" stylesheet, each cut to `text_limit` characters."""
    texts = [
        (speaker, ("No", "Yes")[text] if isinstance(text, bool) else text)
        for speaker, text in messages
    ]
    return render_template("messages.html", messages=texts, limit=text_limit)
