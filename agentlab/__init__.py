"""Should the model decide the next step, or should your code? Measure what each choice costs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentlab.errors import (
    JournalMismatch,
    ModelUnavailable,
    ReplayMiss,
    StudyError,
    ToolError,
    TrialError,
    UsageError,
)
from agentlab.jobs import start
from agentlab.loops import Guards, one_step, plan_execute, react
from agentlab.models.model import Model
from agentlab.models.pricing import Price
from agentlab.models.structured_output import Clamp
from agentlab.run import Run
from agentlab.run.budget import Budget
from agentlab.tools import (
    MCP,
    Grounded,
    ToolResult,
    Tools,
    authorised,
    proposals,
    rate_limited,
    tool,
    workspace,
)

if TYPE_CHECKING:
    from agentlab.analysis.distill import distill_agent, select_examples
    from agentlab.analysis.history import load_history
    from agentlab.api import (
        Results,
        assert_no_regression,
        audit_traces,
        chart_models,
        compare,
        load_logs,
        playground,
    )
    from agentlab.cases.case import Case, load_cases
    from agentlab.cases.grading import Grade, grade_fields, grade_step
    from agentlab.cases.grading.rubric import rubric
    from agentlab.cases.splits import split_cases
    from agentlab.study.grid import grid
    from agentlab.views.history_chart import chart_history
    from agentlab.views.judges import label_trials, validate_judge

# The evaluation layer is imported on first use, so that a service loads only the runtime.
_EVALUATION_NAMES = {
    "agentlab.analysis.distill": ("distill_agent", "select_examples"),
    "agentlab.analysis.history": ("load_history",),
    "agentlab.api": (
        "Results",
        "assert_no_regression",
        "audit_traces",
        "chart_models",
        "compare",
        "load_logs",
        "playground",
    ),
    "agentlab.cases.case": ("Case", "load_cases"),
    "agentlab.cases.grading": ("Grade", "grade_fields", "grade_step", "rubric"),
    "agentlab.cases.splits": ("split_cases",),
    "agentlab.study.grid": ("grid",),
    "agentlab.views.history_chart": ("chart_history",),
    "agentlab.views.judges": ("label_trials", "validate_judge"),
}

__all__ = [
    "MCP",
    "Budget",
    "Case",
    "Clamp",
    "Grade",
    "Grounded",
    "Guards",
    "JournalMismatch",
    "Model",
    "ModelUnavailable",
    "Price",
    "ReplayMiss",
    "Results",
    "Run",
    "StudyError",
    "ToolError",
    "ToolResult",
    "Tools",
    "TrialError",
    "UsageError",
    "assert_no_regression",
    "audit_traces",
    "authorised",
    "chart_history",
    "chart_models",
    "compare",
    "distill_agent",
    "grade_fields",
    "grade_step",
    "grid",
    "label_trials",
    "load_cases",
    "load_history",
    "load_logs",
    "one_step",
    "plan_execute",
    "playground",
    "proposals",
    "rate_limited",
    "react",
    "rubric",
    "select_examples",
    "split_cases",
    "start",
    "tool",
    "validate_judge",
    "workspace",
]


def __getattr__(name: str) -> Any:
    for module_name, names in _EVALUATION_NAMES.items():
        if name in names:
            return getattr(import_module(module_name), name)
    raise AttributeError(f"module 'agentlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
