"""`distill_agent`: from the traces of a `react` variant to a variant that needs fewer calls."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from agentlab import threads
from agentlab.analysis.distill.episodes import (
    Episode,
    Step,
    find_read_only_tools,
    read_episodes,
    read_examples,
)
from agentlab.analysis.distill.mining import PolicyMiner
from agentlab.analysis.distill.selection import PromptSearch, Selection
from agentlab.analysis.distill.source import format_source, load_policy
from agentlab.analysis.distill.validation import (
    ValidatedRule,
    fit_policy,
    get_kind,
    iter_predictions,
)
from agentlab.analysis.patterns.next_action import MIN_ACTION_PRECISION
from agentlab.loops.rule_policy import PolicyAgent, RulePolicy
from agentlab.results.data import ResultsData, Trial, select_names
from agentlab.run.execution import Variant
from agentlab.tools.wrappers import get_function_name

if TYPE_CHECKING:
    import pandas as pd

MIN_PASSED_CASES = 12
_RULE_COLUMNS = ["rule", "kind", "support", "precision", "min_confidence"]


class DistilledAgent(PolicyAgent):
    """The variant that `distill_agent` returns. It runs the policy that `source` defines.

    Attributes:
        source: The Python module that defines `POLICY`.
        policy: That `POLICY`.
        summary: What was distilled, or why nothing was.
        rules: One row per rule, with its support and precision on held-out cases.
        calls_saved: The fraction of the original's model calls that rules took on held-out cases.
        selection: The selection of examples and tools, or None without `max_calls`.
    """

    def __init__(
        self,
        agent: Variant,
        name: str,
        policy: RulePolicy,
        rules: Sequence[ValidatedRule],
        miner: PolicyMiner,
        summary: str,
        calls_saved: float = 0.0,
        selection: Selection | None = None,
    ) -> None:
        import pandas as pd

        self.source = format_source(policy, rules)
        super().__init__(agent, load_policy(self.source), name)
        self.summary = summary
        self.calls_saved = calls_saved
        self.selection = selection
        rows = [
            (r.rule.name, get_kind(r.rule), r.support, r.precision, r.rule.min_confidence)
            for r in rules
        ]
        self.rules = pd.DataFrame(rows, columns=_RULE_COLUMNS).set_index("rule")
        # A new miner has no cache, which would keep the traces in memory.
        self._miner = PolicyMiner(miner.tools, miner.read_only_tools, miner.exact_replies)

    def estimate_saving(self, results: ResultsData, variant: str) -> "pd.Series[float]":
        """Return `calls_saved` and `precision` on the traces of `variant` in `results`.

        Nothing is run, so this does not show the effect on completion.
        """
        import pandas as pd

        trials = _select_trials(results, variant, None)
        episodes = read_episodes(trials, results.cases)
        predictions = [item for _, item in iter_predictions(self._miner, self.policy, episodes)]
        outcomes = [item.is_correct for item in predictions if item.is_correct is not None]
        steps = [item.step for item in predictions if item.is_correct is not False]
        return pd.Series(
            {
                "calls_saved": _compute_calls_saved(steps, episodes, trials),
                "precision": sum(outcomes) / len(outcomes) if outcomes else float("nan"),
            }
        )

    def __repr__(self) -> str:
        return self.summary


@threads.must_await
async def distill_agent(
    results: ResultsData,
    variant: str | Variant,
    *,
    name: str = "distilled",
    max_calls: int = 0,
    read_only_tools: Collection[str] = (),
    min_precision: float = MIN_ACTION_PRECISION,
    exact_replies: bool = False,
    case_ids: Iterable[str] | None = None,
) -> DistilledAgent:
    """Return a variant in which rules take the steps of `variant` that its traces show they can.

    Args:
        results: A comparison on dev cases.
        variant: The name of a variant that calls `react`. For loaded results, pass the function.
        name: The name of the new variant.
        max_calls: The budget of model calls for selecting examples and tools, which reruns dev
            cases. With 0, no model and no tool is called, and the prompt is unchanged.
        read_only_tools: Tools with no declared risk that change nothing. Others count as writes.
        min_precision: The held-out precision that a read, reply or hand-over needs.
        exact_replies: Whether a template must reproduce the model's replies exactly.
        case_ids: The cases whose traces are used. By default, all are.
    """
    _validate_options(results, max_calls, min_precision)
    variant_name, agent = _resolve_variant(results, variant)
    trials = _select_trials(results, variant_name, case_ids)
    episodes = read_episodes(trials, results.cases)
    tools = sorted(frozenset().union(*(episode.tools for episode in episodes)))
    declared = select_names(read_only_tools, tools, "tool") if episodes else []
    miner = PolicyMiner(tools, {*find_read_only_tools(trials), *declared}, exact_replies)
    passed_count = len({episode.case for episode in episodes if episode.passed})
    if passed_count < MIN_PASSED_CASES:
        reason = (
            f"Too few traces: {variant_name} has {passed_count} passing cases with a react loop, "
            f"and at least {MIN_PASSED_CASES} are needed. Nothing was changed."
        )
        warnings.warn(reason, stacklevel=2)
        return DistilledAgent(agent, name, RulePolicy(tools), [], miner, reason)
    policy, rules = fit_policy(miner, episodes, min_precision)
    policy = replace(policy, read_only_tools=declared)
    steps = [p.step for rule in rules for p in rule.predictions if p.is_correct is not False]
    calls_saved = _compute_calls_saved(steps, episodes, trials)
    sentences = [
        f"No rule was precise enough on the {passed_count} passing cases of {variant_name}."
    ]
    if rules:
        sentences = [
            f"{len(rules)} rule{'s' * (len(rules) > 1)} from {passed_count} passing cases of "
            f"{variant_name} took {calls_saved:.0%} of its model calls on held-out cases."
        ]
    selection = None
    if max_calls:
        policy, selection = await _select_prompt(results, agent, name, policy, episodes, max_calls)
        sentences.append(selection.summary)
    elif read_examples(episodes):
        sentences.append("The prompt is unchanged. Pass max_calls to select among its examples.")
    if not (rules or policy.dropped_tools):
        policy = replace(policy, vocabulary=None)
    summary = " ".join(sentences)
    return DistilledAgent(agent, name, policy, rules, miner, summary, calls_saved, selection)


def _validate_options(results: ResultsData, max_calls: int, min_precision: float) -> None:
    if not isinstance(results, ResultsData):
        raise TypeError(f"results must be the Results of compare, not {type(results).__name__}.")
    if type(max_calls) is not int or max_calls < 0:
        raise ValueError(f"max_calls must be an integer >= 0, not {max_calls!r}.")
    if max_calls and results.origin is None:
        raise ValueError("max_calls reruns dev cases, so it needs results from compare.")
    if not 0.5 < min_precision <= 1:
        raise ValueError(f"min_precision must be above 0.5 and at most 1, not {min_precision!r}.")


def _resolve_variant(results: ResultsData, variant: str | Variant) -> tuple[str, Variant]:
    functions = results.origin.setup.variants if results.origin else {}
    if callable(variant):
        names = (name for name, function in functions.items() if function is variant)
        return next(names, get_function_name(variant)), variant
    select_names(variant, results.variants, "variant")
    if variant not in functions:
        raise ValueError(
            f"These results do not hold the code of {variant!r}. Pass the function as variant."
        )
    return variant, functions[variant]


def _select_trials(
    results: ResultsData, variant: str, case_ids: Iterable[str] | None
) -> list[Trial]:
    """Return the graded trials of `variant` on `case_ids`. None selects all cases."""
    select_names(variant, results.variants, "variant")
    known_ids = {case.id for case in results.cases}
    selected_ids = known_ids if case_ids is None else set(case_ids)
    if unknown_ids := selected_ids - known_ids:
        raise ValueError(f"case_ids has {min(unknown_ids)!r}, which is not a case of the results.")
    return [
        trial
        for trial in results.runs
        if trial.variant == variant and trial.case in selected_ids and trial.passed is not None
    ]


def _compute_calls_saved(
    steps: Iterable[Step], episodes: Sequence[Episode], trials: Sequence[Trial]
) -> float:
    """Return the fraction of the model calls of `trials` whose actions are all among `steps`."""
    taken = set(steps)
    is_saved: dict[int, bool] = defaultdict(lambda: True)
    for episode in episodes:
        for step in episode.steps:
            is_saved[id(step.span)] &= step in taken
    return sum(is_saved.values()) / max(1, sum(len(trial.trace.calls) for trial in trials))


async def _select_prompt(
    results: ResultsData,
    agent: Variant,
    name: str,
    policy: RulePolicy,
    episodes: Sequence[Episode],
    max_calls: int,
) -> tuple[RulePolicy, Selection]:
    """Return `policy` with the examples and tools that its remaining model calls need."""
    examples = read_examples(episodes)

    def build_policy(indexes: tuple[int, ...], dropped_tools: tuple[str, ...]) -> RulePolicy:
        reduced = replace(policy, dropped_tools=list(dropped_tools))
        if len(indexes) == len(examples):
            return reduced
        return replace(reduced, example_count=len(examples), example_indexes=list(indexes))

    origin = results.origin
    case_ids = {episode.case for episode in episodes}
    cases = [case for case in origin.setup.cases if case.id in case_ids]
    search = PromptSearch(
        origin, cases, name, lambda *prompt: build_policy(*prompt).wrap_agent(agent), max_calls
    )
    trials = (episode.conversation.trial for episode in episodes)
    used_tools = {span.name for trial in trials for span in trial.trace.tool_calls}
    selection = await search.find_selection(examples, policy.tools, used_tools)
    return build_policy(selection.indexes, selection.dropped_tools), selection
