"""`audit_traces`, and the `Audit` that it returns."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from agentlab.analysis.audit.caching import find_caching
from agentlab.analysis.audit.code_calls import find_code_calls
from agentlab.analysis.audit.large_results import find_large_results
from agentlab.analysis.audit.ledger import Finding, Ledger
from agentlab.analysis.audit.prompts import Part, PromptReader, analyze_prompts
from agentlab.analysis.audit.wasted_calls import find_wasted_calls
from agentlab.analysis.patterns.conversations import Conversation, read_conversations
from agentlab.display import render_object
from agentlab.garbage_collection import pause_garbage_collector
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import select_names
from agentlab.results.statistics import ALPHA, Numbers
from agentlab.tools import Tools

_MEASURES = ("calls", "tokens", "cost")
_SUFFIXES = ("", "_low", "_high")
_SAVING_COLUMNS = [f"{measure}_saved{suffix}" for measure in _MEASURES for suffix in _SUFFIXES]
_FINDING_COLUMNS = [
    *["kind", "tool", "calls_saved", "tokens_saved", "cost_saved", "dollars_saved"],
    *["call_count", "token_count", "precision", "category", "variant", "advice"],
    *["statement", "sketch", "examples"],
    *[column for column in _SAVING_COLUMNS if not column.endswith("_saved")],
    "possible_call_count",
]


class Audit:
    """What `audit_traces` found. A saving is a fraction of all audited calls, tokens or cost.

    Attributes:
        results: The audited results.
        findings: A row for each finding, by money saved, with advice last.
        savings: The totals of the findings with their intervals, for each category and for "all".
        input_tokens: The input tokens of each part of the prompts.
        read_only_tools: The declared tools that the model called.
        unknown_tools: The declared tools that it never called, which may be misspelled.
        other_tools: The other tools that the model called.
        case_count: The number of audited cases.
        conversation_count: The number of audited trials.
        call_count: The number of audited model calls.
        token_count: Their input and output tokens.
        dollars: Their cost, or NaN if a price is unknown.
        is_estimated: Whether any token count is an estimate.
    """

    def __init__(
        self,
        results: ResultsAnalysis,
        conversations: Sequence[Conversation],
        read_only_tools: set[str],
    ) -> None:
        ledger = Ledger(results, conversations)
        decisions = [decision for item in conversations for decision in item.decisions]
        called_tools = {call.tool for decision in decisions for call in decision.calls}
        cases = dict.fromkeys(conversation.case for conversation in conversations)
        self.results = results
        self.read_only_tools = sorted(called_tools & read_only_tools)
        self.unknown_tools = sorted(read_only_tools - called_tools)
        self.other_tools = sorted(called_tools - read_only_tools)
        self.case_count = len(cases)
        self.conversation_count = len({id(conversation.trial) for conversation in conversations})
        self.call_count = len(decisions)
        self.token_count = sum(decision.tokens for decision in decisions)
        self.dollars = math.fsum(ledger.costs.values()) if ledger.has_dollars else math.nan
        self.is_estimated = any(
            decision.tokens and (not decision.span.usage or decision.span.usage.estimated)
            for decision in decisions
        )
        self._case_indexes = {case: index for index, case in enumerate(cases)}
        self._case_totals = np.zeros((len(cases), len(_MEASURES)))
        for conversation in conversations:
            self._case_totals[self._case_indexes[conversation.case]] += [
                len(conversation.decisions),
                sum(decision.tokens for decision in conversation.decisions),
                sum(ledger.costs[decision] for decision in conversation.decisions),
            ]
        findings, part_tokens = _audit_variants(conversations, read_only_tools, ledger)
        findings.sort(key=lambda finding: (finding.is_advice, -round(finding.cost, 12)))
        self.findings = self._build_findings(findings)
        self.input_tokens = _build_input_tokens(part_tokens)
        groups = {
            category: [finding for finding in findings if category in (finding.category, "all")]
            for category in ("code", "waste", "caching", "all")
        }
        self.savings = pd.DataFrame(map(self._estimate_savings, groups.values()), list(groups))

    @property
    def calls_saved(self) -> float:
        """The fraction of all model calls that the findings save on held-out cases."""
        return float(self.savings["calls_saved"]["all"])

    @property
    def tokens_saved(self) -> float:
        """The fraction of all tokens that the findings save, net of the tokens that they add."""
        return float(self.savings["tokens_saved"]["all"])

    @property
    def cost_saved(self) -> float:
        """The fraction of the cost that the findings save, including prefix caching."""
        return float(self.savings["cost_saved"]["all"])

    def show_example(self, finding: int, example: int = 0) -> Any:
        """Return the trace view of an `example` conversation of the row `finding` of `findings`."""
        if finding not in self.findings.index:
            raise IndexError(
                f"There is no finding {finding!r}: the audit has {len(self.findings)}."
            )
        key = self.findings["examples"][finding][example]
        return render_object("audit", self).render_example(key)

    def chart(self, name: str = "savings") -> Any:
        """Return the chart `name`: "savings" or "input_tokens"."""
        return render_object("audit", self).render_chart(name)

    def report(self, path: str | Path) -> None:
        """Write the findings and their example traces to the HTML file `path`."""
        render_object("audit", self).write_report(Path(path))

    def __repr__(self) -> str:
        return str(render_object("audit", self).render_text())

    def _repr_html_(self) -> str:
        return str(render_object("audit", self).render_html())

    def _estimate_savings(self, findings: Iterable[Finding]) -> dict[str, float]:
        """Return the total savings of `findings`, other than advice, with their intervals."""
        saved = np.zeros_like(self._case_totals)
        for finding in findings:
            if not finding.is_advice:
                rows = [self._case_indexes[conversation.case] for conversation in finding.savings]
                np.add.at(saved, rows, list(finding.savings.values()))
        estimates = [
            _estimate_fraction(*pair) for pair in zip(saved.T, self._case_totals.T, strict=True)
        ]
        row = dict(zip(_SAVING_COLUMNS, np.ravel(estimates).tolist(), strict=True))
        row["calls_saved_low"] = float(np.maximum(row["calls_saved_low"], 0))
        return row | {
            "dollars_saved": row["cost_saved"] * self.dollars,
            "call_count": round(saved[:, 0].sum()),
            "token_count": round(saved[:, 1].sum()),
        }

    def _build_findings(self, findings: list[Finding]) -> pd.DataFrame:
        rows = []
        for finding in findings:
            trials = finding.select_examples()
            action_count = finding.action_count
            details = {
                "kind": finding.kind,
                "tool": finding.tool,
                "precision": finding.correct_count / action_count if action_count else math.nan,
                "category": finding.category,
                "variant": trials[0].variant,
                "advice": finding.is_advice,
                "statement": finding.statement,
                "sketch": finding.sketch,
                "examples": [(trial.variant, trial.case, trial.repeat) for trial in trials],
                "possible_call_count": finding.call_count,
            }
            rows.append(details | self._estimate_savings([finding]))
        types = dict.fromkeys([*_SAVING_COLUMNS, "dollars_saved", "precision"], "float")
        types |= {"call_count": "int", "token_count": "int", "advice": "bool"}
        return pd.DataFrame(rows, columns=_FINDING_COLUMNS).astype(types | {"kind": "str"})


def create_audit(
    results: ResultsAnalysis,
    read_only_tools: Iterable[str] | Tools,
    variants: Iterable[str] | str | None,
) -> Audit:
    """Validate the arguments of `audit_traces`, and return the audit."""
    if not isinstance(results, ResultsAnalysis):
        raise TypeError(
            f"audit_traces takes the Results of load_logs or compare, not {type(results).__name__}."
        )
    results = results.primary
    selected = select_names(variants, results.variants, "variant")
    names = _read_tool_names(read_only_tools)
    with pause_garbage_collector():
        conversations = read_conversations(
            item for item in results.runs if item.variant in selected
        )
        if not conversations:
            raise ValueError("The results have no model calls to audit.")
        return Audit(results, conversations, names)


def _read_tool_names(tools: Iterable[str] | Tools) -> set[str]:
    if isinstance(tools, Tools):
        return {tool.name for tool in tools if tool.risk == "read"}
    names = [tools] if isinstance(tools, str) else list(tools)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"read_only_tools takes tool names or a Tools, not {name!r}.")
    return set(names)


def _audit_variants(
    conversations: Sequence[Conversation], read_only_tools: set[str], ledger: Ledger
) -> tuple[list[Finding], dict[Part, float]]:
    """Return the findings of every variant in `conversations`, and the input tokens by part."""
    by_variant = defaultdict(list)
    for conversation in conversations:
        by_variant[conversation.trial.variant].append(conversation)
    findings = []
    part_tokens: dict[Part, float] = defaultdict(float)
    for group in by_variant.values():
        # The order matters: calls are removed, then prompts are trimmed, and the rest is cached.
        findings += find_code_calls(group, read_only_tools, ledger)
        findings += find_wasted_calls(group, read_only_tools, ledger)
        findings += find_large_results(group, read_only_tools, ledger)
        reader = PromptReader(group)
        group_tokens, unused_tools = analyze_prompts(group, reader, ledger)
        findings += unused_tools + find_caching(group, reader, ledger)
        for part, tokens in group_tokens.items():
            part_tokens[part] += tokens
    return [item for item in findings if item.cost > 0 or item.call_count], part_tokens


def _build_input_tokens(part_tokens: dict[Part, float]) -> pd.DataFrame:
    rows = [(*part, round(tokens)) for part, tokens in part_tokens.items() if round(tokens) > 0]
    table = pd.DataFrame(rows, columns=["part", "tool", "tokens"])
    table = table.sort_values("tokens", ascending=False, kind="stable", ignore_index=True)
    return table.assign(share=table["tokens"] / table["tokens"].sum())


def _estimate_fraction(saved: Numbers, totals: Numbers) -> tuple[float, float, float]:
    """Return sum(`saved`) / sum(`totals`), and its interval, with each case as one observation.

    A net saving can be negative, so the interval is the delta method's, not one in log space.
    """
    from scipy.special import stdtrit

    count = len(totals)
    fraction = float(saved.sum() / totals.sum()) if totals.sum() else math.nan
    if count < 2 or math.isnan(fraction):
        return fraction, math.nan, math.nan
    variance = ((saved - fraction * totals) ** 2).sum() * count / (count - 1)
    half_width = float(stdtrit(count - 1, 1 - ALPHA / 2) * math.sqrt(variance) / totals.sum())
    return fraction, fraction - half_width, min(1.0, fraction + half_width)
