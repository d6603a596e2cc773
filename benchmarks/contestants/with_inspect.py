"""Inspect AI, with its log on, and its display and live log off."""

from functools import partial
from typing import Any

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, get_model
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from openai import DefaultAioHttpClient

import work
from work import Figures, Job


def three_steps(cache: bool) -> Any:
    async def solve(state: Any, generate: Any) -> Any:
        number = state.input_text
        for _ in range(work.STEPS):
            state.messages = [
                ChatMessageSystem(content=work.SYSTEM),
                ChatMessageUser(content=work.build_question(number)),
            ]
            state = await generate(state, cache=cache)
            number = state.output.completion
        return state

    return solve


def cases(job: Job, cache: bool = False) -> Figures:
    clock = work.Clock()
    samples = [
        Sample(id=number, input=number, target=expected) for number, expected in job.cases.items()
    ]
    # With a custom `http_client`, Inspect's cache entries are not reusable by another process.
    transport = {} if cache else {"http_client": DefaultAioHttpClient()}
    name = f"openai-api/loopback/{work.MODEL}"
    model = get_model(name, base_url=job.url, api_key=work.KEY, **transport)
    [log] = eval(
        Task(dataset=samples, solver=solver(three_steps)(cache), scorer=match("exact")),
        model=model,
        max_connections=work.CONCURRENCY,
        max_samples=work.CONCURRENCY,
        display="none",
        log_realtime=False,
        score_display=False,
        ctl_server=False,
    )
    figures = {"seconds": clock.seconds}
    work.check_answers(log.error, None)
    score = log.results.scores[0]
    work.check_answers((score.scored_samples, score.metrics["accuracy"].value), (job.size, 1))
    return figures


cached_cases = partial(cases, cache=True)
