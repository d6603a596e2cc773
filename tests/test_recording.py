import asyncio
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import asks, get_recording_path, make_cases, read_recorded_calls, run_single_trial
from pandas.testing import assert_frame_equal
from pydantic import BaseModel
from stub import Stub, get_last_message, make_error, make_reply

from agentlab import Budget, ModelUnavailable, ReplayMiss, StudyError, Tools, compare, tool


async def record_and_replay(stub, variants, count=1, modes=("replay", "record"), **options):
    options = {"model": stub.model(price="gpt-6-luna"), "recording": "rec"} | options
    live = await compare(variants, make_cases(count), **options)
    request_count = len(stub.requests)
    stored = {p: p.read_bytes() for p in Path("rec").rglob("*.jsonl")}
    for mode in modes:
        replayed = await compare(variants, make_cases(count), mode=mode, **options)
        assert_frame_equal(replayed.trials, live.trials, check_exact=True)
        assert (len(stub.requests), replayed.spent.calls) == (request_count, 0)
    assert stored == {path: path.read_bytes() for path in stored}
    return live


async def test_replay_returns_identical_trials_without_requests(stub):
    async def compute_locally(run, question):
        time.sleep(0.02)
        return "ok"

    live = await record_and_replay(stub, [asks, compute_locally], count=5)
    assert (live.source, live.spent.calls, live.spent.tokens) == ("live", 5, 500)
    assert live.summary().latency_mean["compute_locally"] >= 0.02


async def test_replay_does_not_wait(stub):
    await run_single_trial(asks, stub.model(), recording="rec")
    (row,) = read_recorded_calls()
    # Change the recorded duration to one hour.
    path = get_recording_path()
    lines = path.read_text().splitlines(keepends=True)[:2]
    path.write_text("".join(lines).replace(f'"seconds":{row["seconds"]}', '"seconds":3600'))
    replayed = await run_single_trial(
        asks, stub.model(), recording="rec", mode="replay", budget=Budget(seconds=4000)
    )
    assert replayed.passed and 3600 <= replayed.latency < 3610
    limited = await run_single_trial(asks, stub.model(), recording="rec", mode="replay")
    assert limited.status == "timeout" and 600 <= limited.latency < 610


async def test_repeats_and_votes_keep_their_own_samples(stub):
    async def ask_for_votes(run, question):
        return await run.ask(question) + await run.ask(question)

    stub.script(*"ABCD")
    live = await record_and_replay(stub, [ask_for_votes], repeats=2, concurrency=1)
    assert live.trials.output.tolist() == ["AB", "CD"]


async def test_parallel_branches_end_in_the_recorded_order(stub):
    async def race(run, _):
        order = []

        async def branch(*prompts, pause=0.0):
            await asyncio.sleep(pause)
            for prompt in prompts:
                order.append(await run.ask(prompt))

        await asyncio.gather(branch("1.2"), branch("0.1", "0.2"), branch("0.01", pause=0.7))
        return await run.ask(f"0 {order}")

    stub.script(
        lambda r: make_reply(get_last_message(r), delay=float(get_last_message(r).split()[0]))
    )
    live = await record_and_replay(stub, [race])
    assert live.trials.output[0] == "0 ['0.1', '0.2', '0.01', '1.2']"


async def test_a_variants_own_timeout_and_race_replay(stub):
    async def ask_with_fallback(run, _):
        try:
            return await asyncio.wait_for(run.ask("slow"), 0.4)
        except TimeoutError:
            return await run.ask("ok")

    async def return_first_reply(run, _):
        tasks = [asyncio.create_task(run.ask(prompt)) for prompt in ("slow", "ok")]
        (winner,), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return winner.result()  # the loser is left running

    stub.script(
        lambda r: make_reply(get_last_message(r), delay=5 * (get_last_message(r) == "slow"))
    )
    live = await record_and_replay(stub, [ask_with_fallback, return_first_reply])
    assert live.trials.passed.all() and live.trials.unmetered_calls.tolist() == [1, 1]


async def test_longer_timeout_resends_the_cancelled_call(stub):
    def make_variant_with_timeout(seconds):
        async def variant(run, question):
            return await asyncio.wait_for(run.ask(question), seconds)

        return variant

    stub.script(make_reply("ok", delay=0.8))
    assert (
        await run_single_trial(make_variant_with_timeout(0.2), stub.model(), recording="rec")
    ).status == "timeout"
    with pytest.raises(ReplayMiss, match="cancelled when it was recorded"):
        await run_single_trial(
            make_variant_with_timeout(30), stub.model(), recording="rec", mode="replay"
        )
    row = await run_single_trial(make_variant_with_timeout(30), stub.model(), recording="rec")
    assert (row.passed, row.calls) == (True, 1)


async def test_a_budget_timeout_is_retried_only_with_a_larger_budget(stub):
    stub.script(make_reply("ok", delay=5), "ok")
    live = await record_and_replay(stub, [asks], budget=Budget(seconds=0.5))
    assert live.trials.status[0] == "timeout"
    assert (
        await run_single_trial(asks, stub.model(), recording="rec", budget=Budget(seconds=30))
    ).passed


