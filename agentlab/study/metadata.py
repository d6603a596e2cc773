"""The fields of `Results` that describe a study, and are known before its first trial."""

from functools import partial
from typing import Any, cast

from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.output_types import describe_case_types
from agentlab.results.provenance import get_provenance
from agentlab.study.grid import get_axes
from agentlab.study.runner import Comparison


def bind_metadata(comparison: Comparison, results_type: type[ResultsAnalysis]) -> None:
    """Make `comparison` build its results as `results_type`, with the study's metadata."""
    setup = comparison.setup
    comparison.results_type = bind_fields(
        results_type,
        **get_provenance(),
        grader_names=comparison.grader.names,
        metric_kinds=comparison.grader.infer_kinds(),
        axes={
            name: axes for name, variant in setup.variants.items() if (axes := get_axes(variant))
        },
        case_types={case.id: trees for case in setup.cases if (trees := describe_case_types(case))},
    )


def bind_fields(results_type: type[ResultsAnalysis], **fields: Any) -> type[ResultsAnalysis]:
    """Return a constructor of `results_type` that also sets `fields`."""
    return cast(type[ResultsAnalysis], partial(results_type, **fields))
