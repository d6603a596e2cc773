import json
import random
import tracemalloc
from pathlib import Path

import pytest
from log_samples import MESSAGES, TOOLS, make_call, make_chat_rows, write_rows
from stub import make_tool_call

from agentlab import Price, Results, compare, load_logs
from agentlab.models.usage import estimate_tokens
from agentlab.results.packing import Packer

SYSTEM = {"role": "system", "content": "Be brief."}


def make_dialogue(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def make_calls(*texts, system=SYSTEM):
    messages = make_dialogue(*texts)
    return [make_call([system, *messages[:n]], messages[n]) for n in range(1, len(texts), 2)]


def get_replies(logs):
    return sorted(
        [call.output["message"]["content"] for call in trial.trace.calls if call.output]
        for trial in logs.runs
    )


def test_columns_give_cases_repeats_and_pass_k():
    rows = [
        {"traj": MESSAGES, "info": {"task": task}, "trial": trial, "reward": reward}
        for task, rewards in enumerate([(1.0, 1.0), (1.0, 0.0)])
        for trial, reward in enumerate(rewards)
    ]
    columns = {"messages": "traj", "case": "info.task", "repeat": "trial", "passed": "reward"}
    logs = load_logs(write_rows(rows), columns=columns)
    assert [case.id for case in logs.cases] == ["0", "1"]
    assert [logs.pass_k(k).iloc[0] for k in (1, 2)] == [0.75, 0.5]
    assert logs.trial("logs", "1", 1).passed is False


def test_rows_of_one_case_are_numbered_as_repeats():
    rows = [
        {"messages": MESSAGES, "case": "a"},
        *[{"messages": MESSAGES, "case": "a", "repeat": 0}] * 2,
    ]
    assert [trial.repeat for trial in load_logs(write_rows(rows)).runs] == [1, 0, 2]


def test_columns_map_the_parts_of_a_call():
    row = {"q": "Hello", "a": "Hi", "n_in": "12", "n_out": 3, "usd": 0.5, "s": 2.5}
    names = ("messages", "response", "input_tokens", "output_tokens", "cost", "latency")
    trials = load_logs(write_rows([row]), dict(zip(names, row, strict=True))).trials
    expected = {"output": "Hi", "input_tokens": 12, "output_tokens": 3, "cost": 0.5, "latency": 2.5}
    assert trials[list(expected)].iloc[0].to_dict() == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (None, r"line 1: no known log format has the columns traj, reward"),
        ({"mesages": "traj"}, "columns has no field 'mesages'"),
        ({"messages": "traj", "case": "id"}, "No row has the column 'id'.*traj, reward"),
        ({"messages": "traj", "passed": "reward"}, r"line 1: .* for reward; got 0\.5"),
    ],
)
def test_a_wrong_mapping_is_named(columns, message):
    with pytest.raises(ValueError, match=message):
        load_logs(write_rows([{"traj": MESSAGES, "reward": 0.5}]), columns)


def test_missing_usage_is_estimated_and_missing_times_are_na():
    logs = load_logs(write_rows([{"messages": MESSAGES}, {"messages": MESSAGES, "tools": TOOLS}]))
    plain, with_tools = (trial.trace.calls for trial in logs.runs)
    assert [call.usage.input for call in plain] == [
        estimate_tokens(MESSAGES[:n]) for n in (2, 4, 6)
    ]
    assert plain[1].usage.output == estimate_tokens([MESSAGES[4]])
    assert with_tools[0].usage.input - plain[0].usage.input == pytest.approx(44, abs=2)
    assert all(call.usage.estimated and call.untimed for call in plain)
    assert plain[2].messages[0] is with_tools[0].messages[0]
    assert logs.trials[["latency", "cost"]].isna().all(axis=None)


def test_the_total_usage_of_a_conversation_is_kept():
    usage = {"prompt_tokens": 1001, "completion_tokens": 50}
    usage["prompt_tokens_details"] = {"cached_tokens": 333}
    row = load_logs(write_rows([{"messages": MESSAGES, "usage": usage}])).trials.iloc[0]
    assert (row.input_tokens, row.cached_tokens, row.output_tokens) == (1001, 333, 50)


