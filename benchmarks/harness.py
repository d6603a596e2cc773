"""Benchmark agentlab and its peers, each in a new process, on a loopback stub. Prints Markdown."""

import argparse
import compileall
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from lineup import IMPORTS, PARTS, Row, Table, build_tables
from work import Clock, Figures

RUNS = 3
BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
# The contestants get no other variables, so no key, proxy or tracing setting reaches them.
ENVIRONMENT = {
    "PATH": os.defpath,
    "PYTHONPATH": os.pathsep.join([str(BENCHMARK_DIRECTORY.parent), str(BENCHMARK_DIRECTORY)]),
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
IMPORT_TIMING_SCRIPT = (
    "from time import perf_counter as now; started = now(); {}; "
    """print('{{"seconds": %f}}' % (now() - started))"""
)
REPORTED_PACKAGES = [
    *IMPORTS,
    "pydantic-ai-slim",
    "langchain",
    "langchain-openai",
    "aiohttp",
    "pandas",
]


@contextmanager
def start_stub_server() -> Iterator[int]:
    with subprocess.Popen(
        [sys.executable, BENCHMARK_DIRECTORY / "loopback.py"], stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout
            yield int(server.stdout.readline())
        finally:
            server.terminate()


class Runner:
    """Measure each run of a row in its own directory, which its replay row shares."""

    def __init__(self, port: int, temporary_directory: Path) -> None:
        self._port = port
        self._temporary_directory = temporary_directory
        self._directories: dict[tuple[Row, int], Path] = {}

    def measure(self, row: Row, run: int) -> Figures:
        if row.recorded_by and (row.recorded_by, run) not in self._directories:
            self.measure(row.recorded_by, run)
        new_directory = self._temporary_directory / str(len(self._directories))
        directory = self._directories.setdefault((row.recorded_by or row, run), new_directory)
        directory.mkdir(exist_ok=True)
        url = f"http://127.0.0.1:{self._port}/{row.delay_ms}/v1"
        arguments = ["-m", "contestants", row.entry, url, str(row.size)]
        if row.entry in IMPORTS.values():
            arguments = ["-c", IMPORT_TIMING_SCRIPT.format(row.entry)]
        before = self._get_stub_totals()
        clock = Clock()
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=directory,
            env=ENVIRONMENT | {"HOME": str(directory)},  # some peers keep their cache there
            capture_output=True,
            text=True,
        )
        seconds = clock.seconds
        after = self._get_stub_totals()
        if process.returncode:
            raise SystemExit(f"{row.label} failed:\n{process.stdout}{process.stderr}")
        if (request_count := after["requests"] - before["requests"]) != row.requests:
            raise SystemExit(f"{row.label} made {request_count} requests, not {row.requests}.")
        figures: Figures = json.loads(process.stdout.splitlines()[-1])
        return figures | {"process": seconds, "stub": after["cpu"] - before["cpu"]}

    def _get_stub_totals(self) -> Figures:
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/totals")
            totals: Figures = json.load(connection.getresponse())
        return totals


def print_table(table: Table, rows: list[Row], runs: int | None, runner: Runner) -> None:
    print(f"\n## {table.title}\n\n{table.method}\n", flush=True)
    measured: dict[Row, list[Figures]] = {row: [] for row in rows}
    for run in range(runs or RUNS):  # Interleave rows, so that CPU load affects all equally.
        for row in measured:
            if runs or not (run and row.is_long):
                measured[row].append(runner.measure(row, run))
    print(f"| | {' | '.join(table.columns.values())} |\n|---|{'--:|' * len(table.columns)}")
    for row, figures in measured.items():
        cells = [row.label + (" (one run)" if len(figures) < (runs or RUNS) else "")]
        for name in table.columns:
            values = [sample[name] for sample in figures if name in sample]
            precision = 0 if name == "memory" else 2
            cells.append(f"{median(values):,.{precision}f}" if values else "")
        print(f"| {' | '.join(cells)} |", flush=True)


def describe_environment(runs: int) -> str:
    cpu_info_path = Path("/proc/cpuinfo")
    cpu_info = cpu_info_path.read_text() if cpu_info_path.exists() else ""
    cpu_match = re.search(r"model name\s*: (.+)", cpu_info)
    installed = {package.name.replace("_", "-"): package.version for package in distributions()}
    versions = [f"{name} {installed[name]}" for name in REPORTED_PACKAGES[1:] if name in installed]
    return (
        f"{f'Medians of {runs} runs' if runs > 1 else 'One run'} on {os.cpu_count()} cores of "
        f"{cpu_match[1] if cpu_match else platform.machine()}, {platform.system()}, "
        f"Python {platform.python_version()}.\nLibraries: {', '.join(versions)}."
    )


def parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        choices=[*PARTS, *IMPORTS],
        metavar="NAME",
        help=f"parts ({', '.join(PARTS)}), libraries ({', '.join(IMPORTS)}) or both. "
        "A library alone leaves out scale.",
    )
    parser.add_argument(
        "--runs",
        type=parse_positive_integer,
        help=f"of every row; by default {RUNS}, and one of the long rows",
    )
    parser.add_argument(
        "--cases", type=parse_positive_integer, default=1_000, help="size of live and replay"
    )
    parser.add_argument(
        "--trials",
        type=parse_positive_integer,
        nargs="+",
        default=[1_000, 10_000, 100_000],
        help="of scale",
    )
    arguments = parser.parse_args()
    libraries = [name for name in arguments.only if name in IMPORTS]
    parts = [name for name in PARTS if name in arguments.only]
    parts = parts or [name for name in PARTS if not (libraries and name == "scale")]
    tables = build_tables(arguments.cases, arguments.trials)
    selected_rows = {
        part: [row for row in tables[part].rows if row.library in (libraries or IMPORTS)]
        for part in parts
    }
    if not any(selected_rows.values()):
        parser.error(f"{', '.join(libraries)} has no row in {', '.join(parts)}")
    # Compile to bytecode, as pip did for the peers.
    for source in (BENCHMARK_DIRECTORY, BENCHMARK_DIRECTORY.parent / "agentlab"):
        compileall.compile_dir(source, quiet=1)
    print(describe_environment(arguments.runs or RUNS))
    with start_stub_server() as port, TemporaryDirectory() as temporary_directory:
        runner = Runner(port, Path(temporary_directory))
        for part, rows in selected_rows.items():
            if rows:
                print_table(tables[part], rows, arguments.runs, runner)


if __name__ == "__main__":
    main()
