import shutil

import pandas as pd
import pytest
from helpers import ROOT, make_cases

from agentlab import Grade, Model, chart_history, compare, load_history


async def answer(run, question):
    return "ok"


async def save_study(path, case_count=2, grade=None):
    variants = {"a": answer, "b": lambda run, question: "no"}
    results = await compare(variants, make_cases(case_count), model=Model("local"), grade=grade)
    results.save(path)
    return results


async def test_rows_are_in_time_order_and_mark_changes(tmp_path):
    directory = tmp_path / "results"
    first = await save_study(directory / "z.json")
    await save_study(directory / "y.json")
    await save_study(directory / "x" / "results.json", 3)
    await save_study(directory / "w.json", 3, lambda output: Grade(True, score=-2))
    (directory / "z.json").touch()
    history = load_history(directory)
    assert history["variant"].tolist() == ["a", "b"] * 4
    rows = history[history["variant"] == "b"]
    assert rows["file"].tolist() == ["z.json", "y.json", "x/results.json", "w.json"]
    assert rows["completion"].tolist() == [0, 0, 0, 1]
    assert rows["cases_changed"].tolist() == [False, False, True, False]
    assert rows["graders_changed"].tolist() == [False, False, False, True]
    assert (history.time[0], history.cases_digest[0]) == (first.created_at, first.cases_digest)

    plot = chart_history(history).bundle["application/vnd.plotly.v1+json"]
    assert [label["text"] for label in plot["layout"]["annotations"][1:]] == ["cases", "graders"]
    assert plot["data"][-1]["y"] == [0, 0, 0, 100]
    line = chart_history(rows, "tokens").figure().data[-2]
    assert line.x == (0, 1, None)  # It ends at the first change.
    selection = history[history["file"].isin(["z.json", "w.json"])]
    assert ">both<" in chart_history(selection).bundle["image/svg+xml"]
    assert chart_history(history, "score").figure().layout.yaxis.range[0] < -2
    with pytest.raises(ValueError, match="no measure 'speed'"):
        chart_history(history, "speed")


async def test_old_files_load_and_other_files_are_named(tmp_path):
    directory = tmp_path / "results"
    await save_study(directory / "new.json")
    await save_study(directory / ".ipynb_checkpoints" / "new-checkpoint.json")
    old_names = {"results-1.json", "baseline-1.json", "results-2.json", "baseline-2.json"}
    for name in old_names:
        shutil.copy(ROOT / "tests/formats" / name, directory)
    (directory / "cut.json").write_bytes((directory / "new.json").read_bytes()[:200])
    (directory / "list.json").write_text("[1]")
    with pytest.warns(UserWarning, match=r"skipped (cut|list)\.json") as caught:
        history = load_history(directory)
    assert len(caught) == 2
    assert set(history.attrs["skipped"]) == {"cut.json", "list.json"}
    assert set(history["file"]) == old_names | {"new.json"}
    assert history["time"].is_monotonic_increasing
    old = history[history["file"] == "baseline-1.json"].iloc[0]
    assert pd.isna(old.commit)
    assert pd.isna(old.cases_digest)
    assert chart_history(history, "tokens")


def test_an_empty_directory_has_no_rows_and_a_missing_one_raises(tmp_path):
    history = load_history(tmp_path)
    assert history.empty
    with pytest.raises(ValueError, match="no values"):
        chart_history(history)
    with pytest.raises(FileNotFoundError, match="missing"):
        load_history(tmp_path / "missing")


async def test_named_metrics_are_columns_and_measures(tmp_path):
    await save_study(tmp_path / "results" / "a.json")
    await save_study(tmp_path / "results" / "b.json", grade={"length": lambda output: 2.5})
    history = load_history(tmp_path / "results")
    assert history["score_length"].fillna(0).tolist() == [0, 0, 2.5, 2.5]
    assert chart_history(history, "length").figure().data[-1].y == (2.5,)
