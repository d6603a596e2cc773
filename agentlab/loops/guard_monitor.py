"""Enforcement of `Guards` during one execution of a loop."""

import json
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from agentlab import threads
from agentlab.callables import takes_run
from agentlab.errors import TrialError, UsageError
from agentlab.loops.guards import Guards
from agentlab.loops.history import ConversationTurn
from agentlab.plain import digest_value
from agentlab.run import Run
from agentlab.statuses import INFRASTRUCTURE, MALFORMED_CALL, POSSIBLY_EXECUTED
from agentlab.tools import ToolCall, ToolResult, Tools, tool
from agentlab.trace import Message, Span

_DEFAULT_CHECK_INTERVAL = 3
_MAX_DETAILED_CALLS = 12


# No docstring: a tool's docstring is sent to the model.
async def hand_over(run: Run, reason: Annotated[str, Field(max_length=200)]) -> None:
    run.hand_over(reason)


class GuardMonitor:
    """Executes a loop's calls to `tools` for `task` in `run`, and enforces `guards`.

    Each call and its result are added to `turn`.

    Attributes:
        tools: The loop's tools, with `hand_over` if `guards.out_of_scope` is set.
        history: Every call so far, with its result.
    """

    def __init__(
        self, run: Run, task: Any, tools: Tools, guards: Guards | None, turn: ConversationTurn
    ) -> None:
        self._run = run
        self._turn = turn
        self._task = task
        self._guards = guards or Guards()
        if not isinstance(tools, Tools):
            raise UsageError(f"A loop takes Tools, as in Tools(add, search), not {tools!r}.")
        if not isinstance(self._guards, Guards):
            raise UsageError(f"guards= takes Guards, as in Guards(checks=[f]), not {guards!r}.")
        if scope := self._guards.out_of_scope:
            description = f"Pass the request to a person. Use it for: {scope}"
            tools = Tools(tools, tool(hand_over, risk="read", description=description))
        self.tools = tools
        self.history: list[tuple[ToolCall, ToolResult]] = []
        self._results_by_call: dict[tuple[str, str], list[ToolResult]] = {}
        self._recent_call_counts: Counter[tuple[str, str]] = Counter()
        self._refusal_counts: Counter[str] = Counter()
        self._bad_turn_count = 0
        self._redo_count = 0
        self._last_check_in_step = 0

    def select_tools(self, names: Sequence[str]) -> Tools:
        """Return the tools in `names`, and `hand_over` if it is enabled."""
        if self._guards.out_of_scope:
            return self.tools.only(*names, "hand_over")
        return self.tools.only(*names)

    async def execute_calls(
        self, calls: Sequence[ToolCall], tools: Tools | None = None, message: Message | None = None
    ) -> list[ToolResult]:
        """Execute `calls` and return their results, or raise TrialError at a guard's limit.

        `tools` restricts the callable tools, and defaults to all of the loop's tools. `message` is
        the reply that requested the calls.
        """
        for call in calls:
            self._check_call_limits(call)
        if resent := self.find_resent_writes(calls):
            calls = [replace(call, is_resent=index in resent) for index, call in enumerate(calls)]
        offered = self.tools if tools is None else tools
        ask_again = self._guards.refusals is None
        results: list[ToolResult] = []
        try:
            await offered.execute_model_calls(
                self._run, calls, self._task, ask_again, self._turn.sources, results
            )
        finally:
            self._turn.add_calls(calls, results, message)
        for call, result in zip(calls, results, strict=True):
            self.history.append((call, result))
            self._results_by_call[_get_call_key(call)].append(result)
            if result.status == "not_approved":
                self._refusal_counts[call.name] += 1
        for result in results:
            if result.status in INFRASTRUCTURE:  # Further model calls could not be scored.
                raise TrialError(result.status, result.error or result.status)
        if all(result.status in MALFORMED_CALL for result in results):
            self.record_unusable_reply(results[0].status, results[0].error or "")
        else:
            self._bad_turn_count = 0
        return results

    def find_resent_writes(self, calls: Sequence[ToolCall]) -> list[int]:
        """Return the indices of the first writes in `calls`, if they repeat the last 2 or more.

        A call with empty `arguments`, which are not known yet, matches any call to its tool.
        """
        indices = [index for index, call in enumerate(calls) if self.tools.is_write(call.name)]
        if len(indices) < 2:
            return []
        executed = [
            c for c, result in self.history if result.success and self.tools.is_write(c.name)
        ]
        for count in range(min(len(indices), len(executed)), 1, -1):
            pairs = zip((calls[index] for index in indices), executed[-count:], strict=False)
            if all(
                _get_call_key(new) == _get_call_key(old)
                or (not new.arguments and new.name == old.name)
                for new, old in pairs
            ):
                return indices[:count]
        return []

    def record_unusable_reply(self, status: str, problem: str) -> None:
        """Count an unusable reply. Above `bad_turns`, raise with `status` and `problem`."""
        self._bad_turn_count += 1
        if _exceeds_limit(self._bad_turn_count, self._guards.bad_turns):
            raise self.create_error(
                status, f"{self._bad_turn_count} unusable replies in a row: {problem}"
            )

    async def validate_answer(self, answer: Any) -> str | None:
        """Return a retry prompt if a check rejects `answer`, or None if all accept it."""
        for check in self._guards.checks:
            verdict = await self._call_hook(check, answer)
            name = getattr(check, "__name__", "a check")
            if not isinstance(verdict, str | None) and verdict not in (True, False):
                raise UsageError(f"{name} must return True, False, None or text, not {verdict!r}.")
            if isinstance(verdict, str):
                problem = verdict
            elif verdict is None or verdict:
                problem = ""
            else:
                problem = f"It failed the check {name}."
            if not problem:
                continue
            # `problem` may quote the reply, and span names are exported without content=True.
            with self._run.step(Span("step", f"{name} objected", notes=[problem])):
                pass
            self._redo_count += 1
            if self._redo_count > self._guards.redos:
                raise self.create_error("blocked", f"The answer was blocked. {problem}")
            return f"That answer cannot be sent. {problem} Answer again."
        return None

    async def run_check_in(self, step_count: int) -> str | None:
        """Run the check-in if one is due at `step_count`, and return its advice, if any."""
        guards = self._guards
        interval = guards.check_every
        if interval is None and guards.check_in:
            interval = _DEFAULT_CHECK_INTERVAL
        if interval is None or step_count - self._last_check_in_step < interval:
            return None
        self._last_check_in_step = step_count
        if guards.check_in:
            verdict = await self._call_hook(guards.check_in, self.format_progress())
        else:
            verdict = await self._run.human(
                f"{self.format_progress()} Carry on?", bool, topic="check_in"
            )
        if isinstance(verdict, str):
            return verdict
        if verdict is not None and not verdict:
            raise self.create_error(
                "called_off", f"Called off at the check-in after {step_count} steps."
            )
        return None

    def format_progress(self) -> str:
        """Return a summary of the calls so far, in which older calls are only counted."""
        lines = [
            textwrap.shorten(f"{call} gave {result.text()}"[:400], 200, placeholder=" …")
            for call, result in self.history[-_MAX_DETAILED_CALLS:]
        ]
        earlier = Counter(call.name for call, _ in self.history[:-_MAX_DETAILED_CALLS])
        lines[:0] = [f"{name} x{count}" for name, count in earlier.items()]
        return f"So far: {'; '.join(lines) or 'no tool was called'}."

    def create_error(self, status: str, reason: str) -> TrialError:
        """Return a TrialError with `status`, whose message is `reason` and the progress."""
        return TrialError(status, f"{reason} {self.format_progress()}")

    def _check_call_limits(self, call: ToolCall) -> None:
        guards = self._guards
        call_key = _get_call_key(call)
        if _exceeds_limit(self._refusal_counts[call.name] + 1, guards.refusals):
            raise self.create_error(
                "not_approved", f"The model kept to {call.name} after a refusal."
            )
        if guards.ping_pong and self._is_ping_pong(call, guards.ping_pong):
            other = self.history[-1][0].name
            raise self.create_error(
                "ping_pong", f"The model went to and fro: {call.name}, {other}."
            )
        if call_key not in self._results_by_call:  # A new call may change earlier calls' results.
            self._results_by_call[call_key] = []
            self._recent_call_counts.clear()
        self._recent_call_counts[call_key] += 1
        earlier = self._results_by_call[call_key]
        has_constant_result = (
            guards.repeats
            and len(earlier) >= guards.repeats
            and len({_digest_result(r) for r in earlier[-guards.repeats :]}) == 1
        )
        if has_constant_result or _exceeds_limit(
            self._recent_call_counts[call_key], guards.repeats
        ):
            statuses = {result.status for result in earlier}
            status = "loop"
            if len(statuses) == 1 and all(map(_is_call_failure, statuses)):
                status = statuses.pop()
            raise self.create_error(status, f"The model kept making the same call to {call.name}.")

    def _is_ping_pong(self, call: ToolCall, round_trips: int) -> bool:
        recent = self.history[-2 * round_trips :]
        names = [previous_call.name for previous_call, _ in recent] + [call.name]
        if len(recent) < 2 * round_trips or names[0] == names[1] or names[2:] != names[:-2]:
            return False
        if not any(result.success for _, result in recent):
            return True
        outcomes = [
            (_get_call_key(previous_call), _digest_result(result))
            for previous_call, result in recent
        ]
        return outcomes[2:] == outcomes[:-2] and _get_call_key(call) == outcomes[0][0]

    async def _call_hook(self, function: Callable[..., Any], value: Any) -> Any:
        arguments = (self._run, value) if takes_run(function) else (value,)
        return await threads.await_if_needed(function(*arguments))


def _is_call_failure(status: str) -> bool:
    """Return whether `status` explains a repeated call better than "loop" does."""
    return status in MALFORMED_CALL or status in POSSIBLY_EXECUTED or status == "not_approved"


def _digest_result(result: ToolResult) -> tuple[str, str]:
    return result.text(), digest_value(result.data)


def _exceeds_limit(count: int, limit: int | None) -> bool:
    return limit is not None and count > limit


def _get_call_key(call: ToolCall) -> tuple[str, str]:
    return call.name, json.dumps(call.data, sort_keys=True)
