"""Selection of the few-shot examples and tools that a prompt needs, under a call budget."""

import inspect
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from agentlab import threads
from agentlab.cases.case import Case
from agentlab.errors import StudyError, TrialError
from agentlab.plain import compute_digest, to_text
from agentlab.results.data import Trial
from agentlab.run import Run
from agentlab.run.budget import Budget, Meter
from agentlab.run.execution import Variant
from agentlab.study.compare import create_comparison, execute_comparison
from agentlab.study.runner import Comparison
from agentlab.study.sampling import shuffle_cases
from agentlab.tools import Tools
from agentlab.tools.wrappers import get_function_name

if TYPE_CHECKING:
    import pandas as pd

MIN_PASSED_CASES = 10
_BASELINE_FRACTION = 0.25  # of max_calls, which leaves enough for three complete attempts
_UNLIMITED = dict.fromkeys(Budget.model_fields, 2**53)
_SKIPPED = "skipped"

# Maps the indexes of the examples to keep, and the names of the tools to drop, to a variant.
BuildVariant = Callable[[tuple[int, ...], tuple[str, ...]], Variant]


@dataclass(frozen=True)
class Attempt:
    """The `trials` of one prompt, which has the examples `indexes` and lacks `dropped_tools`."""

    indexes: tuple[int, ...]
    dropped_tools: tuple[str, ...]
    trials: list[Trial]

    @property
    def passed_count(self) -> int:
        return sum(trial.passed is True for trial in self.trials)

    @property
    def token_count(self) -> int:
        return count_trial_tokens(self.trials)


@dataclass(repr=False)
class Selection:
    """The cheapest prompt found that passes as many dev cases as the complete prompt.

    Args:
        indexes: The indexes of the selected examples, ascending.
        dropped_tools: The names of the tools that are not needed.
        summary: The outcome, in a sentence.
        attempts: One row per prompt that was run, beginning with the complete one.
        trials: The trials of all attempts, which are the cost of the selection.
        examples: The selected examples.
        tools: The selected tools, as `Tools` or as names, like the argument.
    """

    indexes: tuple[int, ...]
    dropped_tools: tuple[str, ...]
    summary: str
    attempts: "pd.DataFrame"
    trials: list[Trial]
    examples: list[Any] = field(default_factory=list)
    tools: Any = None

    @property
    def calls(self) -> int:
        """The number of model calls that the variant made during the selection."""
        return sum(len(trial.trace.calls) for trial in self.trials)

    def __repr__(self) -> str:
        return self.summary


def count_trial_tokens(trials: Iterable[Trial]) -> int:
    """Return the input and output tokens of the model calls in `trials`."""
    usages = (span.usage for trial in trials for span in trial.trace.calls)
    return sum(usage.input + usage.output for usage in usages if usage)


@threads.must_await
async def select_examples(
    variant: Callable[..., Any],
    examples: Iterable[Any],
    cases: Iterable[Case],
    *,
    max_calls: int,
    tools: Tools | Sequence[str] | None = None,
    **options: Any,
) -> Selection:
    """Return the fewest `examples` and `tools` found with which `variant` passes as many cases.

    Args:
        variant: `async def f(run, input, examples)`, or `f(run, input, examples, tools)` if
            `tools` is given.
        examples: The few-shot examples, in any format.
        cases: Dev cases. As many are used as `max_calls` allows.
        max_calls: The maximum number of model calls by `variant`, replayed ones included.
        tools: The tools, or their names. Those that no case and no example calls may be dropped.
        options: Arguments of `compare`, such as `model`, `grade`, `world` and `recording`.
    """
    all_examples = list(examples)
    tool_names = [tool if isinstance(tool, str) else tool.name for tool in tools or ()]

    def get_tools(dropped_tools: Collection[str]) -> Any:
        names = [name for name in tool_names if name not in dropped_tools]
        return tools.only(*names) if isinstance(tools, Tools) else names

    def build_variant(indexes: tuple[int, ...], dropped_tools: tuple[str, ...]) -> Variant:
        async def run_with_subset(run: Run, value: Any) -> Any:
            arguments = [[all_examples[index] for index in indexes]]
            if tools is not None:
                arguments.append(get_tools(dropped_tools))
            return await threads.call_function(variant, run, value, *arguments)

        return run_with_subset

    _check_parameters(variant, has_tools=tools is not None)
    name = get_function_name(variant)
    comparison = create_comparison({name: build_variant((), ())}, cases, **options)
    search = PromptSearch(comparison, comparison.setup.cases, name, build_variant, max_calls)
    selection = await search.find_selection(all_examples, tool_names)
    selection.examples = [all_examples[index] for index in selection.indexes]
    if tools is not None:
        selection.tools = get_tools(selection.dropped_tools)
    return selection