def test_each_call_is_priced_by_its_own_model():
    rows = make_chat_rows()
    rows[0]["response"]["model"] = "openai/gpt-4o-mini"
    del rows[1]["request"]["model"]
    path = write_rows(rows)
    assert load_logs(path).trials["cost"].isna().all()
    expected = 100 * 0.15 + 10 * 0.6 + 340 * 2.5 + 160 * 1.25 + 20 * 10
    assert load_logs(path, model="gpt-4o").trials["cost"][0] == pytest.approx(expected / 1e6)
    logs = load_logs(path, price=Price(input=1, output=2))
    assert logs.trials["cost"][0] == pytest.approx(660 / 1e6)


@pytest.mark.parametrize("seed", range(4))
def test_interleaved_calls_with_equal_beginnings_are_rebuilt_in_any_order(seed):
    rows = [
        *make_calls("Hi", "Hello", "a", "A", "x", "X"),
        *make_calls("Hi", "Hello", "a", "A", "y", "Y"),
        *make_calls("Hi", "Hello", "b", "B"),
        *make_calls("Hi", "Hello"),
    ]
    random.Random(seed).shuffle(rows)
    expected = [["Hello"], ["Hello", "A", "X"], ["Hello", "A", "Y"], ["Hello", "B"]]
    assert get_replies(load_logs(write_rows(rows))) == expected


def test_a_changing_system_prompt_and_a_trimmed_history_stay_one_conversation():
    rows = make_calls("a", "A", "b", "B", "c", "C", "d", "D")
    for number, row in enumerate(rows):
        recent = row["request"]["messages"][1:][-3:]
        row["request"]["messages"] = [{"role": "system", "content": f"Time: {number}"}, *recent]
    logs = load_logs(write_rows(rows))
    assert get_replies(logs) == [["A", "B", "C", "D"]]
    assert logs.cases[0].user_turns == ["b", "c", "d"]


def test_few_shot_examples_are_neither_calls_nor_inputs():
    examples = make_dialogue("example", "answer")
    rows = [make_call([*examples, *make_dialogue(text)], text.upper()) for text in "ab"]
    logs = load_logs(write_rows(rows))
    assert get_replies(logs) == [["A"], ["B"]]
    assert [case.input for case in logs.cases] == ["a", "b"]


def test_a_retry_and_a_regenerated_reply_stay_in_their_conversation():
    first, second = make_calls("a", "A", "b", "B")
    failed = second | {"response": {"error": {"message": "overloaded"}}}
    regenerated = make_calls("a", "A", "b", "B2")[1]
    logs = load_logs(write_rows([first, failed, second, regenerated]))
    assert get_replies(logs) == [["A", "B", "B2"]]
    assert (logs.runs[0].status, len(logs.runs[0].trace.calls)) == ("ok", 4)


def test_a_conversation_that_ends_in_an_outage_is_excluded():
    first, second = make_calls("a", "A", "b", "B")
    (trial,) = load_logs(write_rows([first, second | {"response": None, "error": "503"}])).runs
    assert (trial.status, trial.error, trial.output) == ("endpoint_error", "503", None)


def test_a_streamed_response_is_assembled():
    chunks = [
        {"choices": [{"delta": {"content": "Hel"}}]},
        {"choices": [{"delta": {"content": "lo"}, "finish_reason": "stop"}]},
        {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}},
    ]
    row = load_logs(write_rows([make_calls("a", "A")[0] | {"response": chunks}])).trials.iloc[0]
    assert (row.output, row.input_tokens) == ("Hello", 7)


def test_the_output_is_the_last_text_before_a_final_tool_call():
    (trial,) = load_logs(write_rows([{"messages": [*MESSAGES[:6], MESSAGES[2]]}])).runs
    assert trial.output == "It has shipped."


