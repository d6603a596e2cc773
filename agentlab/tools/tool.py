"""One tool: a function, its signature and its options."""

import inspect
import re
from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Literal, overload

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from agentlab import threads
from agentlab.errors import UsageError
from agentlab.models.output_schema import Schema
from agentlab.models.structured_output import format_validation_errors
from agentlab.tools.schema import build_signature_from_hints, build_signature_from_schema
from agentlab.tools.wrappers import get_docstring, get_function_name, iter_wrapped_functions

DEFAULT_TIMEOUT_SECONDS = 30.0


class ToolOptions(BaseModel):
    """The validated options of a tool. `tool` documents each field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    timeout: PositiveFloat | None = None
    risk: Literal["read", "write", "destructive"] | None = None
    confirm: bool | None = None
    idempotent: bool = False
    retries: NonNegativeInt | None = None
    max_chars: PositiveInt = 8_000
    summarise: Callable[[Any], Any] | None = None
    recorded: bool = False


class Tool:
    """A callable `function` with its signature and resolved `options`. Create one with `tool`."""

    def __init__(self, function: Callable[..., Any], options: ToolOptions) -> None:
        name = options.name or get_function_name(function)
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise ValueError(
                f"Invalid tool name {name!r}: expected 1 to 64 ASCII letters, digits, underscores "
                "or hyphens. Use tool(function, name=...)."
            )
        docstring = get_docstring(function)
        if options.parameters is None:
            signature = build_signature_from_hints(function, name, docstring)
        else:
            signature = build_signature_from_schema(options.parameters, name, docstring)
        update_wrapper(self, function, updated=())  # Allows decorators to wrap a tool.
        if inspect.iscoroutinefunction(function):  # A decorator may test for this.
            for key in ("__code__", "__defaults__", "__kwdefaults__"):
                setattr(self, key, getattr(function, key, None))
        self.function = function
        self.options = options
        self.signature = signature
        self.name = name
        self.__name__ = name
        self.description = options.description or signature.description
        self.parameters = signature.parameters
        self.risk = options.risk
        if self.risk is None and (options.confirm or signature.takes_key):
            self.risk = "write"
        self.writes = self.risk in ("write", "destructive")
        self.confirm = self.risk == "destructive" if options.confirm is None else options.confirm
        self.repeatable = self.risk == "read" or options.idempotent or signature.takes_key
        # A tool that takes the run is made of steps, which have limits and retries of their own.
        self.timeout = options.timeout
        if self.timeout is None and not signature.takes_run:
            self.timeout = DEFAULT_TIMEOUT_SECONDS
        default_retries = 2 if self.repeatable and not signature.takes_run else 0
        self.retries = default_retries if options.retries is None else options.retries
        if self.retries and not self.repeatable:
            raise ValueError(
                f'Tool {name} can be retried only if it is safe to repeat: give it risk="read", '
                "idempotent=True or an idempotency_key parameter."
            )
        if options.summarise and threads.is_async(options.summarise):
            raise UsageError(
                f"Tool {name}: summarise must be a synchronous function, not an async one."
            )
        if signature.takes_run and (self.writes or options.recorded):
            raise ValueError(
                f"Tool {name} takes the run, so its body runs again on every replay and resume. "
                "Move what it writes or records into a tool of its own."
            )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> "Tool":
        """Bind the tool to `instance` when it is defined as a method."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        return Tool(MethodType(self.function, instance), self.options)

    def __repr__(self) -> str:
        return f"Tool({self.name}, risk={self.risk}, confirm={self.confirm})"


@overload
def tool(function: Callable[..., Any], /, **options: Any) -> Tool: ...
@overload
def tool(**options: Any) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Create a tool from `function` and `options`. Without `function`, return a decorator.

    Args:
        timeout: Seconds until the call is abandoned and the model is told so. Default 30.
        risk: "read", "write" or "destructive". A destructive tool needs approval.
        confirm: Run the function only when a person has approved the call.
        idempotent: Repeating a call with the same arguments has no further effect.
        retries: Further attempts after a crash or timeout. Default 2 where safe, else none.
        max_chars: The maximum length of the result that is sent to the model. Default 8,000.
        summarise: A function that shortens a result longer than `max_chars`.
        recorded: Store results in the recording, so that a replay does not run the tool.
        name: Defaults to the function's name.
        description: Defaults to the docstring.
        parameters: A JSON Schema, instead of the type hints.
    """
    if function is None:
        return partial(tool, **options)
    try:
        return Tool(function, ToolOptions(**(_get_inherited_options(function) | options)))
    except ValidationError as error:
        raise UsageError(
            f"Invalid tool options. {format_validation_errors(error.errors())}"
        ) from None


def _get_inherited_options(function: Any) -> dict[str, Any]:
    """Return the options of the tool that `function` wraps, so that `confirm` is preserved."""
    return next(
        (dict(part.options) for part in iter_wrapped_functions(function) if isinstance(part, Tool)),
        {},
    )
