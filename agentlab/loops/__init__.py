"""Loops in which a model chooses the steps."""

from agentlab.loops.guards import Guards
from agentlab.loops.plan_execute import plan_execute
from agentlab.loops.react import one_step, react

__all__ = ["Guards", "one_step", "plan_execute", "react"]
