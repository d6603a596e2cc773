"""The time per flow step with tracing on, and per LangGraph node without checkpoints."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from statistics import median
from time import perf_counter
from typing import Any

from pydantic import BaseModel, create_model

from agentlab import Model, Run
from agentlab.flows import Done, Flow, Rule, machine, otherwise, rules, wire

ROUNDS = 15
MODEL = Model("unused", base_url="http://127.0.0.1:1/v1")


class Count(BaseModel):
    n: int
    note: str = "a small state"


class Total(BaseModel):
    n: int


def advance(state: Count) -> Count:
    return Count(n=state.n + 1)


def finish(state: Count) -> Total:
    return Total(n=state.n)


def build_wired_flow(step_count: int) -> tuple[Flow, Any]:
    state_types = [create_model(f"Count{index}", __base__=Count) for index in range(step_count + 1)]

    def make_step(index: int) -> Callable[[Any], Any]:
        def work(state: Any) -> Any:
            return state_types[index + 1](n=state.n + 1)

        work.__annotations__ = {"state": state_types[index], "return": state_types[index + 1]}
        return work

    flow = wire(*map(make_step, range(step_count)), start=state_types[0], goal=state_types[-1])
    return flow, state_types[0](n=0)


def build_langgraph(step_count: int) -> Any:
    os.environ["LANGSMITH_TRACING"] = "false"
    os.environ["LANGCHAIN_TRACING_V2"] = "false"
    from langgraph.graph import END, START, StateGraph

    graph = StateGraph(Count)
    graph.add_node("advance", lambda state: {"n": state.n + 1})
    graph.add_edge(START, "advance")
    graph.add_conditional_edges("advance", lambda state: "advance" if state.n < step_count else END)
    return graph.compile()


def build_contestants(step_count: int) -> dict[str, Callable[[], Awaitable[Any]]]:
    advance_rule = Rule(lambda state: state.n < step_count - 1, advance)
    rule_flow = rules(advance_rule, otherwise(Done), max_steps=step_count)
    machine_flow = machine(advance_rule, finish, start=Count, end=Total, max_steps=step_count)
    wired_flow, initial_state = build_wired_flow(step_count)
    graph = build_langgraph(step_count)

    async def run_langgraph() -> Any:
        return graph.invoke(Count(n=0), {"recursion_limit": step_count + 1})  # faster than ainvoke

    return {
        "rules": lambda: rule_flow(Run(MODEL), Count(n=0)),
        "machine": lambda: machine_flow(Run(MODEL), Count(n=0)),
        "wire": lambda: wired_flow(Run(MODEL), initial_state),
        "LangGraph": run_langgraph,
    }


async def main() -> None:
    for step_count in (5, 50, 500):
        for name, run_flow in build_contestants(step_count).items():
            durations = []
            for _ in range(ROUNDS):
                started = perf_counter()
                await run_flow()
                durations.append(perf_counter() - started)
            step_ms = median(durations) / step_count * 1000
            print(f"{step_count:>4} steps  {name:<10} {step_ms:.3f} ms a step")


if __name__ == "__main__":
    asyncio.run(main())
