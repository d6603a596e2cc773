"""The benchmark's tables, with the rows and the reported columns of each."""

from dataclasses import dataclass

from work import CONCURRENCY, DELAY_MS, DISTINCT, LOOP_STEPS, LOOPS, STEPS

IMPORTS = {
    "agentlab": "from agentlab import Case, Model, compare",
    "openai": "from openai import AsyncOpenAI",
    "pydantic-evals": "from pydantic_evals import Case, Dataset",
    "inspect-ai": "from inspect_ai import Task, eval",
    "instructor": "from instructor import from_openai",
    "langgraph": "from langgraph.graph import StateGraph",
    "openai-agents": "from agents import Agent, Runner",
    "pydantic-ai": "from pydantic_ai import Agent",
}
PARTS = ("live", "replay", "loop", "import", "scale")


@dataclass(frozen=True)
class Row:
    library: str
    label: str
    entry: str  # a function in contestants/, or an import statement
    size: int = 0
    requests: int = 0  # the expected number of requests to the stub
    delay_ms: int = 0
    recorded_by: "Row | None" = None

    @property
    def is_long(self) -> bool:
        is_slow_library = self.library == "inspect-ai" or self.entry == "with_pydantic_evals.cases"
        return self.size > (500 if is_slow_library else 10_000)


@dataclass(frozen=True)
class Table:
    title: str
    method: str
    columns: dict[str, str]  # headings, by measurement name
    rows: list[Row]


def build_tables(cases: int, trials: list[int]) -> dict[str, Table]:
    def make_live_row(library: str, label: str, entry: str) -> Row:
        return Row(library, label, entry, cases, cases * STEPS, DELAY_MS)

    def make_replay_row(recording_row: Row, label: str, entry: str) -> Row:
        return Row(
            recording_row.library, label, entry, cases, 0, DELAY_MS, recorded_by=recording_row
        )

    def make_loop_row(library: str, label: str, entry: str) -> Row:
        return Row(library, label, entry, requests=(1 + LOOPS) * LOOP_STEPS)

    def make_scale_row(size: int) -> Row:
        label = f"{size:,} trials"
        recording_row = Row("agentlab", label, "scale.record", size, DISTINCT * 3)
        return Row("agentlab", label, "scale.replay", size, recorded_by=recording_row)

    agentlab_row = make_live_row("agentlab", "agentlab, recording and tracing", "ours.cases")
    inspect_row = make_live_row(
        "inspect-ai", "Inspect AI, default transport, cache on", "with_inspect.cached_cases"
    )
    min_seconds = -(-cases // CONCURRENCY) * STEPS * DELAY_MS / 1000
    timings = {
        "seconds": "Time (s)",
        "compare": "`compare` alone (s)",
        "process": "Whole process (s)",
        "memory": "Peak memory (MB)",
    }
    return {
        "live": Table(
            f"{cases:,} cases of {STEPS} steps, {CONCURRENCY} at a time, {DELAY_MS} ms a reply",
            f"The floor is {min_seconds:.2f} s. "
            "Time runs from after the import statements to the scored summary, "
            "so it includes whatever a library loads on first use. The whole process "
            "adds start-up, imports and exit. Peers use the SDK's aiohttp transport, except "
            "with Inspect's cache, which then would not outlast the process.",
            timings | {"stub": "Stub CPU (s)"},
            [
                make_live_row("openai", "openai SDK, default transport", "sdk.cases_by_default"),
                make_live_row("openai", "openai SDK, aiohttp", "sdk.cases"),
                make_live_row(
                    "openai", "openai SDK, aiohttp and `client.post`", "sdk.cases_by_post"
                ),
                agentlab_row,
                make_live_row(
                    "pydantic-evals", "pydantic-evals, pydantic-ai", "with_pydantic_evals.cases"
                ),
                make_live_row(
                    "pydantic-evals", "pydantic-evals, bare SDK", "with_pydantic_evals.cases_by_sdk"
                ),
                make_live_row("inspect-ai", "Inspect AI, aiohttp, cache off", "with_inspect.cases"),
                inspect_row,
            ],
        ),
        "replay": Table(
            f"The same {cases:,} cases from the recording",
            "Timed in the same way, in a new process. No request reaches the stub.",
            timings,
            [
                make_replay_row(agentlab_row, "agentlab, replay", "ours.replay"),
                make_replay_row(inspect_row, "Inspect AI, cache", inspect_row.entry),
            ],
        ),
        "loop": Table(
            f"A tool loop of {LOOP_STEPS} steps",
            f"Process CPU over {LOOPS} loops, after one to warm up. The stub answers at once. "
            "Peers use the SDK's aiohttp transport and an async tool.",
            {"step": "CPU a step (ms)"},
            [
                make_loop_row("openai", "openai SDK, default transport", "sdk.loop_by_default"),
                make_loop_row("openai", "openai SDK, aiohttp", "sdk.loop"),
                make_loop_row(
                    "openai", "openai SDK, aiohttp and `client.post`", "sdk.loop_by_post"
                ),
                make_loop_row("agentlab", "agentlab `react`, async tool", "ours.loop"),
                make_loop_row(
                    "agentlab", "agentlab `react`, plain tool", "ours.loop_with_plain_tool"
                ),
                make_loop_row("instructor", "instructor", "with_instructor.loop"),
                make_loop_row("langgraph", "LangGraph", "with_langgraph.loop"),
                make_loop_row("openai-agents", "OpenAI Agents SDK", "with_agents_sdk.loop"),
                make_loop_row("pydantic-ai", "pydantic-ai", "with_pydantic_ai.loop"),
            ],
        ),
        "import": Table(
            "Import",
            "The statement alone, in a fresh interpreter, from compiled bytecode.",
            {"seconds": "Time (s)"},
            [Row(library, f"`{statement}`", statement) for library, statement in IMPORTS.items()],
        ),
        "scale": Table(
            "agentlab as a study grows",
            "Half the trials make one typed call, and half run `react` with two calls and a tool. "
            f"All are replayed, from copies of {DISTINCT} recorded cases. The views are built in "
            "this order, each for the first time; the dashboard's time leaves out the browser.",
            {
                "compare": "`compare` (s)",
                "summary": "`summary()` (s)",
                "versus": "`versus()` (s)",
                "dashboard": "`dashboard()` (s)",
                "memory": "Peak memory (MB)",
            },
            [make_scale_row(size) for size in trials],
        ),
    }