async def test_replay_clock_waits_for_a_running_thread(stub):
    async def ask_beside_thread(run, question):
        thread_result = asyncio.wait_for(asyncio.to_thread(time.sleep, 0.1), 0.8)
        return (await asyncio.gather(run.ask(question), thread_result))[0]

    stub.script(make_reply("ok", delay=1))
    assert (await record_and_replay(stub, [ask_beside_thread])).trials.passed.all()


async def test_replay_skips_a_timed_out_tool_and_record_retries_it(stub):
    started = []

    async def hang():
        started.append(1)
        await asyncio.sleep(60 if len(started) == 1 else 0)

    async def variant(run, _):
        return (await Tools(tool(hang, timeout=0.1)).call(run, "hang", {})).success

    live = await record_and_replay(stub, [variant], modes=["replay"])
    assert (live.trials.output[0], len(started)) == (False, 1)
    for mode in ("record", "replay"):
        assert (
            await run_single_trial(variant, stub.model(), True, recording="rec", mode=mode)
        ).passed


async def test_the_event_loop_is_restored(stub):
    before = set(vars(asyncio.get_running_loop()))
    await record_and_replay(stub, [asks])
    assert set(vars(asyncio.get_running_loop())) == before


async def test_time_randomness_and_local_steps_are_recorded(stub):
    async def ask_with_random_values(run, _):
        values = [await run.now(), (await run.random()).random(), await run.recorded(time.time_ns)]
        return await run.ask(values)

    stub.script(get_last_message)
    live = await record_and_replay(stub, [ask_with_random_values], count=2)
    assert live.trials.output.nunique() == 2


async def test_changed_code_is_retimed_without_new_requests(stub):
    async def ask_after_sleep(run, question):
        time.sleep(0.3)
        return await run.ask(question)

    stub.script(make_reply("ok", delay=0.2))
    await compare({"v": asks}, make_cases(), model=stub.model(), recording="rec")
    after = await compare({"v": ask_after_sleep}, make_cases(), model=stub.model(), recording="rec")
    assert after.trials.latency[0] >= 0.5 and len(stub.requests) == 1


async def test_replay_miss_names_the_change_and_cannot_be_caught(stub):
    def make_variant_with_system(text):
        async def careful(run, question):
            try:
                return await run.ask(question, system=text)
            except Exception:
                return "fallback"

        return careful

    await run_single_trial(make_variant_with_system("Be kind."), stub.model(), recording="rec")
    with pytest.raises(ReplayMiss) as raised:
        await run_single_trial(
            make_variant_with_system("Be brief."), stub.model(), recording="rec", mode="replay"
        )
    for part in (
        "'careful'",
        "'c0'",
        "message 1 (system) changed, to 'Be brief.'",
        'mode="record"',
    ):
        assert part in str(raised.value)


async def test_field_order_is_part_of_a_request(stub):
    class Before(BaseModel):
        why: str
        answer: str

    class After(BaseModel):
        answer: str
        why: str

    stub.script({"why": "", "answer": ""})
    for schema in (Before, After):
        await run_single_trial(
            lambda run, q, schema=schema: run.ask(q, schema), stub.model(), recording="rec"
        )
    assert len(stub.requests) == 2


async def test_the_environment_forces_replay(stub, monkeypatch):
    monkeypatch.setenv("AGENTLAB_MODE", "replay")
    with pytest.raises(ReplayMiss):
        await run_single_trial(asks, stub.model(), mode="fresh")
    assert not stub.requests and not list(Path().iterdir())


async def test_failure_is_replayed_and_retried_in_record_mode(stub):
    stub.script(make_error(503), "ok")
    live = await record_and_replay(stub, [asks], modes=["replay"], model=stub.model(retries=0))
    assert live.trials.status[0] == "endpoint_error"
    assert (await run_single_trial(asks, stub.model(), recording="rec")).passed


async def test_fresh_replaces_the_recording_only_once_it_succeeds(stub):
    async def ask_reworded(run, question):
        return await run.ask(question + "!")

    options = {"model": stub.model(), "recording": "rec"}
    stub.script("old", make_error(401), "new")
    await compare({"v": asks}, make_cases(), **options)
    with pytest.raises(ModelUnavailable):
        await compare({"v": ask_reworded}, make_cases(), mode="fresh", **options)
    assert [row["output"]["message"]["content"] for row in read_recorded_calls()] == ["old"]
    await compare({"v": ask_reworded}, make_cases(), mode="fresh", **options)
    await compare({"v": asks}, make_cases(), mode="fresh", **options)
    assert [row["output"]["message"]["content"] for row in read_recorded_calls()] == ["new", "new"]


async def test_the_default_recording_is_private_and_separates_servers(stub):
    other = Stub()
    other.script("different")
    outputs = [
        (await run_single_trial(asks, server.model())).output for server in (stub, other, stub)
    ]
    other.stop()
    assert outputs == ["ok", "different", "ok"] and len(stub.requests) == 1
    assert Path(".agentlab/.gitignore").read_text() == "*\n"


