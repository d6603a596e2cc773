"""Field-level grading, and a rubric's reference."""

import pytest
from helpers import asks, run_single_trial
from pydantic import BaseModel
from stub import get_last_message

from agentlab import grade_fields, rubric


class Line(BaseModel):
    name: str
    price: float


class Invoice(BaseModel):
    total: float
    lines: list[Line]
    note: str | None = None


class Refund(BaseModel):
    name: str
    price: float


LAMP = {"name": "lamp", "price": 10}
DESK = {"name": "desk", "price": 20}
EXPECTED = {"total": "$30.00", "lines": [LAMP, DESK]}


async def grade_output(stub, output, expected, grade=None):
    async def variant(run, question):
        return output

    return await run_single_trial(variant, stub.model(), expected, grade=grade)


@pytest.mark.parametrize(
    ("output", "options", "score"),
    [
        (Invoice(total=30, lines=[LAMP, DESK]), {}, 1),
        (Invoice(total=31, lines=[LAMP, DESK]), {}, 4 / 5),
        (Invoice(total=30, lines=[LAMP]), {}, 3 / 5),
        (Invoice(total=30, lines=[LAMP, DESK, DESK], note="extra"), {}, 5 / 8),
        (Invoice(total=30, lines=[DESK, LAMP]), {}, 1 / 5),
        (Invoice(total=30, lines=[DESK, LAMP]), {"ordered": False}, 1),
        (Invoice(total=30, lines=[DESK | {"price": 2}]), {"ordered": False}, 2 / 5),
        (Invoice(total=3, lines=[LAMP, DESK | {"price": 2}]), {"ignore": "lines.price"}, 2 / 3),
        ('{"total": 30, "lines": []}', {}, 1 / 5),
        ("I do not know", {}, 0),
        (None, {}, 0),
        ({}, {}, 0),
    ],
)
async def test_the_score_is_the_fraction_of_matching_leaves(stub, output, options, score):
    row = await grade_output(stub, output, EXPECTED, grade_fields(**options))
    assert (row.score, row.passed) == (pytest.approx(score), score == 1)


async def test_pass_mark_allows_partial_credit_to_pass(stub):
    output = Invoice(total=31, lines=[LAMP, DESK])
    assert (await grade_output(stub, output, EXPECTED, grade_fields(pass_mark=0.8))).passed


@pytest.mark.parametrize(
    ("output", "expected", "reason"),
    [
        (
            Invoice(total=30, lines=[LAMP | {"name": "lämp"}]),
            EXPECTED,
            'wrong answer: lines[0].name: expected "lamp", got "lämp"; '
            'lines[1]: expected {"name": "desk", "price": 20}, got nothing',
        ),
        ([Refund(**LAMP)], [Line(**LAMP)], "wrong answer: [0]: expected Line, got Refund"),
        (4, 5, "wrong answer"),
    ],
)
async def test_the_default_grader_names_the_differing_fields(stub, output, expected, reason):
    assert (await grade_output(stub, output, expected)).reason == reason


async def test_a_long_list_of_differences_is_shortened(stub):
    row = await grade_output(stub, ["x" * 1000] * 1000, ["y"] * 1000)
    assert row.reason.endswith("and 990 more") and len(row.reason) < 1300


@pytest.mark.parametrize("reference", [False, True])
async def test_a_rubric_sees_expected_only_as_a_reference(stub, reference):
    stub.script("ok", {"why": "because", "met": True})
    grade = rubric("Agrees with the reference.", reference=reference)
    await run_single_trial(asks, stub.model(), "Paris", grade=grade)
    assert ('"reference": "Paris"' in get_last_message(stub.requests[-1])) == reference
