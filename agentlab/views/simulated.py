"""The notes that accompany figures from simulated users."""

from typing import TYPE_CHECKING

from agentlab.views.formatting import format_count, format_money, format_percent, format_plural

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis


def describe_simulation(results: "ResultsAnalysis") -> list[str]:
    """Return the notes on the simulated users in `results`, or on those that it leaves out."""
    simulated = results.omitted_part or results
    if not (simulated.is_simulated and simulated.runs):
        return []
    trials = simulated.trials
    tokens = trials["user_tokens"].astype(float).mean()
    cost = trials["user_cost"].mean()
    notes = [
        f"Users were simulated by {simulated.user_model}, whose usage is not in the figures "
        f"above: {format_count(tokens)} tokens per trial, cost {format_money(cost)}. Simulated "
        "users tend to be more cooperative than people."
    ]
    if results.omitted_part:
        completion = simulated.summary()["completion"]
        listed = ", ".join(f"{name}: {format_percent(rate)}" for name, rate in completion.items())
        notes.insert(
            0,
            f"The figures above leave out {format_plural(len(simulated.cases), 'case')} with a "
            f'simulated user (completion of {listed}). See results.only(user="simulated").',
        )
    return notes
