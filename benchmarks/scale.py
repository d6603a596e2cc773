"""Time operations on synthetic results: scale.py VARIANTS CASES REPEATS [OPERATION...]"""

import json
import random
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agentlab import Case, Results, load_cases
from agentlab.models.pricing import resolve_pricing
from agentlab.results.data import Trial
from agentlab.run.budget import Spending
from agentlab.trace import Span, Trace, Usage

SYSTEM = {"role": "system", "content": "Follow the policy. " * 40}


def generate_results(variant_count: int, case_count: int, repeat_count: int) -> Results:
    """One to three priced calls a trial, with a tool call between them, over three hours."""
    rng = random.Random(0)
    start_time = datetime(2027, 1, 1, tzinfo=UTC)
    cases = [
        Case(id=f"c{n}", input=f"Question {n}", expected=n, tags=[f"t{n % 7}", f"u{n % 3}"])
        for n in range(case_count)
    ]

    def generate_trial(variant: int, case: Case, repeat: int) -> Trial:
        trace = Trace(f"v{variant}/{case.id}/{repeat}")
        messages = [SYSTEM, {"role": "user", "content": case.input}]
        for n in range(2 * rng.randint(1, 3) - 1):
            timestamp = start_time + timedelta(hours=3 * rng.random())
            span = Span(
                "tool", "look_up", id=n, at=timestamp, seconds=0.1, input={"n": n}, output=n
            )
            if n % 2 == 0:
                span.kind = "model"
                span.name = "ask"
                span.model = "m"
                span.input = {}
                span.usage = Usage(rng.randint(500, 4000), rng.randint(5, 300), rng.randint(0, 500))
                span.messages = messages
                span.output = {"message": {"role": "assistant", "content": case.id}}
            trace.spans.append(span)
        passed = rng.random() < 0.7 + variant / 100
        return Trial(f"v{variant}", case.id, repeat, trace, "ok", passed, 1, None, rng.random())

    runs = [
        generate_trial(variant, case, repeat)
        for variant in range(variant_count)
        for case in cases
        for repeat in range(repeat_count)
    ]
    names = [f"v{n}" for n in range(variant_count)]
    return Results("m", resolve_pricing("gpt-6-luna"), names, cases, runs, Spending(1, 1))


def main(results: Results, directory: Path, selected_names: list[str]) -> None:
    rows = [{"id": f"c{n}", "input": f"Question {n}", "expected": n} for n in range(100_000)]
    (directory / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dashboards: list[Any] = []
    operations: dict[str, Callable[[], Any]] = {
        "summary": lambda: replace(results).summary(),  # a copy has nothing cached
        "versus": lambda: replace(results).versus("v0"),
        "dashboard": lambda: dashboards.append(replace(results).dashboard()),
        "dashboard: tag": lambda: setattr(dashboards[0].tag, "index", 1),
        "dashboard: price": lambda: setattr(dashboards[0].price, "index", 2),
        "dashboard: all tags": lambda: setattr(dashboards[0].tag, "index", 0),
        "dashboard: failures": lambda: setattr(dashboards[0].outcome, "index", 3),
        "dashboard: trace": lambda: setattr(dashboards[0].picker, "chosen", 1),
        "table": results.table,
        "verdict": lambda: results.verdict(min_completion=0.5),
        "failures": results.failures,
        "steps": results.steps,
        "check": lambda: results.check(results),
        "report": lambda: results.report(directory / "report.html"),
        "to_csv": lambda: results.to_csv(directory / "trials.csv"),
        "to_parquet": lambda: results.to_parquet(directory / "trials.parquet"),
        "save": lambda: results.save(directory / "results.json"),
        "load": lambda: Results.load(directory / "results.json"),
        "load_cases": lambda: load_cases(directory / "cases.jsonl"),
    }
    for name, operation in operations.items():
        if not selected_names or name.partition(":")[0] in selected_names:
            started = time.perf_counter()
            operation()
            peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            print(
                f"{name:<20} {time.perf_counter() - started:6.2f} s {peak_megabytes:6} MB",
                flush=True,
            )
    print({file.name: f"{file.stat().st_size / 1e6:.1f} MB" for file in directory.iterdir()})


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(generate_results(*map(int, sys.argv[1:4])), Path(temporary_directory), sys.argv[4:])