def test_tool_results_are_joined_by_id():
    calls = [make_tool_call("f", {"n": n}, id=f"c{n}") for n in range(3)]
    calls.append(make_tool_call("f", '{"n": ', id="c3"))
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "[1]"},
        {"role": "tool", "tool_call_id": "c0", "content": "007"},
        {"role": "tool", "tool_call_id": "c3", "content": "Error: invalid JSON"},
    ]
    tools = load_logs(write_rows([{"messages": messages}])).runs[0].trace.tool_calls
    assert [(span.input, span.output, span.status) for span in tools] == [
        ({"n": 0}, "007", "ok"),
        ({"n": 1}, [1], "ok"),
        ({"n": 2}, None, "running"),
        ('{"n": ', "Error: invalid JSON", "tool_error"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        b'{"messages": [{"role": "us',
        b"42",
        b"[INFO] started",
        b'{"note": "started"}',
        b'{"messages": null}',
        b'{"messages": [{"content": "no role"}]}',
        b'{"messages": [{"role": "assistant", "tool_calls": [{}]}]}',
        b'{"messages": [{"role": "user", "content": "caf\xe9"}]}',
        b'{"request": {"input": "a"}, "response": {"choices": [1]}}',
        b'{"request": {"input": "a"}, "response": "b", "start": "yesterday"}',
        pytest.param(b'{"messages": ' + b"[" * 100_000, id="nested"),
    ],
)
@pytest.mark.parametrize("index", [0, 2])
def test_a_damaged_row_is_reported_with_its_line(line, index):
    lines = [json.dumps({"messages": MESSAGES}).encode(), b""] * 2
    lines.insert(index, line)
    Path("log.jsonl").write_bytes(b"\r\n".join(lines))
    location = f"log.jsonl, line {index + 1}: "
    with pytest.raises(ValueError, match=location):
        load_logs("log.jsonl")
    with pytest.warns(UserWarning, match=location) as caught:
        logs = load_logs("log.jsonl", skip_damaged=True)
    assert caught[0].filename == __file__
    assert len(logs.runs) == 2
    logs.save("logs.json")
    assert location in Results.load("logs.json").log_notes[1]


def test_a_damaged_item_of_a_json_list_has_its_line():
    text = json.dumps([{"messages": MESSAGES}, {"messages": 5}], indent=1)
    Path("log.json").write_text(text, "utf-8-sig")
    with pytest.raises(ValueError, match=rf"line {text.count(chr(10)) - 2} \(item 2\)"):
        load_logs("log.json")
    Path("log.json").write_text(text[:-12])
    with pytest.raises(ValueError, match=r"line \d+ \(item 2\): not valid JSON"):
        load_logs("log.json")


@pytest.mark.parametrize("content", [b"", b"[]", b"PAR1 cut", b"PK\x03\x04 cut", b"\x1f\x8b cut"])
def test_an_empty_or_damaged_file_is_named(content):
    Path("log").write_bytes(content)
    with pytest.raises(ValueError, match="log"):
        load_logs("log")


def test_a_conversation_continues_across_the_files_of_a_directory():
    first, second = make_calls("a", "A", "b", "B")
    paths = [write_rows([first], "logs/calls.jsonl.1"), write_rows([second], "logs/calls.jsonl")]
    write_rows([first], "logs/.ipynb_checkpoints/calls.jsonl")
    Path("logs/README.md").write_text("notes")
    assert get_replies(load_logs("logs")) == [["A", "B"]]
    assert get_replies(load_logs([*paths, "logs"])) == [["A", "B"]]


async def test_the_cases_of_a_log_replay_the_user(stub):
    async def collect_messages(run, message):
        messages = []
        while message is not None:
            messages.append(message)
            message = await run.reply_to_user("ok")
        return messages

    logs = load_logs(write_rows([{"messages": MESSAGES}]))
    results = await compare([collect_messages], logs.cases, model=stub.model())
    assert results.runs[0].output == ["Where is order 7?", "Thanks"]


