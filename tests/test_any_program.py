"""Property tests of generated programs, on a server with random replies, delays and failures."""

import asyncio
import random
from itertools import count
from tempfile import TemporaryDirectory
from uuid import uuid4

from helpers import Sum, add, make_cases
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from stub import Answer, get_last_message, make_error, make_reply, make_tool_reply

from agentlab import Budget, Tools, TrialError, compare, react, rubric, tool
from agentlab.run.context import limit_run

STEPS = st.sampled_from(["ask", "ask", "typed", "react", "tool", "chance", "raise"])
NON_CANCELLING_GROUPS = ["in turn", "together", "twice", "sub-agent"]
SEEDS = st.integers(0, 999)


def build_program_strategy(groups, standalone_steps):
    """`standalone_steps` use real time and are not grouped, as their races are nondeterministic."""

    def build_group_strategy(inner):
        return st.tuples(st.sampled_from(groups), st.lists(inner, min_size=2, max_size=3))

    parts = build_group_strategy(
        st.recursive(STEPS, build_group_strategy, max_leaves=4)
    ) | st.sampled_from(standalone_steps)
    return st.tuples(st.just("carry on"), st.lists(parts, min_size=1, max_size=3))


def make_settings(example_count):
    return settings(
        max_examples=example_count,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def make_random_responder(seed):
    rng = random.Random(seed)
    request_numbers = count()

    def respond(request):
        n = next(request_numbers)
        sample = rng.random()
        usage = {"prompt_tokens": 50 + n, "completion_tokens": 7, "total_tokens": 57 + n}
        options = {"usage": usage, "delay": rng.uniform(0, 0.03)}
        if get_last_message(request).startswith("hurry"):
            return make_reply("too late", delay=5)
        if sample < 0.15:
            rate_limit_error = make_error(429, retry_after_ms=5)
            return rng.choice(
                [make_error(400), rate_limit_error, Answer({"choices": [], "usage": usage})]
            )
        if request.get("tools") and sample < 0.6:
            return make_tool_reply("add", {"a": n, "b": 1}, **options)
        if "response_format" in request and sample < 0.8:
            return make_reply({"a": n, "b": 1, "why": "", "met": True}, **options)
        return make_reply(f"reply {n}", **options)

    return respond


async def prepare(run):
    return await run.ask("set up")


def draw() -> str:
    return uuid4().hex


def flaky() -> str:
    if random.random() < 0.5:
        raise OSError("busy")
    return uuid4().hex


TOOLS = Tools(tool(draw, recorded=True), tool(flaky, recorded=True, risk="read", retries=1))


async def run_step(run, name, text):
    match name:
        case "ask":
            return await run.ask(text)
        case "typed":
            return (await run.ask(text, Sum)).a
        case "react":
            return await react(run, text, Tools(tool(add, recorded=True)), max_steps=3)
        case "tool" | "flaky":
            return (await TOOLS.call(run, "draw" if name == "tool" else name)).text()
        case "chance":
            return (await run.random()).random()
        case "timeouts":
            limits = {"hurry": 0.02, "hurry a little": 0.05, "take your time": 60}
            calls = (asyncio.wait_for(run.ask(f"{k} {text}"), v) for k, v in limits.items())
            return list(map(repr, await asyncio.gather(*calls, return_exceptions=True)))
        case "set-up":
            return await run.shared(prepare)
    raise TrialError("gave_up", "On purpose.")


async def run_program(run, program, text):
    """Each prompt depends on earlier results, so a change of order changes the output."""
    if isinstance(program, str):
        return str(await run_step(run, program, text))
    group, parts = program
    sequence = ("in turn", parts)

    async def run_catching_errors(part):
        try:
            return await run_program(run, part, text)
        except TrialError as error:
            return error.status

    match group:
        case "in turn":
            for part in parts:
                text = await run_program(run, part, text)
            return text
        case "together":
            return str(await asyncio.gather(*map(run_catching_errors, parts)))
        case "as they end":
            tasks = [asyncio.create_task(run_catching_errors(part)) for part in parts]
            return str([await task for task in asyncio.as_completed(tasks)])
        case "race":
            tasks = [asyncio.create_task(run_catching_errors(part)) for part in parts]
            try:
                return await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
        case "carry on":
            for part in parts:
                text = await run_catching_errors(part)
            return text
        case "twice":
            return await run_catching_errors(sequence) + await run_catching_errors(sequence)
        case "sub-agent":

            async def helper(run, task: str) -> str:
                return await run_program(limit_run(run, Budget(calls=50), "helper"), sequence, task)

            return (await Tools(helper).call(run, "helper", {"task": text})).text()


async def run_study(stub, program, directory, mode, **options):
    async def variant(run, text):
        return await run_program(run, program, text)

    options |= {"model": stub.model(price="gpt-6-luna", retries=1), "repeats": 2, "progress": False}
    return await compare([variant], make_cases(2), recording=directory, mode=mode, **options)


@make_settings(15)
@given(
    build_program_strategy(
        [*NON_CANCELLING_GROUPS, "as they end", "race"], ["timeouts", "flaky", "set-up"]
    ),
    SEEDS,
)
def test_generated_program_replays_identically(stub, program, seed):
    stub.script(make_random_responder(seed))
    with TemporaryDirectory() as directory:
        live = asyncio.run(run_study(stub, program, directory, "record"))
        replayed = asyncio.run(run_study(stub, program, directory, "replay"))
    assert "error" not in set(live.trials.status) and not replayed.spent.started
    assert_frame_equal(replayed.trials, live.trials, check_exact=True)


@make_settings(10)
@given(build_program_strategy(NON_CANCELLING_GROUPS, ["flaky", "set-up"]), SEEDS)
def test_total_usage_equals_server_billed_tokens(stub, program, seed):
    stub.script(make_random_responder(seed))
    stub.billed = 0
    with TemporaryDirectory() as directory:
        for mode in ("record", "replay"):
            results = asyncio.run(
                run_study(stub, program, directory, mode, grade=rubric("Is kind."))
            )
            tokens = results.trials[["input_tokens", "output_tokens", "judge_tokens"]]
            assert tokens.sum().sum() == stub.billed
            assert results.spent.tokens == (stub.billed if mode == "record" else 0)
