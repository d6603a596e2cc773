from pathlib import Path

import pandas as pd
import pytest
from log_samples import MESSAGES, make_chat_rows, write_rows
from pandas.testing import assert_frame_equal

from agentlab import Results, load_logs
from agentlab.views.charts import CHARTS, build_charts


def load_conversations(*labels):
    rows = [{"messages": MESSAGES, "passed": label, "tags": "shop"} for label in labels]
    return load_logs(write_rows(rows), model="gpt-4o")


def test_unlabelled_logs_have_usage_and_no_completion():
    logs = load_conversations(None, None)
    row = logs.summary().iloc[0]
    assert pd.isna(row[["completion", "completion_low", "completion_high"]]).all()
    assert (row["trials"], row["calls"], row["unfinished"]) == (2, 3, 0)
    assert row["cost"] == pytest.approx(logs.trials["cost"].mean())
    assert logs.failures().empty
    assert logs.steps()["calls"].sum() == 3
    assert logs.pass_k().isna().all()
    assert not logs.recommend(0.5)
    assert "no pass or fail labels" in repr(logs)
    assert "no label" in repr(logs.trace("logs", "1"))
    assert [chart.title for chart in build_charts(logs)] == [
        "Tokens per case",
        "Cost of 1,000 cases",
    ]
    for name in CHARTS:
        assert "nan" not in logs.chart(name).bundle["image/svg+xml"].replace("dominant", "")


def test_completion_is_over_the_labelled_trials():
    logs = load_conversations(True, False, None, None)
    row = logs.summary().iloc[0]
    assert (row["completion"], row["cases"], row["trials"]) == (0.5, 2, 4)
    assert logs.pass_k(1).iloc[0] == 0.5
    assert "leaves out 2 trials with no label" in repr(logs)


@pytest.mark.parametrize("label", [True, None])
def test_estimates_are_labelled_in_every_view_and_file(label):
    original = load_conversations(label)
    original.save("logs.json")
    logs = Results.load("logs.json")
    assert_frame_equal(logs.trials, original.trials)
    logs.report("report.html")
    logs.to_csv("trials.csv")
    dashboard = logs.dashboard()
    pages = [
        repr(logs),
        repr(logs.priced_as("gpt-4o-mini")),
        repr(logs.chart("tokens")),
        repr(logs.chart("cost")),
        dashboard.table.value,
        dashboard.bill.value,
        Path("report.html").read_text(),
    ]
    assert all("tokens estimated" in page for page in pages)
    assert "est. tokens" in dashboard.picker.html
    assert pd.read_csv("trials.csv")["estimated_calls"].tolist() == [3]
    trace = repr(logs.trace("logs", "1"))
    assert trace.count("an estimated") >= 4
    assert " ms" not in trace


def test_logged_usage_is_not_called_an_estimate():
    logs = load_logs(write_rows(make_chat_rows()))
    assert logs.label == "gpt-4o, logged, at its list price"
    assert "estimate" not in repr(logs)
    assert "estimated_calls" not in logs.trials
