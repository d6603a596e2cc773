"""A variant's first argument. Every model call, tool call and recorded value goes through it."""

import copy
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, overload
from uuid import uuid4

from agentlab import threads
from agentlab.errors import TrialError, describe_error, get_error_status
from agentlab.models import structured_output
from agentlab.models.messages import Reply, build_conversation, to_messages
from agentlab.models.model import Model, validate_request_fields
from agentlab.models.output_schema import (
    OutputSchema,
    build_response_format,
    get_optional_output_schema,
)
from agentlab.plain import to_data, to_text
from agentlab.replay.interface import ReplayCursor
from agentlab.run.budget import Budget, Meter
from agentlab.run.context import RunContext, RunOptions, RunState, select_model
from agentlab.run.effects import admit_effect, execute_effect, open_span
from agentlab.run.model_call import call_model
from agentlab.run.questions import Person, Question, ScriptedPerson
from agentlab.run.study import Study
from agentlab.trace import REPLY_TOPIC, Message, Span, Trace

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI

T = TypeVar("T")
Examples = Iterable[tuple[Any, Any]]
_SETUP_BUDGET = Budget(steps=100_000, calls=10_000, tokens=50_000_000, cost=20, seconds=86_400)


class Run(RunContext):
    """One attempt at one task. `compare` creates one per trial; `Run(model)` is standalone.

    Args:
        model: The model that calls use by default.
        budget: The run's limits.
        human: Answers `run.human` and `run.reply_to_user`: a function of the text, such as `input`.
        world: Whatever the task acts on, as `run.world`.
        task_id: The run's name in traces and logs. By default it is random.
    """

    def __init__(
        self,
        model: Model,
        budget: Budget | None = None,
        *,
        human: Person | ScriptedPerson | None = None,
        world: Any = None,
        task_id: str | None = None,
    ) -> None:
        identity = uuid4().hex
        budget = budget or Budget()
        trace = Trace(task_id or identity[:12], cost=0.0)
        state = RunState(identity, trace, model, human or ScriptedPerson([]), world)
        super().__init__(state, RunOptions(model, model.name, budget, Meter(budget)))

    @property
    def model(self) -> Model:
        """The model that this run's calls use."""
        return self.options.model

    @property
    def budget(self) -> Budget:
        """The run's limits."""
        return self.options.budget

    @property
    def meter(self) -> Meter:
        """The steps, calls, tokens and cost that have been counted against the budget."""
        return self.options.meter

    @property
    def trace(self) -> Trace:
        """The run's spans, and its `cost`."""
        return self.state.trace

    @property
    def world(self) -> Any:
        """Whatever the task acts on."""
        return self.state.world

    @world.setter
    def world(self, world: Any) -> None:
        self.state.world = world

    @overload
    async def ask(self, prompt: Any, output: type[T], **options: Any) -> T: ...
    @overload
    async def ask(self, prompt: Any, output: Any = None, **options: Any) -> Any: ...
    @threads.must_await
    async def ask(
        self,
        prompt: Any,
        output: Any = None,
        *,
        system: str | None = None,
        examples: Examples = (),
        name: str = "ask",
        **settings: Any,
    ) -> Any:
        """Return the model's reply: text, or a validated value of the type `output`.

        Args:
            prompt: Text, content parts, a list of chat messages, or a value to send as JSON.
            output: A pydantic model, or any type that pydantic validates.
            system: Instructions that go first.
            examples: Pairs of prompt and correct answer. They replace the schema's text.
            name: The call's label in the trace.
            settings: Request fields for this call, such as `temperature` or `max_tokens`.
        """
        schema = get_optional_output_schema(output)
        messages = _build_messages(self.model, prompt, schema, system, examples)
        if schema is None:
            reply = await self.chat(messages, name=name, **settings)
            if reply.cut_off and not reply.text:
                problem = f"The reply was {'; '.join(reversed(reply.span.notes))}, before any text."
                raise TrialError("cut_off", problem)
            return reply.text
        settings = build_response_format(schema.schema, self.model.typed_output) | settings
        error_counts: Counter[str] = Counter()
        while True:
            reply = await self.chat(messages, name=name, **settings)
            try:
                value = structured_output.parse_output(
                    reply.text, schema, reply.span.notes, reply.cut_off
                )
            except structured_output.OutputParseError as error:
                reply.span.notes.append(f"{error.kind}: {error}")
                error_counts[error.kind] += 1
                if error_counts[error.kind] > structured_output.MAX_RETRIES_BY_ERROR[error.kind]:
                    raise TrialError("invalid_output", f"{error.kind}: {error.problem}") from None
                messages = [
                    *messages,
                    reply.to_history_message(),
                    {"role": "user", "content": str(error)},
                ]
            else:
                reply.span.output = reply.span.output | {"value": to_data(value)}
                return value

    @threads.must_await
    async def chat(self, messages: list[Message], *, name: str = "chat", **settings: Any) -> Reply:
        """Send one Chat Completions request unchanged.

        Args:
            messages: The request's messages.
            name: The call's label in the trace.
            settings: The request's other fields.
        """
        reply = await call_model(self, messages, name, validate_request_fields(settings))
        refusal = reply.message.get("refusal")
        if refusal or reply.span.output.get("finish_reason") == "content_filter":
            raise TrialError("refused", refusal or "The reply was filtered.")
        return reply

    @overload
    def client(self, *, sync: Literal[False] = False) -> "AsyncOpenAI": ...
    @overload
    def client(self, *, sync: Literal[True]) -> "OpenAI": ...
    def client(self, *, sync: bool = False) -> Any:
        """Return an OpenAI client whose calls are this run's. `sync` selects the blocking one."""
        return self._import_bridge().create_client(self, sync)

    def for_langchain(self) -> dict[str, Any]:
        """Return the arguments for LangChain's client: `ChatOpenAI(**run.for_langchain())`."""
        bridge = self._import_bridge()
        return {
            **bridge.CLIENT_OPTIONS,
            "model": self.model.name,
            "http_client": bridge.create_http_client(self, sync=True),
            "http_async_client": bridge.create_http_client(self, sync=False),
        }

    def _import_bridge(self) -> ModuleType:
        elapsed = self.state.clock.get_elapsed()
        from agentlab.run import openai_client

        self.state.clock.rewind(elapsed)  # Importing the SDK is not part of a trial's latency.
        return openai_client

    @threads.must_await
    async def recorded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)` as JSON data, stored so that a replay gets the same value."""

        async def compute_value(span: Span) -> Any:
            try:
                return to_data(await threads.call_function(function, *args), consume=True)
            except Exception as error:  # Raise it in the form that a replay will.
                raise TrialError(get_error_status(error), describe_error(error)) from error

        name = getattr(function, "__name__", type(function).__name__)
        span = Span("value", name, input=to_data(args))
        value = await execute_effect(self, span, compute_value, producer=(function, args))
        return copy.deepcopy(value)

    @threads.must_await
    async def shared(
        self, function: Callable[..., Any], *args: Any, budget: Budget = _SETUP_BUDGET
    ) -> Any:
        """Return a copy of `function(run, *args)`, which a comparison runs and records once.

        Its tokens, cost and time are divided among each variant's trials that use it. `budget`
        limits the setup's own run.
        """
        study = self.state.study
        if study and study.share and not (self.options.is_shadow or self.options.is_setup):
            return await study.share(self, function, args, budget)
        with self.step(getattr(function, "__name__", "set-up")) as inner:
            return await threads.call_function(function, inner, *args)

    @threads.must_await
    async def now(self) -> datetime:
        """Return the time in UTC. A replay returns the recorded time."""

        async def now() -> datetime:  # The name is part of the recording key.
            return datetime.now(UTC)

        return datetime.fromisoformat(await self.recorded(now))

    @threads.must_await
    async def random(self) -> random.Random:
        """Return a random generator whose seed is recorded."""

        async def seed() -> str:  # The name is part of the recording key.
            return uuid4().hex

        return random.Random(await self.recorded(seed))

    @threads.must_await
    async def human(self, question: str, answer: Any = str, *, topic: str = "question") -> Any:
        """Return a person's reply to `question`, as the type `answer`.

        A case can script the reply under `topic`.
        """
        return await self._ask_person(Question(question, topic, answer), question)

    @threads.must_await
    async def reply_to_user(self, reply: Any) -> Any:
        """Send `reply` to the user, which ends a turn. Return their next message, or None."""
        data = to_data(reply)
        return await self._ask_person(Question(to_text(data), REPLY_TOPIC, str), data)

    async def _ask_person(self, question: Question, span_input: Any) -> Any:
        person = self.state.person
        get_answer = person.answer_question if isinstance(person, ScriptedPerson) else person

        async def wait_for_answer(span: Span) -> Any:
            answer = await threads.call_function(get_answer, question)
            try:
                question.check(answer)
            except ValueError as error:
                raise TrialError("bad_answer", str(error)) from None
            if question.ends_turn and isinstance(answer, str) and not answer.strip():
                return None  # `input` cannot return None.
            return to_data(answer)

        span = Span("human", question.topic, input=span_input)
        answer = await execute_effect(self, span, wait_for_answer, store=False)
        if not span.live and isinstance(person, ScriptedPerson):
            person.override_answer(question, answer)
        return question.check(answer)

    def hand_over(self, reason: str) -> NoReturn:
        """End the run with the status "handed_over", and `reason` as its message."""
        raise TrialError("handed_over", reason)

    @contextmanager
    def step(self, name: str | Span) -> Iterator["Run"]:
        """Yield a run whose spans are grouped under the step `name`. The budget is shared."""
        span = name if isinstance(name, Span) else Span("step", name)
        if span.kind != "step":
            admit_effect(self)
        try:
            with open_span(self, span):
                yield self.with_options(span=span)
        finally:
            span.log(self.trace.task_id)

    def using(self, model: Model | None = None, /, **settings: Any) -> "Run":
        """Return this run with another `model` or other request `settings`, on the same budget."""
        model = model or self.model
        if not isinstance(model, Model):
            raise TypeError(f"run.using takes a Model, not {model!r}.")
        merged = {**self.options.settings, **validate_request_fields(settings)}
        return select_model(self, model).with_options(settings=merged)

    def note(self, text: str) -> None:
        """Add `text` to the trace, to record a decision that code made."""
        with self.step(text):
            pass


def attach_run(run: Run, cursor: ReplayCursor | None, study: Study | None) -> Run:
    """Make the new `run` part of `study`, with `cursor` for its stored results, and return it."""
    run.state.cursor = cursor
    run.state.study = study
    if cursor and cursor.identity:
        run.state.identity = cursor.identity
    return run


def create_shadow_run(run: Run, budget: Budget | None, world: Any) -> Run:
    """Return a run like `run` with its own trace, `budget` and clock, which executes no write."""
    state = run.state
    shadow = Run(state.default_model, budget, world=world, task_id=f"{run.trace.task_id}/shadow")
    return attach_run(shadow, state.cursor, state.study).with_options(
        model=run.model,
        model_name=run.options.model_name,
        settings=run.options.settings,
        tool_scope=run.options.tool_scope,
        is_shadow=True,
    )


def _build_messages(
    model: Model, prompt: Any, schema: OutputSchema | None, system: str | None, examples: Examples
) -> list[Message]:
    example_messages: list[Message] = []
    for question, answer in examples:
        text = schema.format_example(answer) if schema else to_text(answer)
        example_messages += [*to_messages(question), {"role": "assistant", "content": text}]
    instruction = None
    if schema and (not example_messages or model.typed_output != "schema"):
        instruction = schema.build_instruction()
    return build_conversation([system, instruction], example_messages, prompt)
