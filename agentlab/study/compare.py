"""Creating a comparison from the arguments of `compare`, and executing it."""

import asyncio
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from agentlab.cases.case import Case, validate_cases
from agentlab.cases.grading import Grader, Graders
from agentlab.errors import StudyError, UsageError
from agentlab.models.model import Model
from agentlab.replay.cursor import Mode
from agentlab.results.analysis import ResultsAnalysis
from agentlab.run import Study
from agentlab.run.budget import Budget, Spending
from agentlab.run.execution import Variant
from agentlab.study import cli_overrides, sampling
from agentlab.study.interrupt import handle_kernel_interrupt
from agentlab.study.runner import Attempt, Comparison, ProgressDisplay
from agentlab.study.variants import get_named_variants

if TYPE_CHECKING:
    from pandas import DataFrame


def create_comparison(
    variants: Iterable[Variant] | Mapping[str, Variant],
    cases: "Iterable[Case] | DataFrame",
    *,
    model: Model,
    grade: Graders | None = None,
    world: Callable[..., Any] | None = None,
    judge: Model | None = None,
    user_model: Model | None = None,
    repeats: int = 1,
    concurrency: int = 8,
    recording: str | Path | None = None,
    mode: Mode = "record",
    budget: Budget | None = None,
    max_cost: float = 20.0,
    max_tokens: int = 50_000_000,
    pilot: int | None = None,
    stop_early: bool | str = False,
    executor: Any = None,
) -> Comparison:
    """Validate the arguments of `compare`, and return the comparison that they describe."""
    models = {"model": model, "judge": judge or model, "user_model": user_model or model}
    for name, value in models.items():
        if not isinstance(value, Model):
            raise TypeError(f'{name} must be a Model, such as Model("local"), not {value!r}.')
    if not (world is None or callable(world)):
        raise TypeError("world must be a function or class, so that each trial gets a fresh one.")
    for name, number in (
        ("repeats", repeats),
        ("concurrency", concurrency),
        ("pilot", 1 if pilot is None else pilot),
    ):
        if not isinstance(number, int) or number < 1 or number is True:
            raise ValueError(f"{name} must be an integer >= 1, not {number!r}.")
    directory = None if recording is None else Path(recording).expanduser()
    named = get_named_variants(variants)
    setup = cli_overrides.apply_cli_overrides(
        cli_overrides.StudyConfig(named, validate_cases(cases), model, directory, mode)
    )
    model = setup.model
    grader = Grader(grade)
    judge = judge or model
    spend = Spending(max_cost, max_tokens, cost=0.0 if model.billed_pricing else None)
    full_case_count = len(setup.cases) if pilot else None
    if pilot:
        setup = replace(setup, cases=sampling.shuffle_cases(setup.cases)[:pilot])
    is_simulated = any(case.user_instructions for case in setup.cases)
    if stop_early and is_simulated and not all(case.user_instructions for case in setup.cases):
        raise ValueError("stop_early cannot test scripted and simulated users together.")
    baseline = next(iter(setup.variants)) if stop_early is True else (stop_early or None)
    if baseline and baseline not in named:
        raise ValueError(f"stop_early names no variant. Choose from: {', '.join(named)}.")
    return Comparison(
        setup,
        _resolve_mode(setup.mode),
        range(repeats),
        budget or Budget(),
        grader,
        judge if grader.needs_judge else None,
        world,
        Study(spend, asyncio.get_running_loop().create_future()),
        user_model=(user_model or model) if is_simulated else None,
        stop_early=baseline if baseline in setup.variants and len(setup.variants) > 1 else None,
        pilot_of=full_case_count,
        executor=executor,
        concurrency=concurrency,
    )


async def execute_comparison(
    comparison: Comparison, progress: ProgressDisplay | None = None
) -> ResultsAnalysis:
    """Run the trials of `comparison`, reporting to `progress`, and return its results."""
    concurrency = comparison.concurrency
    model = comparison.setup.model
    judge = comparison.judge or model
    user_model = comparison.user_model or model
    if model.weights or judge.weights or user_model.weights:
        concurrency = 1  # Queueing for this machine's cores would be counted as latency.
    async with model, judge, user_model:
        try:
            with handle_kernel_interrupt(comparison.mark_interrupted):
                await comparison.run(concurrency, _create_executor(comparison), progress)
        except (StudyError, UsageError, asyncio.CancelledError, KeyboardInterrupt) as error:
            if not isinstance(error, Exception):
                comparison.mark_interrupted()
            vars(error)["results"] = comparison.build_results()
            raise
        finally:
            await comparison.study.release_models()
    results = comparison.build_results()
    if results.stopped:
        warnings.warn(results.stopped, stacklevel=3)
    cli_overrides.finish_comparison(comparison.setup, comparison.recordings.files.values())
    return results


def _create_executor(comparison: Comparison) -> AbstractAsyncContextManager[Attempt]:
    """Return a context that yields the function which runs one trial, locally or on Dask."""
    if comparison.executor is None:
        return comparison.open_local_executor()
    from agentlab.study.dask.driver import Driver

    return Driver(comparison, comparison.executor)


def _resolve_mode(mode: str) -> Mode:
    forced_mode = os.environ.get("AGENTLAB_MODE")
    if forced_mode not in (None, "", "replay"):
        raise ValueError(f'AGENTLAB_MODE can only be "replay", not {forced_mode!r}.')
    if mode not in get_args(Mode):
        raise ValueError(f'mode is "record", "replay" or "fresh", not {mode!r}.')
    return cast(Mode, forced_mode or mode)
