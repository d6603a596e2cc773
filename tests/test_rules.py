import asyncio
import io
import logging
import random
import time
from enum import Enum
from itertools import combinations, product
from typing import Literal

import pandas as pd
import pytest
from helpers import make_cases, run_single_trial
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from agentlab import Budget, Model, Results, Run, TrialError, compare
from agentlab.flows import Done, Rule, between, decision_table, otherwise, rules

MODEL = Model("unused", base_url="http://127.0.0.1:1/v1")


def halve(n):
    return n // 2


def triple(n):
    return 3 * n + 1


COLLATZ = rules(
    otherwise(triple),
    Rule(lambda n: n % 2 == 0, halve),
    Rule(lambda n: n == 1, lambda n: Done("one"), priority=1, name="stop"),
    name="collatz",
    max_steps=20,
)


async def test_highest_priority_rule_fires_and_transitions_record_the_reason():
    run = Run(MODEL)
    assert await COLLATZ(run, 5) == "one"
    transitions = [(s.name, s.input, s.output) for s in run.trace.transitions]
    assert transitions[:2] == [("triple", 5, 16), ("halve", 16, 8)]
    assert transitions[-1] == ("stop", 1, "one")
    first, second = (span.transition for span in run.trace.transitions[:2])
    assert (first.why, first.unmatched) == ("otherwise", ["stop: n == 1", "halve: n % 2 == 0"])
    assert (second.why, second.unmatched) == ("n % 2 == 0", ["stop: n == 1"])


async def test_snapshots_are_unaffected_by_later_mutation():
    def grow(items):
        items.append(len(items))
        return items

    run = Run(MODEL)
    await rules(Rule(lambda items: len(items) < 2, grow), otherwise(Done))(run, [])
    assert [span.input for span in run.trace.transitions] == [[], [0], [0, 1]]


async def test_no_rule_error_lists_the_state_and_conditions():
    with pytest.raises(TrialError, match=r'dict \{"n": 7\}.*halve: s\["n"\] > 9') as error_info:
        await rules(Rule(lambda s: s["n"] > 9, halve))(Run(MODEL), {"n": 7})
    assert error_info.value.status == "no_rule"


async def test_max_steps_raises_step_limit():
    with pytest.raises(TrialError, match="collatz had not ended after 20 steps") as error_info:
        await COLLATZ(Run(MODEL), 27)
    assert error_info.value.status == "step_limit"


async def sleep_async(n):
    await asyncio.sleep(30)


def sleep_blocking(n):
    time.sleep(30)


@pytest.mark.parametrize("slow", [sleep_async, sleep_blocking])
async def test_the_global_timeout_names_the_step_and_state(slow):
    with pytest.raises(TrialError, match=f"0.05 s in {slow.__name__}. State: 7") as error_info:
        await rules(otherwise(slow), timeout=0.05)(Run(MODEL), 7)
    assert error_info.value.status == "timeout"


async def test_synchronous_steps_respect_the_trial_timeout():
    flow = rules(otherwise(lambda state: time.sleep(0.02) or state), max_steps=10_000)
    assert (await run_single_trial(flow, MODEL, budget=Budget(seconds=0.1))).status == "timeout"


async def test_conditions_may_be_async_and_flows_nest(stub):
    async def is_question(text):
        return text.startswith("question")

    async def ask(run, text):
        return await run.ask(text)

    inner = rules(otherwise(ask, final=True), name="inner")
    outer = rules(Rule(is_question, inner, final=True), name="outer")
    results = await compare([outer], make_cases(2), model=stub.model())
    assert results.trials["passed"].all()
    results.save("saved.json")
    steps = Results.load("saved.json").steps()
    assert list(steps.index) == [("outer", "inner"), ("outer", "inner › ask")]
    assert list(steps["tokens"]) == [100, 100]


async def test_invalid_rules_raise_descriptive_errors():
    with pytest.raises(TypeError, match="two functions"):
        Rule("n > 1", halve)
    with pytest.raises(ValueError, match="triple can never fire"):
        rules(otherwise(halve), otherwise(triple))
    with pytest.raises(TypeError, match="returned None"):
        await rules(otherwise(lambda state: None))(Run(MODEL), 1)


async def test_logging_shows_states_only_at_debug(caplog):
    flow = rules(Rule(lambda text: len(text) > 1, lambda text: Done("private output")))
    with caplog.at_level(logging.INFO, "agentlab"):
        await flow(Run(MODEL, task_id="t1"), "private input")
    assert "t1 step rule: ok" in caplog.text and "because len(text) > 1" in caplog.text
    assert "private" not in caplog.text
    with caplog.at_level(logging.DEBUG, "agentlab"):
        await flow(Run(MODEL), "private input")
    assert "'private input' -> 'private output'" in caplog.text


async def test_model_calls_are_logged_live_and_replayed(stub, caplog):
    async def asks(run, question):
        return await run.ask(question)

    with caplog.at_level(logging.INFO, "agentlab"):
        for _ in range(2):
            await run_single_trial(asks, stub.model())
    assert len(stub.requests) == 1 and caplog.text.count("100 tokens") == 2


class Tier(Enum):
    GOLD = 1
    PLAIN = 2


class Claim(BaseModel):
    kind: Literal["meal", "taxi", "hotel"]
    amount: int
    tier: Tier = Tier.PLAIN


ROWS = [
    {"kind": "meal", "amount": between(high=50), "then": "pay"},
    {"kind": "meal", "amount": between(50), "then": "ask"},
    {"kind": ["taxi", "hotel"], "then": "pay"},
]


