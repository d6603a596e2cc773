"""The default grader's comparison, and the contract of grader functions."""

import threading
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum

import numpy as np
import pytest
from pydantic import BaseModel, SecretStr

from agentlab import Case, Grade, Tools, compare, grade_step, rubric, tool
from agentlab.cases.grading import Grader
from agentlab.cases.grading.answers import matches
from agentlab.errors import UsageError

NFC = "caf\u00e9"
NFD = "cafe\u0301"
Priority = Enum("Priority", {"LOW": 1, "HIGH": 2})
Swapped = Enum("Swapped", {"A": "B", "B": "A"})


class Point:
    def __init__(self, x):
        self.x = x


class Invoice(BaseModel):
    total: Decimal
    due: date


@dataclass
class Approved:
    amount: int


@dataclass
class Refused:
    amount: int


@pytest.mark.parametrize(
    ("expected", "correct", "incorrect"),
    [
        ("12.5", Decimal("12.50"), Decimal("12.51")),
        (0.1, Decimal("0.10"), Decimal("0.11")),
        ("-$1,234.50", -1234.5, 1234.5),
        ("($5.00)", -5, 5),
        ("1.234,50 €", 1234.5, 1.2345),
        ("1,000", 1000, 1.0),
        ("15 %", 0.15, 15),
        ("1.6e-19", 1.6e-19, 3.2e-19),
        (1e-13, 1e-13, 0.0),
        (0, 0.1 + 0.2 - 0.3, 1e-9),
        (10**14, 1e14, 1e14 + 1),
        (0.1, np.float32(0.1), np.float32(0.2)),
        ("No", False, 0),
        ("2025-03-04 09:30", datetime(2025, 3, 4, 9, 30), date(2025, 3, 4)),
        ("2025-03-04T10:00+01:00", datetime(2025, 3, 4, 9, tzinfo=UTC), datetime(2025, 3, 4, 10)),
        ("March 4th, 2025", date(2025, 3, 4), date(2025, 4, 3)),
        ("13/04/2025", date(2025, 4, 13), date(2025, 4, 14)),
        ("9:30 pm", time(21, 30), time(9, 30)),
        ("26:30:00", timedelta(hours=26.5), timedelta(hours=2.5)),
        ("high", Priority.HIGH, Priority.LOW),
        ("A", Swapped.B, Swapped.A),
        (f"{NFD}\r\nb", f"{NFC}\nb", "cafe\nb"),
        ({NFD: {NFD}}, {NFC: {NFC}}, {NFC: {NFC, "tea"}}),
        ('["2.0", 1]', {1, 2}, {1, 3}),
        ({"1": "$2"}, {1: 2}, {2: 2}),
        (Point(1), Point(1), Point(2)),
        ([SecretStr("a")], [SecretStr("a")], [SecretStr("b")]),
        (Approved(9), Approved(9), Refused(9)),
        (
            {"total": "$5", "due": "4 Mar 2025"},
            Invoice(total="5.00", due="2025-03-04"),
            Invoice(total="5.01", due="2025-03-04"),
        ),
    ],
)
def test_only_the_same_value_matches(expected, correct, incorrect):
    assert matches(correct, expected) is True
    assert matches(incorrect, expected) is False


@pytest.mark.parametrize(
    ("expected", "outputs"),
    [
        ("03/04/2025", [date(2025, 3, 4), date(2025, 4, 3)]),
        ("€1.234", [1234, 1.234]),
        ("1,23", [123, 1.23]),
        ("1:30", [timedelta(minutes=90), timedelta(seconds=90)]),
        ("1.10", ["1.1"]),
        ("$5", ["€5"]),
    ],
)
def test_ambiguous_text_matches_no_interpretation(expected, outputs):
    assert not any(matches(output, expected) for output in outputs)


async def echo(run, value):
    return value


async def test_grader_mutations_are_isolated(stub):
    def mutate_arguments(expected, case):
        assert case.model_fields_set == {"id", "input", "expected"}
        return expected["items"].pop() == case.expected["items"].pop()

    case = Case(id="a", input=1, expected={"items": [1], "lock": threading.Lock()})
    graders = [mutate_arguments, mutate_arguments]
    results = await compare({"a": echo, "b": echo}, [case], model=stub.model(), grade=graders)
    assert results.trials.passed.tolist() == [True, True]
    assert case.expected["items"] == [1]


async def test_scores_are_reported_by_grader_name(stub):
    graders = [lambda output: Grade(True, score=0.5), lambda output: Grade(True, score=90)]
    results = await compare([echo], [Case(id="a", input=1)], model=stub.model(), grade=graders)
    assert results.trials.score.isna().all()
    assert results.trials[["score_lambda", "score_lambda_2"]].to_numpy().tolist() == [[0.5, 90]]


@pytest.mark.parametrize(
    "grade",
    ["exact", lambda: True, lambda a, b, c: True, lambda output, *, limit: True, lambda a: None],
)
async def test_invalid_grader_raises_usage_error(stub, grade):
    with pytest.raises(UsageError, match="grade"):
        await compare([echo], [Case(id="a", input=1)], model=stub.model(), grade=grade)


def test_grader_digest_covers_settings_and_ignores_logs():
    log = []

    def make_grader(limit):
        return lambda output: log.append(output) or output > limit

    def digest_graders():
        graders = [make_grader(1), make_grader(2), rubric("A"), rubric("B"), grade_step("a")]
        graders += [grade_step("b"), grade_step(), rubric("A", pass_mark=0.5)]
        return [Grader(grader).digest_code() for grader in graders]

    digests = digest_graders()
    log.append(1)
    assert digest_graders() == digests
    assert len(set(digests)) == len(digests)


async def test_judge_receives_a_result_above_the_default_limit(stub):
    @tool(max_chars=20_000)
    def read_policy() -> str:
        """Return the policy."""
        return "x" * 10_000 + "last clause"

    async def call_tool(run, _):
        await Tools(read_policy).call(run, "read_policy", {})

    requests = []
    stub.script(lambda body: requests.append(str(body)) or '{"why": "", "met": true}')
    await compare([call_tool], [Case(id="a", input=1)], model=stub.model(), grade=rubric("A"))
    assert "last clause" in requests[0]
