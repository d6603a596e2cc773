"""Render a job in a notebook: a chat box, a form for its pending question, or its final status."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
from markupsafe import Markup

from agentlab.plain import to_text
from agentlab.run import Question
from agentlab.trace import Span
from agentlab.views import chat
from agentlab.views.markup import render_styles, wrap_html
from agentlab.views.progress import has_front_end
from agentlab.views.snapshot import display_widget, wrap_snapshot

if TYPE_CHECKING:
    from agentlab.jobs import Job

_TEXT = Markup('<div style="white-space: pre-wrap; line-height: 1.5"><b>{}</b> {}</div>')
_DOUBLE_CLICK_SECONDS = 0.8


def build_job_bundle(job: "Job") -> dict[str, Any]:
    """Return the MIME bundle of `job`, with a widget if it has a pending question."""
    snapshot = _build_snapshot(job)
    return dict(JobView(job)._repr_mimebundle_()) | snapshot if job.question else snapshot


def _build_snapshot(job: "Job") -> dict[str, Any]:
    return {"text/plain": repr(job), "text/html": _render_job(job)}


def display_job(job: "Job") -> None:
    """Display `job`, in a widget if it has a pending question."""
    from IPython.display import display

    if not job.question:
        display(_build_snapshot(job), raw=True)  # type: ignore[no-untyped-call]
    # With no front end there are no updates, because nbval would not apply them.
    elif handle := display_widget(JobView(job), _build_snapshot(job), has_front_end()):
        job.watchers.append(lambda: handle.update(wrap_snapshot(_build_snapshot(job)), raw=True))


def _render_job(job: "Job", unprocessed: Sequence[chat.ChatMessage] = ()) -> str:
    """Return the status of `job`, after its conversation and the `unprocessed` messages, if any."""
    if not chat.is_conversation(job.trace):
        return _render_status(job)
    messages = [("user", job.input), *chat.list_messages(job.trace.spans), *unprocessed]
    # The outer element is a reversed column, which keeps it scrolled to the latest message.
    log = Markup('<div class="chat"><div>{}</div></div>').format(chat.render_messages(messages))
    html = str(wrap_html(render_styles("chat"), log))
    if job.question:
        return html
    return html + (str(_TEXT.format("ended", "")) if job.status == "ok" else _render_status(job))


def _render_status(job: "Job") -> str:
    detail = job.question or job.error or job.output
    text = "" if detail is None else str(detail)
    # Split, so that two amounts in dollars are not typeset as mathematics.
    escaped = Markup("<span>$</span>").join(text.split("$"))
    return str(_TEXT.format(f"{job.status}:" if text else job.status, escaped))


class JobView(widgets.VBox):  # type: ignore[misc]
    """A form that answers the pending questions of `job`, and sends the messages of its user."""

    def __init__(self, job: "Job") -> None:
        self._job = job
        self._loop = asyncio.get_running_loop()
        self._displayed_question: Question | None = None
        self._has_answered = False
        self._submitted: Question | None = None
        self._last_sent: tuple[Span, Any] | None = None  # a reply, and the message after it
        self._chat_controls: list[Any] = []
        self.text = widgets.HTML()
        self.form = widgets.HBox()
        self.problem = widgets.Label()
        super().__init__([self.text, self.form, self.problem])
        self.add_class("agentlab-job")
        job.watchers.append(self._refresh_form)
        self._refresh_form()

    def _refresh_form(self) -> None:
        job = self._job
        question = job.question
        unprocessed = []
        if self._last_sent and self._last_sent[0].status == "running":
            unprocessed.append(("user", self._last_sent[1]))
        self.text.value = _render_job(job, unprocessed)
        is_chat_shown = self._displayed_question is not None and self._displayed_question.ends_turn
        if is_chat_shown and job.status == "running":
            return  # The text box stays, so that it keeps the focus and any draft.
        if question is not self._displayed_question:
            self._displayed_question = question
            self.problem.value = ""
            controls = self._build_controls(question) if question else []
            if self._has_answered and not (question and question.ends_turn):
                self._disable_temporarily(controls)
            self.form.children = controls

    def _disable_temporarily(self, controls: list[Any]) -> None:
        """Keep the second click of a double click from reaching the next question's button."""
        for button in controls:
            if isinstance(button, widgets.Button):
                button.disabled = True
                self._loop.call_later(_DOUBLE_CLICK_SECONDS, setattr, button, "disabled", False)

    def _build_controls(self, question: Question) -> list[Any]:
        if question.ends_turn:
            self._chat_controls = self._chat_controls or self._build_chat_controls()
            return self._chat_controls
        schema = question.schema
        if schema.get("type") == "boolean":
            choices = [("Yes", True), ("No", False)]
        else:
            choices = [(to_text(value), value) for value in schema.get("enum", ())]
        if choices:
            return [
                self._create_button(label, question, lambda v=value: v) for label, value in choices
            ]
        is_string = schema.get("type") == "string"
        hint = schema.get("format", "text") if is_string else to_text(schema)
        box = widgets.Text(placeholder=hint, layout={"width": "32em"})

        def parse_input() -> Any:
            with suppress(ValueError):
                return box.value if is_string else json.loads(box.value)
            return box.value

        send = self._create_button("Send", question, parse_input)
        _click_on_enter(box, send)
        return [box, send]

    def _build_chat_controls(self) -> list[Any]:
        box = widgets.Text(placeholder="Message", layout={"width": "32em"})
        send = widgets.Button(description="Send", layout={"width": "auto"})
        end = widgets.Button(description="End conversation", layout={"width": "auto"})
        send.on_click(lambda _: self._schedule_task(self._send_message(box, box.value)))
        end.on_click(lambda _: self._schedule_task(self._send_message(box, None)))
        _click_on_enter(box, send)
        return [box, send, end]

    async def _send_message(self, box: Any, text: str | None) -> None:
        """Send `text` from `box`, or end the conversation if it is None."""
        question = self._job.question
        if not (question and question.ends_turn) or (text is not None and not text.strip()):
            return
        if text is not None:
            box.value = ""
            reply = next(span for span in reversed(self._job.trace.spans) if span.ends_turn)
            self._last_sent = (reply, text)
        await self._submit_answer(question, text)

    def _schedule_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        # A front end may deliver clicks on another thread.
        asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _create_button(self, label: str, question: Question, get_value: Callable[..., Any]) -> Any:
        button = widgets.Button(description=label, layout={"width": "auto"})
        button.on_click(lambda _: self._schedule_task(self._submit_answer(question, get_value())))
        return button

    async def _submit_answer(self, question: Question, value: Any) -> None:
        if question is not self._job.question or question is self._submitted:
            return
        self._submitted = question
        self._has_answered = True
        try:
            await self._job.answer(value)
        except Exception as error:
            self._submitted = None
            self.problem.value = str(error)


def _click_on_enter(box: Any, button: Any) -> None:
    box.on_msg(lambda _, message, __: message.get("event") == "submit" and button.click())