async def test_a_long_conversation_is_stored_without_prompts_in_linear_space(stub):
    async def run_conversation(run, _):
        history = []
        for turn in range(30):
            history.append({"role": "user", "content": f"secret {turn}"})
            history.append((await run.chat(history)).message)

    await run_single_trial(run_conversation, stub.model(), recording="rec")
    assert max(len(row["messages"]) for row in read_recorded_calls()) == 2
    assert "secret" not in get_recording_path().read_text()


async def test_unsafe_names_get_their_own_files_inside_the_directory(stub):
    variants = dict.fromkeys(["../up", "a/b", "A/B", "北京", "上海"], asks)
    await record_and_replay(stub, variants, model=stub.model("org/model:7b"))
    assert len(list(Path("rec").glob("*/*.jsonl"))) == len(list(Path().rglob("*.jsonl"))) == 5


async def test_a_truncated_last_line_costs_one_call(stub):
    await compare([asks], make_cases(3), model=stub.model(), recording="rec")
    path = get_recording_path()
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1])[:-30])
    await compare([asks], make_cases(3), model=stub.model(), recording="rec")
    assert (len(stub.requests), len(read_recorded_calls())) == (4, 3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text + "a note\n", "Line 4 .* not part of a recording"),
        (lambda text: text.replace('"format":2', '"format":99'), "format 99.*Upgrade"),
    ],
)
async def test_a_damaged_recording_is_rejected_and_not_modified(stub, damage, message):
    await run_single_trial(asks, stub.model(), recording="rec")
    path = get_recording_path()
    path.write_text(damaged := damage(path.read_text()))
    with pytest.raises(StudyError, match=message):
        await run_single_trial(asks, stub.model(), recording="rec")
    assert path.read_text() == damaged


async def test_no_call_is_sent_if_the_recording_is_unwritable(stub):
    Path("rec").write_text("a file, not a directory")
    with pytest.raises(StudyError, match="recording"):
        await run_single_trial(asks, stub.model(), recording="rec")
    assert not stub.requests


STUDY = """
import asyncio, sys
from agentlab import Case, Model, compare
async def asks(run, question):
    return await run.ask(question)
cases = [Case(id=n, input=n) for n in range(30)]
model = Model("m", base_url=sys.argv[1])
asyncio.run(compare([asks], cases, model=model, recording="rec", concurrency=2))
"""


def test_only_calls_in_flight_are_resent_after_sigkill(stub):
    stub.script(make_reply("ok", delay=0.05))
    command = [sys.executable, "-c", STUDY, stub.url]
    with subprocess.Popen(command) as process:
        while len(stub.requests) < 12 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    subprocess.run(command, check=True)
    assert len(read_recorded_calls()) == 30 and len(stub.requests) <= 32


def test_two_processes_can_record_the_same_study(stub):
    stub.script(make_reply("ok", delay=0.02))
    processes = [subprocess.Popen([sys.executable, "-c", STUDY, stub.url]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(read_recorded_calls()) == 30


async def test_resent_call_gets_its_full_timeout(stub):
    def make_variant_with_timeout(seconds):
        async def variant(run, question):
            return await asyncio.wait_for(run.ask(question), seconds)

        return variant

    stub.script(make_reply("ok", delay=5), make_reply("ok", delay=0.5))
    await run_single_trial(make_variant_with_timeout(0.1), stub.model(), recording="rec")
    path = get_recording_path()  # as if it had been cancelled after a minute
    path.write_text(re.sub(r'"(seconds|ended)":[\d.]+', r'"\1":60', path.read_text()))
    row = await run_single_trial(make_variant_with_timeout(60.4), stub.model(), recording="rec")
    assert row.passed and row.latency < 30


async def test_rate_limited_fresh_run_preserves_recorded_replies(stub):
    async def ask_twice(run, question):
        return await run.ask(await run.ask(question))

    original = await compare([ask_twice], make_cases(2), model=stub.model())
    stub.script(make_error(429, "no quota"))
    await compare([ask_twice], make_cases(2), model=stub.model(retries=0), mode="fresh")
    replayed = await compare([ask_twice], make_cases(2), model=stub.model(), mode="replay")
    assert_frame_equal(replayed.trials, original.trials)


async def test_a_shortened_timeout_is_not_billed_for_the_reply_that_it_misses(stub):
    stub.script(make_reply("ok", delay=0.6))
    await run_single_trial(asks, stub.model())
    row = await run_single_trial(asks, stub.model(), mode="replay", budget=Budget(seconds=0.1))
    assert (row.status, row.unmetered_calls) == ("timeout", 1)


async def test_a_message_that_only_compares_equal_is_sent_as_given(stub):
    async def ask_twice(run, _):
        for flag in (1, True):
            await run.chat([{"role": "user", "content": "?", "extra": {"flag": flag}}])

    await run_single_trial(ask_twice, stub.model())
    assert stub.requests[1]["messages"][0]["extra"]["flag"] is True
