import pytest
from helpers import asks, make_cases
from stub import get_last_message

from agentlab import chart_models, compare

PLOTLY = "application/vnd.plotly.v1+json"


def answer_by_model(request):
    is_right = request["model"] == "strong" or get_last_message(request).endswith("0")
    return "ok" if is_right else "no"


async def return_constant(run, _):
    return "ok"


async def test_each_model_has_a_bar_for_each_of_its_variants(stub):
    stub.script(answer_by_model)
    weak = await compare([asks, return_constant], make_cases(4), model=stub.model("weak"))
    strong = await compare([asks], make_cases(4), model=stub.model("strong"))
    traces = chart_models([weak, strong]).bundle[PLOTLY]["data"]
    bars = {trace["name"]: trace["x"] for trace in traces if trace["type"] == "bar"}
    assert bars == {"weak": [25, 100], "strong": [100]}

    labels = chart_models([weak, strong], "cost").bundle[PLOTLY]["layout"]["annotations"]
    assert [label["text"] for label in labels[1:]] == ["unknown", "&#36;0", "unknown"]


async def test_results_on_different_cases_are_refused(stub):
    first = await compare([return_constant], make_cases(2), model=stub.model())
    second = await compare([return_constant], make_cases(3), model=stub.model())
    with pytest.raises(ValueError, match="different cases, such as 'c2'"):
        chart_models([first, second])
