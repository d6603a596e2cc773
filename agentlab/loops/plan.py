"""The schema, validation and execution order of a plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from agentlab.models import structured_output
from agentlab.models.json_actions import build_call_schemas
from agentlab.models.messages import Reply
from agentlab.models.output_schema import Schema, build_object_schema
from agentlab.plain import to_data, to_text
from agentlab.run import Run
from agentlab.tools import ToolResult, Tools
from agentlab.tools.schema import decode_arguments

_REFERENCE_SCHEMA = build_object_schema(
    {"from_step": {"type": "integer"}, "field": {"type": "string"}}
)


class InvalidPlanError(Exception):
    """A plan cannot be executed. The message is sent to the model."""


@dataclass(frozen=True)
class PlanStep:
    """A planned call to `tool` with `arguments`. `number` counts from 1 across all plans."""

    number: int
    tool: str
    arguments: dict[str, Any]

    @property
    def dependencies(self) -> set[int]:
        """The numbers of the steps whose results the arguments refer to."""
        return {reference["from_step"] for _, reference in _iter_references(self.arguments)}


def build_plan_schema(tools: Tools, max_steps: int) -> Schema:
    """Return the JSON Schema of a plan with at most `max_steps` calls to `tools`."""
    parameters = {}
    for tool in tools:
        fields = tool.parameters.get("properties", {})
        properties = {
            name: {"anyOf": [schema, _REFERENCE_SCHEMA]} for name, schema in fields.items()
        }
        parameters[tool.name] = tool.parameters | {"properties": properties}
    choices, definitions = build_call_schemas(parameters)
    steps = {"type": "array", "items": {"anyOf": choices}, "maxItems": max_steps}
    return build_object_schema({"steps": steps | {"$defs": definitions}})


def parse_plan(
    reply: Reply, tools: Tools, results: Mapping[int, ToolResult], remaining_steps: int
) -> list[PlanStep]:
    """Return the steps in `reply`, or raise InvalidPlanError if any step is invalid.

    A plan may have up to `remaining_steps` calls to `tools`. Step numbers continue from those in
    `results`, which holds the results of earlier plans.
    """
    for data, _ in structured_output.find_json_candidates(reply.text, True, reply.cut_off):
        match data:
            case {"steps": list(raw_steps)} | list(raw_steps):
                break
    else:
        problem = "was cut off. Be brief" if reply.cut_off else "is not a plan"
        raise InvalidPlanError(f"Your reply {problem}.")
    if len(raw_steps) > remaining_steps:
        raise InvalidPlanError(
            f"The plan has {len(raw_steps)} steps, and at most {remaining_steps} are left."
        )
    available_steps = {number for number, result in results.items() if result.success}
    steps = []
    for number, item in enumerate(raw_steps, max(results, default=0) + 1):
        match item:
            case {"tool": str(name)} if isinstance(item.get("arguments", {}), dict):
                steps.append(PlanStep(number, name, item.get("arguments", {})))
            case _:
                raise InvalidPlanError(f'Step {number} needs "tool" and "arguments".')
        _validate_step(steps[-1], tools, available_steps)
        available_steps.add(number)
    return steps


def _validate_step(step: PlanStep, tools: Tools, available_steps: set[int]) -> None:
    try:
        tool = tools[step.tool]
    except ValueError as error:
        raise InvalidPlanError(f"Step {step.number}: {error}") from None
    if unknown := step.dependencies - available_steps:
        raise InvalidPlanError(
            f"Step {step.number} uses step {min(unknown)}, which has no result by then."
        )
    reference_paths = [path for path, _ in _iter_references(step.arguments)]
    try:
        tool.signature.parse_arguments(
            decode_arguments(tool.signature, to_text(step.arguments)), None
        )
    except ValidationError as error:
        # An argument that holds a reference is validated when the step runs.
        errors = [
            detail
            for detail in error.errors()
            if (detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1)
            or not any(detail["loc"][:1] == path[:1] for path in reference_paths)
        ]
        if errors:
            raise InvalidPlanError(
                f"Step {step.number}: {structured_output.format_validation_errors(errors)}"
            ) from None


def select_ready_steps(run: Run, steps: list[PlanStep], tools: Tools) -> list[PlanStep]:
    """Return the `steps` that can start concurrently in `run`.

    A call to one of `tools` that may write runs alone, after all earlier steps.
    """
    pending_numbers = {step.number for step in steps}
    ready_steps: list[PlanStep] = []
    for step in steps:
        if not tools.can_overlap(run, step.tool):
            return ready_steps or [step]
        if not step.dependencies & pending_numbers:
            ready_steps.append(step)
    return ready_steps


def resolve_references(data: Any, results: Mapping[int, ToolResult]) -> Any:
    """Return `data` with each step reference replaced by its value in `results`."""
    if _is_reference(data):
        value = to_data(results[data["from_step"]].data)
        field = str(data.get("field") or "")
        for part in filter(None, field.split(".")):
            try:
                value = value[int(part) if isinstance(value, list) else part]
            except (LookupError, TypeError, ValueError):
                problem = f"The result of step {data['from_step']} has no field {field!r}."
                raise InvalidPlanError(problem) from None
        return value
    if isinstance(data, dict):
        return {key: resolve_references(value, results) for key, value in data.items()}
    if isinstance(data, list):
        return [resolve_references(item, results) for item in data]
    return data


def _is_reference(data: Any) -> bool:
    return (
        isinstance(data, dict)
        and isinstance(data.get("from_step"), int)
        and data.keys() <= {"from_step", "field"}
    )


def _iter_references(
    data: Any, path: tuple[str | int, ...] = ()
) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if _is_reference(data):
        yield path, data
    elif isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _iter_references(value, (*path, key))