@pytest.mark.parametrize("rows", [ROWS, pd.DataFrame(ROWS)], ids=["dicts", "frame"])
async def test_a_table_becomes_rules(rows):
    table = decision_table(rows, state=Claim)
    assert (table.gaps, table.overlaps) == ([], [])
    claims = [("meal", 49), ("meal", 50), ("hotel", 900)]
    decisions = [await rules(*table)(Run(MODEL), Claim(kind=k, amount=a)) for k, a in claims]
    assert decisions == ["pay", "ask", "pay"]


def test_gaps_and_overlaps_are_reported():
    rows = [
        {"kind": "meal", "amount": pd.Interval(0, 50, closed="both"), "then": "pay"},
        {"kind": "meal", "amount": between(50), "then": "ask"},
        {"kind": "taxi", "tier": Tier.GOLD, "then": "pay"},
    ]
    with pytest.warns(UserWarning, match="Rows 1 and 2 overlap"):
        table = decision_table(rows, state=Claim)
    assert table.gaps == [
        {"kind": "'meal'", "amount": "under 0"},
        {"kind": "'taxi'", "tier": "PLAIN"},
        {"kind": "'hotel'"},
    ]


async def test_table_accepts_spreadsheet_rows():
    text = 'amount,tier,then\n>50,2,ask\n"[0, 50]",2,pay\n,,refuse'
    flow = rules(*decision_table(pd.read_csv(io.StringIO(text)), state=Claim))
    outputs = [await flow(Run(MODEL), Claim(kind="meal", amount=n)) for n in (500, 50, -1)]
    assert outputs == ["ask", "pay", "refuse"]


async def test_table_step_is_final_by_default():
    rows = [{"n": between(high=3), "then": lambda s: {"n": s["n"] + 1}}, {"then": Done("end")}]
    assert await rules(*decision_table(rows))(Run(MODEL), {"n": 0}) == {"n": 1}
    assert await rules(*decision_table(rows, final=False))(Run(MODEL), {"n": 0}) == "end"


def test_priority_or_catch_all_is_not_reported_as_an_overlap():
    rows = [{"then": "c"}, {"n": between(0), "then": "a"}, {"n": 3, "then": "b", "priority": 1}]
    assert decision_table(pd.DataFrame(rows)).overlaps == []


def test_adjacent_integer_ranges_leave_no_gap():
    closed = [pd.Interval(float("-inf"), 9), pd.Interval(10, float("inf"), closed="left")]
    rows = [{"amount": cell, "then": 1} for cell in closed]
    assert decision_table(rows, state=Claim).gaps == []
    with pytest.warns(UserWarning, match="over 9 and under 10"):
        decision_table(rows)


@pytest.mark.parametrize(
    ("row", "error_pattern"),
    [
        ({"kind": "mael", "then": 1}, "kind is never 'mael'"),
        ({"amount": "lots", "then": 1}, "amount is never 'lots'"),
        ({"knid": "meal", "then": 1}, "Claim has no field 'knid'"),
        ({"kind": "meal"}, "Row 1 has no `then`"),
        ({"amount": lambda n: n, "then": 1}, "Row 1, amount: a function"),
    ],
)
def test_invalid_table_is_rejected(row, error_pattern):
    with pytest.raises((ValueError, TypeError), match=error_pattern):
        decision_table([row], state=Claim)


EDGE = st.none() | st.integers(0, 4)
RANGE = st.tuples(EDGE, EDGE).filter(lambda e: None in e or e[0] < e[1]).map(lambda e: between(*e))
KINDS = ["meal", "taxi", "hotel"]
ROW = st.fixed_dictionaries(
    {"kind": st.lists(st.sampled_from(KINDS), min_size=1), "amount": RANGE, "then": st.just(1)}
)


@pytest.mark.filterwarnings("ignore:The decision table")
@settings(derandomize=True, deadline=None)
@given(st.lists(ROW, min_size=1, max_size=5))
def test_table_report_matches_exhaustive_enumeration(rows):
    table = decision_table(rows, state=Claim)
    claims = [Claim(kind=kind, amount=amount) for kind, amount in product(KINDS, range(-1, 6))]
    matching_rows = [[n for n, rule in enumerate(table, 1) if rule.when(claim)] for claim in claims]
    assert bool(table.gaps) == ([] in matching_rows)
    assert set(table.overlaps) == {
        (a, b) for rows in matching_rows for a in rows for b in rows if a < b
    }


@pytest.mark.filterwarnings("ignore:The decision table")
@pytest.mark.parametrize("seed", range(5))
def test_a_tables_overlaps_are_the_rows_that_share_a_state(seed):
    rng = random.Random(seed)

    def make_cell():
        low = rng.randrange(6)
        return rng.choice([None, low, [low, 7], between(low, low + 2)])

    rows = [
        {"a": make_cell(), "b": make_cell(), "priority": rng.randrange(2), "then": n}
        for n in range(30)
    ]
    table = decision_table(rows)
    states = [{"a": a / 2, "b": b / 2} for a in range(16) for b in range(16)]
    covers = [{n for n, s in enumerate(states) if not r.when or r.when(s)} for r in table]
    assert table.overlaps == [
        (a + 1, b + 1)
        for a, b in combinations(range(30), 2)
        if covers[a] & covers[b] and rows[a]["priority"] == rows[b]["priority"]
    ]


@pytest.mark.filterwarnings("ignore")
def test_true_and_one_in_a_column_do_not_make_it_boolean():
    table = decision_table([{"n": value, "then": "a"} for value in (True, 1, False)])
    assert "anything else" in str(table.gaps)
