"""The implementation of each subcommand. Each takes the parsed arguments."""

import argparse
import os
import sys
from pathlib import Path

from agentlab.api import Results, audit_traces, load_logs
from agentlab.cli import outputs
from agentlab.cli.doctor import check_endpoint
from agentlab.cli.starter import copy_starter
from agentlab.errors import StudyError
from agentlab.models.model import Model
from agentlab.study.cli_overrides import CliOptions

DEFAULT_NOTEBOOK = Path("notebooks/01_expenses.ipynb")


def run_init(args: argparse.Namespace) -> None:
    """Copy the bundled notebooks and data, or the template of a study, into `args.directory`."""
    copied_count, skipped_count = copy_starter(args.directory, args.template)
    print(
        f"Copied {copied_count} files into {args.directory}; "
        f"left {skipped_count} that were already there."
    )
    notebook = "study.ipynb" if args.template else DEFAULT_NOTEBOOK
    print(f"Next, in that directory: agentlab run {notebook}")


def run_notebook(args: argparse.Namespace) -> None:
    """Execute `args.notebook`, and print the results of its main comparison, or its audit."""
    from agentlab.cli.notebook import find_audit_cell

    inputs = {"the notebook": args.notebook, "--cases": args.cases}
    outputs.require_distinct_paths(inputs, _get_report_paths(args))
    if args.notebook.exists() and (cell_index := find_audit_cell(args.notebook)) is not None:
        _run_audit_notebook(args, cell_index)
        return
    results = _execute_study(args)
    print(results)
    output_directory = _get_output_directory(args)
    print(f"\nWrote {output_directory / 'report.html'} and {output_directory / 'trials.csv'}")
    _require_finished(results)


def run_check(args: argparse.Namespace) -> int:
    """Compare `args.notebook` with `args.baseline`, or update it. Return 1 on a regression."""
    if not (args.update or args.baseline.exists()):
        raise ValueError(f"There is no baseline {args.baseline}. Make it with --update.")
    if args.update and args.variant and args.baseline.exists():
        raise ValueError("--update with --variant would drop the others from the baseline.")
    is_notebook = args.notebook.suffix == ".ipynb"
    summary_path = args.markdown or _get_output_directory(args) / "check.md"
    input_paths = {"the study": args.notebook, "--cases": args.cases}
    output_paths = _get_report_paths(args) if is_notebook else {}
    output_paths["--markdown"] = summary_path
    if args.update:
        output_paths["--baseline"] = args.baseline
    else:
        input_paths["--baseline"] = args.baseline
    outputs.require_distinct_paths(input_paths, output_paths)
    if args.update:
        outputs.require_replaceable_baseline(args.baseline)
    outputs.remove_summary(summary_path)  # a crash must not leave the last run's "passed"
    baseline = None if args.update else Results.load(args.baseline)
    results = _execute_study(args) if is_notebook else Results.load(args.notebook)
    if baseline is None:
        results.save_baseline(args.baseline.resolve())
        print(f"Wrote the baseline {args.baseline}")
        return 0
    options = {"cost_margin": args.cost_margin, "strict": args.strict, "metric": args.metric}
    try:
        check = results.check(baseline, variants=args.variant or None, **options)
    except ValueError:
        _require_finished(results)
        raise
    outputs.write_summary(summary_path, check.markdown())
    print(check.markdown())
    _require_finished(results)
    return int(not check)


def run_audit(args: argparse.Namespace) -> None:
    """Print the findings for the logs or results in `args.paths`, and write their report."""

    report_path = Path(args.out or "out/audit") / "report.html"
    inputs: dict[str, Path | None] = {f"the log {path}": path for path in args.paths}
    outputs.require_distinct_paths(inputs, {"report.html in --out": report_path})
    outputs.require_replaceable_reports(report_path.parent, [report_path.name])
    results = _load_audited_results(args)
    audit = audit_traces(results, args.read_only_tool, variants=args.variant or None)
    audit.report(report_path)
    print(audit)
    if audit.other_tools and not args.read_only_tool:
        print("Declare each tool that only reads with --read-only-tool NAME.")
    print(f"\nWrote {report_path}")


async def run_doctor(args: argparse.Namespace) -> int:
    """Print the findings for the endpoint of `args.model`. Return 1 if any is a fault."""
    if not args.model:
        raise ValueError("doctor needs --model, the name that the endpoint knows.")
    options = {"preset": args.preset, "context_tokens": args.context_tokens, "retries": 1}
    model = Model(args.model, args.base_url, _read_api_key(args), **options | dict(args.settings))
    print(f"{model.name} at {model.host}")
    fault_count = 0
    async for name, finding in check_endpoint(model):
        print(f"{finding.state:<6} {name:<14} {finding.text}", flush=True)
        fault_count += finding.state == "FAULT"
    return int(bool(fault_count))


