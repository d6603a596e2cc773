"""A user who is played by a model, on a run of its own."""

import asyncio
from typing import Any

from agentlab.cases.case import Case
from agentlab.errors import TrialError
from agentlab.plain import to_text
from agentlab.run import Question, Run
from agentlab.run.budget import Budget
from agentlab.run.questions import ScriptedPerson
from agentlab.trace import Message

DEFAULT_MAX_TURNS = 20
END_MARKER = "[END]"
_MAX_CALLS_PER_MESSAGE = 10  # covers the retries of an empty or invalid reply
_SYSTEM = (
    "You play a user who is chatting with an agent. Write only the user's next message, in one or "
    "two short sentences. Give details when they are needed, and invent none. When your goal is "
    f"met or cannot be met, reply with only {END_MARKER}\n\nYour private instructions: "
)
_GREETING = "Hello! How can I help you?"  # Many chat templates require a user message first.


def create_user_budget(case: Case) -> Budget:
    """Return the limits of the run that simulates the user of `case`."""
    call_count = _MAX_CALLS_PER_MESSAGE * (case.max_turns or DEFAULT_MAX_TURNS)
    return Budget(calls=call_count, steps=call_count)


class SimulatedUser(ScriptedPerson):
    """Follows the `user_instructions` of `case`, with model calls on `run`.

    The model sees only what the agent said to the user. Roles are reversed in its prompt.
    """

    def __init__(self, case: Case, run: Run) -> None:
        super().__init__(case.answers)
        self._run = run
        self._max_turns = case.max_turns or DEFAULT_MAX_TURNS
        self._remaining_count = self._max_turns - 1
        self._has_left = False
        self._lock = asyncio.Lock()  # Concurrent tool calls may each ask a question.
        self._messages: list[Message] = [
            {"role": "system", "content": f"{_SYSTEM}{case.user_instructions}"}
        ]
        self._append_exchange(_GREETING, case.input)

    async def get_next_message(self, question: Question) -> Any:
        """Return the model's reply to `question`, or None if the conversation has ended."""
        async with self._lock:
            if self._has_left:
                return None
            if self._remaining_count <= 0:
                self._run.note(f"The conversation reached max_turns={self._max_turns}.")
                self._has_left = True
                return None
            try:
                message = await self._request_message(question)
            except TrialError as error:
                problem = f"The simulated user failed ({error.status}): {error}"
                raise TrialError("user_error", problem, error.details) from None
            self.override_answer(question, message)
            return message

    def override_answer(self, question: Question, answer: Any) -> None:
        """Add `question` and `answer` to what the model has seen."""
        if self.has_answer(question):
            super().override_answer(question, answer)
            return
        self._remaining_count -= 1
        self._has_left |= answer is None
        self._append_exchange(question.text, answer)

    def _append_exchange(self, agent_text: str, user_message: Any) -> None:
        self._messages += [
            _build_agent_message(agent_text),
            {"role": "assistant", "content": to_text(user_message)},
        ]

    async def _request_message(self, question: Question) -> Any:
        messages = [*self._messages, _build_agent_message(question.text)]
        if not (question.ends_turn or question.answer_type is str):
            return await self._run.ask(messages, question.answer_type, name="user")
        reply = await self._run.chat(messages, name="user")
        text, marker, _ = reply.text.partition(END_MARKER)
        if not marker and (reply.cut_off or not text.strip()):
            raise TrialError(reply.status_if_unusable, "Its message was blank or cut off.")
        # Text beside the marker may be a last request, such as "Yes, do it", so it is delivered.
        self._has_left = bool(marker)
        return text.strip() if any(map(str.isalnum, text)) or not marker else None


def _build_agent_message(text: str) -> Message:
    return {"role": "user", "content": text.strip() or "(no reply)"}