def _check_parameters(variant: Callable[..., Any], has_tools: bool) -> None:
    names = ["run", "input", "examples", *(["tools"] if has_tools else [])]
    try:
        inspect.signature(variant).bind(*names)
    except TypeError:
        raise TypeError(f"variant must be a function: async def f({', '.join(names)}).") from None


class PromptSearch:
    """Backward elimination: drops groups of examples, and halves a group whose removal is a loss.

    Args:
        comparison: Supplies the model, grader, world and recording.
        cases: The dev cases.
        name: The prefix of each attempt's name in the recording.
        build_variant: Returns the variant for a prompt.
        max_calls: The maximum number of model calls of all attempts together.
    """

    def __init__(
        self,
        comparison: Comparison,
        cases: list[Case],
        name: str,
        build_variant: BuildVariant,
        max_calls: int,
    ) -> None:
        if type(max_calls) is not int or max_calls < 1:
            raise ValueError(f"max_calls must be an integer >= 1, not {max_calls!r}.")
        self._comparison = comparison
        self._cases = shuffle_cases(cases)
        self._name = name
        self._build_variant = build_variant
        self._max_calls = max_calls
        self._remaining_calls = max_calls
        self._attempts: list[Attempt] = []
        self._accepted: list[Attempt] = []

    async def find_selection(
        self, examples: Sequence[Any], tool_names: Sequence[str], used_tools: set[str] | None = None
    ) -> Selection:
        """Return the selection among `examples` and `tool_names`.

        `used_tools` are the tools that the dev cases call. By default they are read from the first
        attempt, provided that it covers every case.
        """
        cases = self._cases
        call_limit = max(1, int(self._max_calls * _BASELINE_FRACTION))
        baseline = await self._run_attempt(tuple(range(len(examples))), (), cases, call_limit)
        self._accepted.append(baseline)
        evidence = sum(bool(trial.passed and trial.trace.calls) for trial in baseline.trials)
        if evidence < MIN_PASSED_CASES:
            advice = "Add dev cases" if len(baseline.trials) == len(cases) else "Raise max_calls"
            return self._build_selection(
                f"The prompt is unchanged: {evidence} passing cases called the model, and "
                f"{MIN_PASSED_CASES} are needed. {advice}."
            )
        if used_tools is None and len(baseline.trials) == len(cases):
            used_tools = {span.name for t in baseline.trials for span in t.trace.tool_calls}
        cases = cases[: len(baseline.trials)]
        if used_tools is not None:
            needed = used_tools | set(re.findall(r"[\w-]+", to_text(list(examples))))
            if dropped := tuple(name for name in tool_names if name not in needed):
                await self._try_prompt(baseline.indexes, dropped, cases)
        await self._eliminate_examples(rank_examples(examples), cases)
        best = self._accepted[-1]
        return self._build_selection(
            f"Kept {len(best.indexes)} of {len(examples)} examples and dropped "
            f"{len(best.dropped_tools)} tools. On {len(cases)} dev cases, {best.passed_count} pass "
            f"with {best.token_count:,} tokens, against {baseline.passed_count} with "
            f"{baseline.token_count:,}."
        )

    async def _eliminate_examples(self, ranking: list[int], cases: list[Case]) -> None:
        # Short prompts come first: they are the cheapest to try, and they save the most.
        for size in (0, len(ranking) // 4, len(ranking) // 2):
            indexes = tuple(sorted(ranking[:size]))
            if await self._try_prompt(indexes, self._accepted[-1].dropped_tools, cases):
                ranking = ranking[:size]
                break
        groups = deque([ranking] if ranking else [])
        while groups:
            group = groups.popleft()
            best = self._accepted[-1]
            indexes = tuple(sorted(set(best.indexes) - set(group)))
            if not await self._try_prompt(indexes, best.dropped_tools, cases) and len(group) > 1:
                middle = len(group) // 2
                groups += [group[middle:], group[:middle]]

    async def _try_prompt(
        self, indexes: tuple[int, ...], dropped_tools: tuple[str, ...], cases: list[Case]
    ) -> bool:
        """Run a new prompt on `cases` if the budget allows, and return whether it is accepted."""
        baseline = self._accepted[0]
        best = self._accepted[-1]
        is_known = any(
            (attempt.indexes, attempt.dropped_tools) == (indexes, dropped_tools)
            for attempt in self._attempts
        )
        if is_known or self._remaining_calls < sum(len(t.trace.calls) for t in best.trials):
            return False
        max_failures = len(cases) - baseline.passed_count
        attempt = await self._run_attempt(
            indexes, dropped_tools, cases, self._remaining_calls, max_failures
        )
        is_accepted = (
            len(attempt.trials) == len(cases)
            and attempt.passed_count >= baseline.passed_count
            and attempt.token_count <= best.token_count
        )
        if is_accepted:
            self._accepted.append(attempt)
        return is_accepted

    async def _run_attempt(
        self,
        indexes: tuple[int, ...],
        dropped_tools: tuple[str, ...],
        cases: list[Case],
        call_limit: int,
        max_failures: int | None = None,
    ) -> Attempt:
        """Run `cases` in order, until `call_limit` calls or more than `max_failures` failures."""
        variant = self._build_variant(indexes, dropped_tools)
        meter = Meter(Budget(**_UNLIMITED | {"calls": call_limit}), owner="The selection")
        failure_count = 0

        async def run_within_limits(run: Run, value: Any) -> Any:
            nonlocal failure_count
            if len(comparison.trials) > 1 and not comparison.trials[-2].passed:
                failure_count += 1
            if meter.reached or (max_failures is not None and failure_count > max_failures):
                raise TrialError(_SKIPPED, "The attempt has ended.")
            run.meter.outer = meter
            return await threads.call_function(variant, run, value)

        origin = self._comparison
        name = f"{self._name}.selection.{compute_digest([indexes, dropped_tools], 6)}"
        comparison: Comparison = replace(
            origin,
            setup=replace(origin.setup, variants={name: run_within_limits}, cases=cases, out=None),
            mode="replay" if origin.mode == "replay" else "record",
            repeats=[0],
            study=origin.study.create_session(),
            stop_early=None,
            pilot_of=None,
            executor=None,
            concurrency=1,  # The trial at which a limit is reached must be the same in a replay.
        )
        results = await execute_comparison(comparison)
        if results.stopped:
            raise StudyError(f"The selection of examples did not finish. {results.stopped}")
        self._remaining_calls -= meter.calls
        started = [trial for trial in results.runs if trial.status != _SKIPPED]
        self._attempts.append(Attempt(indexes, dropped_tools, started))
        return Attempt(indexes, dropped_tools, started[:-1] if meter.reached else started)

    def _build_selection(self, summary: str) -> Selection:
        import pandas as pd

        accepted = {(attempt.indexes, attempt.dropped_tools) for attempt in self._accepted}
        rows = [
            {
                "examples": len(attempt.indexes),
                "dropped_tools": len(attempt.dropped_tools),
                "cases": len(attempt.trials),
                "passed": attempt.passed_count,
                "calls": sum(len(trial.trace.calls) for trial in attempt.trials),
                "tokens": attempt.token_count,
                "accepted": (attempt.indexes, attempt.dropped_tools) in accepted,
            }
            for attempt in self._attempts
        ]
        best = self._accepted[-1]
        trials = [trial for attempt in self._attempts for trial in attempt.trials]
        summary += f" It used {self._max_calls - self._remaining_calls} of {self._max_calls} calls."
        return Selection(best.indexes, best.dropped_tools, summary, pd.DataFrame(rows), trials)


def rank_examples(examples: Sequence[Any]) -> list[int]:
    """Return the indexes of `examples`, ordered so that each prefix shows many kinds of output.

    This is greedy set cover of the words of the outputs, weighted by their number of examples.
    """
    from agentlab.memory.text import split_words  # It loads numpy.

    outputs = [item[1:] if isinstance(item, tuple | list) else item for item in examples]
    words = [set(filter(str.isalpha, split_words(to_text(output)))) for output in outputs]
    frequencies = Counter(word for example_words in words for word in example_words)
    remaining = list(range(len(examples)))
    uncovered: set[str] = set()
    ranking = []
    while remaining:
        if not any(words[index] & uncovered for index in remaining):
            uncovered = set(frequencies)
        gains = [sum(frequencies[word] for word in words[index] & uncovered) for index in remaining]
        ranking.append(remaining.pop(gains.index(max(gains))))
        uncovered -= words[ranking[-1]]
    return ranking