def run_prune(args: argparse.Namespace) -> int:
    """Remove the rows that `args.notebooks` do not use. With `args.check`, return 1 if any."""
    from agentlab.cli.prune import prune_recordings

    unused_counts = prune_recordings(args.notebooks, check=args.check)
    for path, count in unused_counts.items():
        print(f"{path}: {count} unused rows{'' if args.check else ' removed'}")
    if not unused_counts:
        print("Every recorded row is used.")
    elif args.check:
        print("Run the same command without --check to remove them.")
    return int(args.check and bool(unused_counts))


def _run_audit_notebook(args: argparse.Namespace, cell_index: int) -> None:
    from agentlab.cli.notebook import execute_notebook, save_outputs

    if args.cases or args.model or args.base_url or args.variant or args.column:
        raise ValueError(
            f"{args.notebook} has no comparison to change. For your own log: agentlab audit FILE."
        )
    executed = execute_notebook(args.notebook, CliOptions(mode=args.mode))
    if args.save:
        save_outputs(args.notebook, executed)
    for output in executed.cells[cell_index].outputs:
        print(output.get("data", {}).get("text/plain", output.get("text", "")))


def _load_audited_results(args: argparse.Namespace) -> Results:
    if len(args.paths) == 1 and outputs.is_results_file(args.paths[0]):
        if args.column or args.model:
            raise ValueError(f"--column and --model are for logs, and {args.paths[0]} has results.")
        results = Results.load(args.paths[0])
        return results.priced_as(args.price) if args.price else results
    columns = {}
    for field, name in _parse_columns(args).items():
        if not isinstance(name, str):
            raise ValueError(f"--column needs exactly one NAME for {field!r}.")
        columns[field] = name
    return load_logs(
        args.paths, columns, model=args.model, price=args.price, skip_damaged=args.skip_damaged
    )


def _execute_study(args: argparse.Namespace) -> Results:
    from agentlab.cli.notebook import execute_notebook, save_outputs

    for option in ("column", "sheet", "decimal"):
        if getattr(args, option) and not args.cases:
            raise ValueError(f"--{option} needs --cases.")
    _read_api_key(args)
    output_directory = _get_output_directory(args)
    outputs.require_replaceable_reports(output_directory)
    options = CliOptions(
        out=output_directory.absolute(),
        model=args.model,
        base_url=args.base_url,
        preset=args.preset,
        api_key_env=args.api_key_env,
        settings=dict(args.settings),
        mode=args.mode,
        cases=args.cases and args.cases.absolute(),
        columns=_parse_columns(args),
        sheet=args.sheet,
        decimal=args.decimal,
        variants=args.variant,
    )
    options.read_cases()  # a bad file is reported before a kernel starts
    executed = execute_notebook(args.notebook, options)
    results = Results.load(output_directory / "results.json")
    if args.save and results.stopped:
        print(f"agentlab: {args.notebook} was not saved: the study stopped.", file=sys.stderr)
    elif args.save:
        save_outputs(args.notebook, executed)
    return results


def _require_finished(results: Results) -> None:
    if results.stopped:
        raise StudyError(results.stopped)


def _get_report_paths(args: argparse.Namespace) -> dict[str, Path]:
    return {
        f"{name} in --out": _get_output_directory(args) / name for name in outputs.REPORT_PATTERNS
    }


def _get_output_directory(args: argparse.Namespace) -> Path:
    return Path(args.out or Path("out") / args.notebook.stem)


def _parse_columns(args: argparse.Namespace) -> dict[str, str | list[str] | None]:
    names: dict[str, list[str]] = {}
    for text in args.column:
        field, separator, name = text.partition("=")
        if not separator:
            raise ValueError(f"--column takes FIELD=NAME, not {text!r}.")
        names.setdefault(field, []).append(name)
    columns: dict[str, str | list[str] | None] = {}
    for field, column_names in names.items():
        if len(column_names) > 1:
            columns[field] = column_names
        else:
            columns[field] = column_names[0] or None
    return columns


def _read_api_key(args: argparse.Namespace) -> str | None:
    if args.api_key_env and not os.environ.get(args.api_key_env):
        raise ValueError("--api-key-env takes the name of a variable that is set, not the key.")
    return args.api_key_env and os.environ[args.api_key_env]
