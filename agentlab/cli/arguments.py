"""Argument parsing, and dispatch to the subcommands."""

import argparse
import asyncio
import json
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from signal import SIGINT
from typing import Any, get_args

from agentlab.cli import commands
from agentlab.errors import StudyError
from agentlab.models.presets import load_presets
from agentlab.replay.cursor import Mode


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit code."""
    args = _build_parser().parse_args(argv)
    try:
        return int(args.command(args) or 0)
    except (StudyError, ValueError, OSError, ImportError) as error:
        print(f"agentlab: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("agentlab: interrupted. The replies so far are recorded.", file=sys.stderr)
        return 128 + getattr(interrupt, "signal", SIGINT)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agentlab", description="Compare agent designs.")
    parser.add_argument("--version", action="version", version=version("agentlab-notebooks"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    init = subparsers.add_parser("init", help="copy the notebooks and their data into a directory")
    init.add_argument("directory", type=Path, nargs="?", default=Path(), metavar="DIR")
    init.add_argument(
        "--template", action="store_true", help="start a study of your own, without the others"
    )
    init.set_defaults(command=commands.run_init)

    run = subparsers.add_parser("run", help="execute a notebook and report on its main comparison")
    run.add_argument("notebook", type=Path, nargs="?", default=commands.DEFAULT_NOTEBOOK)
    _add_run_options(run)
    run.add_argument("--save", action="store_true", help="write the outputs into the notebook")
    run.set_defaults(command=commands.run_notebook)

    check = subparsers.add_parser("check", help="fail if a study is worse than its saved baseline")
    check.add_argument("notebook", type=Path, metavar="STUDY", help="a notebook, or saved results")
    check.add_argument("--baseline", type=Path, required=True, metavar="FILE")
    check.add_argument("--update", action="store_true", help="make this the baseline")
    check.add_argument("--cost-margin", type=float, default=0.1, metavar="SHARE")
    check.add_argument("--strict", action="store_true", help="fail on any case that broke")
    check.add_argument("--metric", metavar="NAME", help="check only this metric, and cost")
    check.add_argument("--markdown", type=Path, metavar="FILE", help="default: check.md in --out")
    _add_run_options(check)
    check.set_defaults(command=commands.run_check, save=False)

    audit = subparsers.add_parser("audit", help="find what a logged agent could save, and how")
    audit.add_argument("paths", type=Path, nargs="+", metavar="FILE", help="logs, or saved results")
    _add_audit_options(audit)
    audit.set_defaults(command=commands.run_audit)

    prune = subparsers.add_parser("prune", help="remove recorded rows that notebooks no longer use")
    prune.add_argument("notebooks", type=Path, nargs="+", metavar="NOTEBOOK")
    prune.add_argument("--check", action="store_true", help="change nothing; fail if there are any")
    prune.set_defaults(command=commands.run_prune)

    doctor = subparsers.add_parser("doctor", help="try an endpoint and say what works")
    _add_model_options(doctor)
    doctor.add_argument(
        "--context-tokens", type=int, default=8192, metavar="N", help="3/4 of this is sent"
    )
    doctor.set_defaults(command=lambda args: asyncio.run(commands.run_doctor(args)))
    return parser


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help='a model\'s name, or "local"')
    parser.add_argument("--base-url", help="an OpenAI-compatible endpoint")
    parser.add_argument("--preset", choices=load_presets(), help="the kind of server")
    parser.add_argument("--api-key-env", metavar="NAME", help="the variable that holds its key")
    parser.add_argument(
        "--set",
        dest="settings",
        type=_parse_setting,
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="a request field, such as temperature=0 (repeatable)",
    )


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    parser.add_argument("--mode", choices=get_args(Mode))
    parser.add_argument("--cases", type=Path, metavar="FILE", help="use these cases")
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="FIELD=NAME",
        help="the column of --cases that holds a field, such as input=Question (repeatable)",
    )
    parser.add_argument("--sheet", metavar="NAME", help="the sheet of --cases, if it is a workbook")
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="its decimal mark: . or ,"
    )
    parser.add_argument(
        "--variant", action="append", default=[], metavar="NAME", help="run only this (repeatable)"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: out/<notebook's name>")


def _add_audit_options(parser: argparse.ArgumentParser) -> None:
    for option, metavar, description in [
        ("--column", "FIELD=NAME", "the column that holds a field, such as messages=traj"),
        ("--read-only-tool", "NAME", "a tool that changes nothing, so that code may call it"),
        ("--variant", "NAME", "audit only this"),
    ]:
        parser.add_argument(
            option, action="append", default=[], metavar=metavar, help=f"{description} (repeatable)"
        )
    parser.add_argument("--model", help="the model of the calls for which the log names none")
    parser.add_argument("--price", metavar="MODEL", help="use this hosted model's list price")
    parser.add_argument("--skip-damaged", action="store_true", help="report and skip damaged rows")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: out/audit")


def _parse_setting(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=VALUE")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value
