"""What a run says to a person, and a person who answers from a script."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from agentlab.errors import TrialError
from agentlab.models import structured_output
from agentlab.models.output_schema import Schema, get_output_schema
from agentlab.plain import to_data, to_text
from agentlab.trace import REPLY_TOPIC

_YES_OR_NO = re.compile(r"\s*(?:(yes)|no)(?:\s*[,.!]|\s+(?:please|thanks?)\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    """A question with its `text`, the `topic` that a case can script, and its answer type."""

    text: str
    topic: str
    answer_type: Any = field(repr=False)

    def __str__(self) -> str:
        return self.text

    @property
    def ends_turn(self) -> bool:
        """Whether `text` is from `run.reply_to_user`, so the answer is the next message or None."""
        return self.topic == REPLY_TOPIC

    @property
    def schema(self) -> Schema:
        """The JSON Schema of an answer."""
        return get_output_schema(self.answer_type).adapter.json_schema()

    def check(self, answer: Any) -> Any:
        """Return `answer` as the expected type, or raise ValueError."""
        if self.ends_turn:
            return to_data(answer)
        schema = get_output_schema(self.answer_type)
        try:
            return structured_output.validate_output(to_data(answer), schema, [])
        except structured_output.OutputParseError as error:
            problem = f"{to_text(answer)!r} does not answer {self.text!r} ({error.problem})."
            raise ValueError(problem) from None


Person = Callable[[Question], Any]


class ScriptedPerson:
    """A person whose words are written in advance.

    Args:
        answers: The answers to `run.human`, as a list in order or a dict by topic.
        user_turns: The later messages of a conversation. They also answer each question that
            `answers` does not cover.
    """

    def __init__(self, answers: list[Any] | dict[str, Any], user_turns: Iterable[Any] = ()) -> None:
        self._answers_by_topic = answers if isinstance(answers, dict) else {}
        self._answers = deque(answers if isinstance(answers, list) else ())
        self._user_turns = deque(user_turns)

    async def answer_question(self, question: Question) -> Any:
        """Return the answer to `question`, or raise TrialError if there is none."""
        if self.has_answer(question):
            return self._pop_answer(question)
        message = await self.get_next_message(question)
        if message is None and not question.ends_turn:
            raise TrialError("needs_input", f"Nobody answered ({question.topic}): {question.text}")
        return message

    def has_answer(self, question: Question) -> bool:
        """Return whether `answers` covers `question`."""
        is_covered = question.topic in self._answers_by_topic or bool(self._answers)
        return is_covered and not question.ends_turn

    def _pop_answer(self, question: Question) -> Any:
        if question.topic in self._answers_by_topic:
            return self._answers_by_topic[question.topic]
        return self._answers.popleft()

    async def get_next_message(self, question: Question) -> Any:
        """Return the user's next message in reply to `question`, or None if there is none."""
        if not self._user_turns:
            return None
        message = self._user_turns.popleft()
        is_text_for_bool = isinstance(message, str) and question.answer_type is bool
        if is_text_for_bool and (match := _YES_OR_NO.match(message)):
            return bool(match[1])
        return message

    def override_answer(self, question: Question, answer: Any) -> None:
        """Continue as if this person had given `answer` to `question`, as a fork requires."""
        if self.has_answer(question):
            self._pop_answer(question)
        elif self._user_turns:
            self._user_turns.popleft()
