"""Distillation of a `react` agent into rules, and selection of its examples and tools."""

from agentlab.analysis.distill.agent import DistilledAgent, distill_agent
from agentlab.analysis.distill.selection import Selection, select_examples

__all__ = ["DistilledAgent", "Selection", "distill_agent", "select_examples"]
