"""Memory keeps what it was given, and stores nothing that the user did not state."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import make_cases
from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator
from stub import make_reply

from agentlab import Run, TrialError, compare, start
from agentlab.errors import UsageError
from agentlab.memory import LongTerm, ShortTerm, Working


def make_summary_reply(text, finish_reason):
    return make_reply(text, finish=finish_reason)


@pytest.mark.parametrize("reply", [(" \n", "stop"), ("The user is", "length"), ("", "length")])
async def test_unusable_summary_discards_no_message(stub, reply):
    stub.script(make_summary_reply(*reply))
    chat = ShortTerm(summary="end")
    run = Run(stub.model(retries=0))
    await chat.add(run, "My name is Ann")
    with pytest.raises(TrialError):
        await chat.end(run)
    assert chat.messages() == [{"role": "user", "content": "My name is Ann"}]


async def test_cut_off_summary_is_retried(stub):
    stub.script(make_summary_reply("The user is", "length"), "The user is Ann.")
    chat = ShortTerm(summary="end")
    run = Run(stub.model())
    await chat.add(run, "My name is Ann")
    assert await chat.end(run) == "The user is Ann."
    assert chat.unsummarized == []


async def test_summary_that_fills_its_limit_retains_its_messages(stub):
    stub.script(make_summary_reply("note " * 100, "length"))
    chat = ShortTerm(summary="end", summary_tokens=100)
    run = Run(stub.model())
    await chat.add(run, "My name is Ann")
    assert (await chat.end(run)).split() == ["note"] * 100
    assert chat.unsummarized == [{"role": "user", "content": "My name is Ann"}]


class Booking(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, extra="allow")
    price_cents: int = 0
    first_day: int = 1
    last_day: int = 2
    city: str = ""
    previous: "Booking | None" = None

    @field_validator("price_cents")
    @classmethod
    def convert_to_cents(cls, dollars):
        return dollars * 100

    @field_validator("city")
    @classmethod
    def append_day(cls, city, info: ValidationInfo):
        return f"{city} {info.data['first_day']}"

    @model_validator(mode="after")
    def validate_days(self):
        assert self.first_day < self.last_day
        return self


def test_update_validates_only_changed_fields_and_the_model():
    task = Working(Booking(price_cents=5, note="extra"))
    task.update(first_day="10", last_day="12")
    state = task.update(city=" Porto ", previous={"price_cents": 2})
    assert (state.price_cents, state.city, state.note) == (500, "Porto 10", "extra")
    assert type(state) is Booking and state.previous.price_cents == 200
    with pytest.raises(ValueError, match="Not a valid Booking"):
        task.update(first_day=13)
    assert task.state == state


def test_concurrent_updates_are_all_applied():
    validation_started = threading.Event()

    class Trip(BaseModel):
        city: str = ""
        nights: int = 0

        @field_validator("city")
        @classmethod
        def validate_city(cls, city):
            validation_started.set()
            time.sleep(0.05)
            return city

    task = Working(Trip())
    with ThreadPoolExecutor(1) as executor:
        executor.submit(task.update, city="Porto")
        assert validation_started.wait(30)
        task.update(nights=2)
    assert (task.state.city, task.state.nights, task.version) == ("Porto", 2, 3)


@pytest.mark.parametrize("explicit", [None, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("I prefer size S.", "I prefer size M."),
        ("I prefer size 5.", "I prefer size 6."),
        ("I prefer size 5.5", "I prefer size 5.0"),
        ("I prefer 1,000 steps", "I prefer 1,500 steps"),
        ("I prefer -5 degrees", "I prefer 5 degrees"),
        ("I like vitamin A", "I like vitamin D"),
        ("I like tea", "I don't like tea"),
        ("I like tea, but not iced", "I like tea, but only iced"),
        ("I prefer flying to Oslo", "I prefer flying from Oslo"),
        ("我喜欢S码", "我喜欢M码"),
    ],
)
async def test_different_statements_are_counted_separately(first, second, explicit):
    memory = LongTerm(embed=None)
    await memory.observe("ann", first, conversation=1, explicit=explicit)
    assert not await memory.observe("ann", second, conversation=2, explicit=explicit)
    assert await memory.observe("ann", first, conversation=3, explicit=explicit)


@pytest.mark.parametrize("clause", ["I like tea, ", "i really ", "我喜欢茶，", "I like tea. "])
async def test_observe_handles_a_long_message(clause):
    start_seconds = time.process_time()
    await LongTerm(embed=None).observe("ann", clause * 20_000 + "ok?", conversation=1)
    assert time.process_time() - start_seconds < 10  # linear: 0.1 s; quadratic: minutes


@pytest.mark.parametrize(
    ("older", "newer", "query"),
    [
        ("I love sushi", "I hate sushi", "Do I love sushi?"),
        ("I love sushi", "I hate sushi", "What do I love?"),
        ("I hate jazz", "These days I really enjoy jazz", "What do I hate?"),
        ("I love sushi", "I can't stand sushi anymore", "love sushi"),
        ("My sister likes tea", "My sister doesn't like tea", "sister likes"),
        ("I eat red meat", "I stopped eating meat", "red meat"),
        ("我喜欢咖啡", "我讨厌咖啡", "我喜欢什么"),
    ],
)
async def test_newer_contradiction_ranks_first(older, newer, query):
    memory = LongTerm(embed=None)
    await memory.remember("ann", [older, "I own a bicycle", newer])
    assert [found.text for found in await memory.recall("ann", query, limit=1)] == [newer]


@pytest.mark.parametrize("newer", ["I hate rain", "My sister hates sushi", "He hates sushi"])
async def test_unrelated_newer_fact_does_not_rank_first(newer):
    memory = LongTerm(embed=None)
    await memory.remember("ann", ["I love sushi", newer])
    assert (await memory.recall("ann", "Do I love sushi?"))[0].text == "I love sushi"


async def test_job_that_forgets_its_user_resumes(stub):
    memory = LongTerm("memory.db", embed=None)
    await memory.remember("ann", "I live in Oslo")

    async def close_account(run, user):
        await run.ask([str(found) for found in await memory.all(user)])
        await memory.forget(user)
        return await run.human("Anything else?")

    job = await start(close_account, "ann", model=stub.model(), journal="job.jsonl")
    await job.close()
    job = await start(close_account, "ann", model=stub.model(), journal="job.jsonl")
    assert (await job.answer("no")).output == "no"
    assert len(stub.requests) == 1 and not await memory.all("ann")


@pytest.mark.parametrize("route", ["new_loop", "coroutine", "reopened", "trial_loop", "working"])
async def test_thread_without_a_scope_cannot_change_a_shared_memory(stub, route):
    memory = LongTerm("memory.db", embed=None)
    await memory.remember("ann", "I live in Oslo")
    task = Working(Booking())
    loop = asyncio.get_running_loop()
    work_by_route = {
        "new_loop": lambda: asyncio.run(memory.forget("ann")),
        "reopened": lambda: asyncio.run(LongTerm("memory.db", embed=None).forget("ann")),
        "trial_loop": lambda: asyncio.run_coroutine_threadsafe(memory.forget("ann"), loop).result(),
        "working": lambda: task.update(last_day=9),
    }

    async def write_in_pool(run, _):
        if route == "coroutine":
            future = executor.submit(asyncio.run, memory.forget("ann"))
        else:
            future = executor.submit(work_by_route[route])
        with pytest.raises(UsageError, match="belongs to no trial"):
            await asyncio.wrap_future(future)
        return "ok"

    with ThreadPoolExecutor(1) as executor:
        assert (await compare([write_in_pool], make_cases(), model=stub.model())).runs[0].passed
        assert len(await memory.all("ann")) == task.version == 1
        executor.submit(work_by_route["new_loop"]).result()  # allowed after the comparison
    assert not await memory.all("ann")


async def test_thread_that_outlives_its_trial_cannot_change_a_shared_memory(stub):
    task = Working(Booking())
    comparison_ended = threading.Event()
    errors = []

    def update_later():
        comparison_ended.wait(30)
        try:
            task.update(last_day=9)
        except UsageError as error:
            errors.append(error)

    thread = threading.Thread(target=update_later)

    async def start_thread(run, _):
        thread.start()

    await compare([start_thread], make_cases(), model=stub.model())
    comparison_ended.set()
    thread.join()
    assert len(errors) == task.version == 1


async def test_thread_can_update_the_memory_that_its_trial_created(stub):
    async def update_in_pool(run, _):
        task = Working(Booking())
        task.update(last_day=9)
        with ThreadPoolExecutor(1) as executor:
            executor.submit(task.update, first_day=5).result()
        return [task.state.first_day, task.state.last_day]

    results = await compare([update_in_pool], make_cases(), model=stub.model())
    assert results.runs[0].output == [5, 9]
