"""The `Tools` collection, through which every tool call is executed."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import wraps
from itertools import groupby
from typing import Any, TypeVar, cast

from agentlab.errors import TrialError, UsageError
from agentlab.plain import to_text
from agentlab.run import Run
from agentlab.threads import AsyncFunction, must_await
from agentlab.tools import policy
from agentlab.tools.execution import execute_tool
from agentlab.tools.grounding import GroundingSources
from agentlab.tools.history import create_span_input
from agentlab.tools.policy import ToolCallRejected
from agentlab.tools.result import ToolCall, ToolResult
from agentlab.tools.resuming import has_legacy_rules
from agentlab.tools.tool import Tool, ToolOptions, tool
from agentlab.trace import Message, Span

T = TypeVar("T")
_DEFAULT_OPTIONS = ToolOptions()


def check_usage(example: str) -> Callable[[AsyncFunction], AsyncFunction]:
    """Raise UsageError with `example` if a call has the wrong arguments or no `Run`."""

    def decorate(function: AsyncFunction) -> AsyncFunction:
        signature = inspect.signature(function)
        run_index = list(signature.parameters).index("run")
        name = function.__qualname__

        @wraps(function)
        def call_checked(*args: Any, **kwargs: Any) -> Any:
            run = args[run_index] if len(args) > run_index else kwargs.get("run")
            if not isinstance(run, Run):
                raise UsageError(
                    f"{name} takes the run first, not {type(run).__name__}. Write: {example}"
                )
            try:
                return function(*args, **kwargs)  # This only binds the arguments.
            except TypeError as error:
                raise UsageError(f"{error}. Write: {example}") from None

        return cast(AsyncFunction, call_checked)

    return decorate


class Tools:
    """A collection indexed by name. Each of `tools` is a function, a `Tool` or another `Tools`."""

    def __init__(self, *tools: "Callable[..., Any] | Tools") -> None:
        self._tools: dict[str, Tool] = {}
        self._proposal_names: set[str] = set()
        for item in tools:
            if isinstance(item, Tools):
                self._proposal_names |= item._proposal_names
                self._add_tools(item)
            elif callable(item):
                self._add_tools([item if isinstance(item, Tool) else tool(item)])
            else:
                raise UsageError(f"Tools takes functions, as in Tools(add, search), not {item!r}.")

    def _add_tools(self, tools: Iterable[Tool]) -> None:
        for member in tools:
            if member.name in self._tools:
                raise ValueError(f"Two tools are named {member.name!r}.")
            self._tools[member.name] = member

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __getitem__(self, name: str) -> Tool:
        if name not in self._tools:
            raise ValueError(self._format_unknown_tool(name))
        return self._tools[name]

    def __repr__(self) -> str:
        return f"Tools({', '.join(self._tools)})"

    def only(self, *names: str) -> "Tools":
        """Return the subset of tools in `names`."""
        return self._copy_with_tools(self[name] for name in dict.fromkeys(names))

    def wrapped(self, decorator: Callable[[Any], Any]) -> "Tools":
        """Return a copy with `decorator` applied to each tool. Tool options are preserved."""
        return self._copy_with_tools(
            tool(decorator(member), **dict(member.options)) for member in self
        )

    def proposing(self) -> "Tools":
        """Return a copy that executes only risk="read" tools. `proposals` lists other calls."""
        proposed = Tools(self)
        proposed._proposal_names = {member.name for member in self if member.risk != "read"}
        return proposed

    def is_write(self, name: str) -> bool:
        """Return whether the tool `name` exists and is declared as a write."""
        return name in self._tools and self._tools[name].writes

    def can_overlap(self, run: Run, name: str) -> bool:
        """Return whether a call to `name` may run concurrently with adjacent calls."""
        if has_legacy_rules(run):
            return not self.is_write(name)
        return name not in self._tools or self._tools[name].risk == "read"

    @must_await
    @check_usage('await tools.call(run, "name", {"parameter": value})')
    async def call(self, run: Run, name: str, arguments: Any = "") -> ToolResult:
        """Call the tool `name` with `arguments` in `run`. A failure is returned, not raised."""
        if not isinstance(name, str):
            raise UsageError(f"Tools.call takes the tool's name as a str, not {name!r}.")
        call = ToolCall(name, to_text(arguments).strip() or "{}")
        return await self._execute_call(run, call, sources=None, ask_again=True)

    async def execute_model_calls(
        self,
        run: Run,
        calls: Sequence[ToolCall],
        task: Any,
        ask_again: bool = False,
        earlier_messages: Sequence[Message] = (),
        results: list[ToolResult] | None = None,
    ) -> list[ToolResult]:
        """Execute the `calls` that a model requested in `run`, and return the results in order.

        Only tools with risk="read" run concurrently.

        Args:
            task, earlier_messages: Sources for `Grounded` arguments.
            ask_again: Request approval even for a call that was already refused.
            results: An empty list to fill, which keeps the results so far if an error is raised.
        """
        sources = GroundingSources(task, run.trace, earlier_messages)
        results = [] if results is None else results
        for overlaps, group in groupby(calls, lambda call: self.can_overlap(run, call.name)):
            if overlaps:
                results += await _gather_all(
                    [self._execute_call(run, call, sources, ask_again) for call in group]
                )
            else:
                for call in group:
                    results.append(await self._execute_call(run, call, sources, ask_again))
        return results

    async def _execute_call(
        self, run: Run, call: ToolCall, sources: GroundingSources | None, ask_again: bool
    ) -> ToolResult:
        span = Span("tool", call.name, "model" if sources else "code", input=call.data)
        called_tool = self._tools.get(call.name)
        notes: list[str] = []
        try:
            if called_tool is None:
                raise ToolCallRejected("unknown_tool", self._format_unknown_tool(call.name))
            policy.check_tool_scope(run, called_tool)
            arguments = await policy.validate_arguments(run, called_tool, call, sources, notes)
            span.input = create_span_input(called_tool, arguments)
            if call.name in self._proposal_names or (
                run.options.is_shadow and called_tool.risk != "read"
            ):
                raise ToolCallRejected(
                    "proposed", "Noted as a proposal for review. It was not carried out."
                )
            if sources:
                policy.check_repeated_write(run, called_tool, span, call.is_resent)
            if called_tool.confirm:
                await policy.require_approval(run, called_tool, span, ask_again)
                if sources:  # A concurrent branch may have executed it during the approval.
                    policy.check_repeated_write(run, called_tool, span, call.is_resent)
        except TrialError as error:
            with suppress(ToolCallRejected), run.step(span):  # Other errors end the run.
                raise
            result = ToolResult(False, error=str(error), status=error.status)
            if error.status == "proposed":
                result = ToolResult(True, note=str(error), status=error.status)
        else:
            span.repeatable = called_tool.repeatable
            with sources.track_call(span.input) if sources else nullcontext():
                result = await execute_tool(run, called_tool, arguments, span)
        for note in notes:
            result = result.add_note(note)
        shown = result.shorten_text(called_tool.options if called_tool else _DEFAULT_OPTIONS)
        if called_tool and (
            shown.note or called_tool.options.max_chars > _DEFAULT_OPTIONS.max_chars
        ):
            _record_shown_text(run, span, result, shown.text())
        return shown

    def _copy_with_tools(self, tools: Iterable[Tool]) -> "Tools":
        subset = Tools(*tools)
        subset._proposal_names = self._proposal_names & subset._tools.keys()
        return subset

    def _format_unknown_tool(self, name: str) -> str:
        return f"There is no tool {name!r}. The tools are: {', '.join(self._tools)}."


def _record_shown_text(run: Run, call: Span, result: ToolResult, text: str) -> None:
    """Set `Span.shown` on the last attempt of `call`, unless `text` is the default view."""
    default = ToolResult(result.success, result.data, result.error).shorten_text(_DEFAULT_OPTIONS)
    if text == default.text():
        return
    for span in reversed(run.trace.spans):
        if span.kind == "tool" and span.input is call.input:
            span.shown = text
            return


def proposals(run: Run) -> list[ToolCall]:
    """Return the distinct calls in `run` that `Tools.proposing()` did not execute, in order."""
    proposed = [span for span in run.trace.tool_calls if span.status == "proposed"]
    return list(dict.fromkeys(ToolCall(span.name, to_text(span.input)) for span in proposed))


async def _gather_all(calls: list[Awaitable[T]]) -> list[T]:
    """Await all `calls` before raising the first exception, so that none is interrupted."""
    if len(calls) == 1:
        return [await calls[0]]
    results = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results