def test_the_memory_of_one_long_conversation_is_linear():
    def measure_peak(call_count):
        path = write_rows([{"messages": make_dialogue(*map(str, range(2 * call_count)))}])
        tracemalloc.start()
        logs = load_logs(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(logs.runs[0].trace.calls[-1].messages) == 2 * call_count - 1
        return peak

    measure_peak(1)
    assert measure_peak(2000) < 7 * measure_peak(500)


@pytest.mark.parametrize(
    "name", ["case", "conversation", "error", "tags", "system", "tools", "expected"]
)
def test_nan_is_an_empty_cell(name):
    logs = load_logs(write_rows([{"messages": make_dialogue("a", "b"), name: float("nan")}] * 2))
    assert [(case.id, case.tags, case.expected) for case in logs.cases] == [
        ("1", [], None),
        ("2", [], None),
    ]
    assert [trial.status for trial in logs.runs] == ["ok", "ok"]
    assert logs.runs[0].trace.calls[0].messages == make_dialogue("a")


def test_rows_of_single_messages_keep_variants_apart_and_take_labels_from_any_row():
    question, answer = make_dialogue("a", "b")
    rows = [
        question | {"case": "c", "variant": "old"},
        question | {"case": "c", "variant": "new"},
        answer | {"case": "c", "variant": "old", "passed": False},
        answer | {"case": "c", "variant": "new", "passed": True},
        question | {"case": "d", "variant": None},
        answer | {"case": "d", "variant": "old"},
    ]
    logs = load_logs(write_rows(rows))
    assert [(trial.variant, trial.case, trial.passed) for trial in logs.runs] == [
        ("old", "c", False),
        ("new", "c", True),
        ("old", "d", None),
    ]
    assert [call.messages for trial in logs.runs for call in trial.trace.calls] == [[question]] * 3


async def test_a_logged_case_with_no_expected_value_passes_by_returning(stub):
    async def answer(run, message):
        return "ok"

    logs = load_logs(write_rows([{"messages": MESSAGES}, {"messages": MESSAGES, "expected": "no"}]))
    logs.save("logs.json")
    for cases in (logs.cases, Results.load("logs.json").cases):
        results = await compare([answer], cases, model=stub.model())
        assert list(results.trials["passed"]) == [True, False]


def test_a_baseline_does_not_quote_a_damaged_row():
    rows = [{"messages": MESSAGES, "passed": True}, {"messages": [{"content": "card 4111"}]}]
    with pytest.warns(UserWarning, match="card 4111"):
        logs = load_logs(write_rows(rows), skip_damaged=True)
    logs.save_baseline("baseline.json")
    assert "card 4111" not in Path("baseline.json").read_text()


@pytest.mark.parametrize("is_materialized", [False, True])
def test_saving_one_long_conversation_adds_each_message_once(monkeypatch, is_materialized):
    messages = make_dialogue(*map(str, range(400)))
    logs = load_logs(write_rows([{"messages": messages}, {"messages": [*messages[:99], SYSTEM]}]))
    calls = [call for trial in logs.runs for call in trial.trace.calls]
    for call in calls if is_materialized else ():
        call.messages = call.messages
    added = []
    add_value = Packer.add_value

    def count_value(packer, value, *args, **kwargs):
        added.append(value)
        return add_value(packer, value, *args, **kwargs)

    monkeypatch.setattr(Packer, "add_value", count_value)
    logs.save("logs.json")
    assert len(added) < 4 * len(messages)
    loaded = [call for trial in Results.load("logs.json").runs for call in trial.trace.calls]
    expected = [messages[:count] for stop in (400, 99) for count in range(1, stop, 2)]
    assert [call.messages for call in loaded] == expected
    assert [call.messages for call in reversed(loaded)] == expected[::-1]


def test_rows_that_each_hold_one_turn_keep_every_user_message():
    turns = [make_dialogue("a", "b"), make_dialogue("c", "d"), make_dialogue("e", "f")]
    logs = load_logs(write_rows([{"messages": turn, "conversation_id": "x"} for turn in turns]))
    assert (logs.cases[0].input, logs.cases[0].user_turns) == ("a", ["c", "e"])
    assert list(logs.turns()["reply"]) == ["b", "d", "f"]
