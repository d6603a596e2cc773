import pandas as pd
import pytest

from agentlab import Case, split_cases

CASES = [Case(id=f"c{n}", input={"customer": n // 4, "text": str(n)}) for n in range(40)]


def get_ids(cases):
    return {case.id for case in cases}


@pytest.mark.parametrize(
    ("fraction", "test_count"), [(0.5, 20), (0.3, 12), (0.001, 1), (0.999, 39)]
)
def test_a_split_is_a_partition_of_the_requested_size(fraction, test_count):
    dev, test = split_cases(CASES, fraction)
    assert len(test) == test_count
    assert dev == [case for case in CASES if case not in test]


def test_a_split_is_the_same_in_every_process():
    assert [case.id for case in split_cases(CASES[:10])[1]] == ["c0", "c2", "c3", "c4", "c7"]


@pytest.mark.parametrize("group_by", [None, "customer"])
def test_a_split_depends_on_the_seed_and_not_on_the_order(group_by):
    expected = get_ids(split_cases(CASES, group_by=group_by)[1])
    assert get_ids(split_cases(reversed(CASES), group_by=group_by)[1]) == expected
    assert get_ids(split_cases(CASES, seed=1, group_by=group_by)[1]) != expected


def test_an_added_case_moves_at_most_one_other():
    for count in range(2, 40):
        before = get_ids(split_cases(CASES[:count])[1])
        after = get_ids(split_cases(CASES[: count + 1])[1])
        assert len((before ^ after) - {CASES[count].id}) <= 1


@pytest.mark.parametrize(
    "group_by", ["customer", lambda case: case.input["customer"], lambda c: [c.input["customer"]]]
)
def test_groups_stay_together(group_by):
    dev, test = split_cases(CASES, group_by=group_by)
    assert len(test) == 20
    assert {c.input["customer"] for c in dev}.isdisjoint(c.input["customer"] for c in test)


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.99])
def test_a_dominant_group_leaves_neither_set_empty(fraction):
    for seed in range(5):
        halves = split_cases(CASES, fraction, seed, lambda case: case.id == "c0")
        assert sorted(map(len, halves)) == [1, 39]


def test_a_dataframe_is_grouped_by_a_column_and_missing_values_are_unrelated():
    frame = pd.DataFrame(
        {"id": list("abcdefgh"), "input": "x", "expected": 1, "author": ["A"] * 4 + [None] * 4}
    )
    dev, test = split_cases(frame, 0.25, group_by="author")
    assert len(test) == 2
    assert get_ids(dev) >= set("abcd")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_fraction": 50}, "got test_fraction=50"),
        ({"test_fraction": float("nan")}, "got test_fraction=nan"),
        ({"seed": None}, "got seed=None"),
        ({"group_by": "author"}, "group_by='author' is not a column"),
        ({"group_by": "tags"}, "at least 2 distinct group_by values"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        split_cases(CASES, **options)
