"""Flows in which code chooses the steps. Each is a variant, and can be a step of another."""

from agentlab.flows.decision_tables import between, decision_table
from agentlab.flows.engine import Done, Flow, Rule, otherwise, rules
from agentlab.flows.machine import machine
from agentlab.flows.outcomes import Outcome, failure, partial, success
from agentlab.flows.patterns import parallel, vote
from agentlab.flows.shadow import shadow
from agentlab.flows.states import load_state, save_state
from agentlab.flows.step import step
from agentlab.flows.teams import Brief, Handoff, debate, member, sequential, supervisor
from agentlab.flows.wire import wire

__all__ = [
    "Brief",
    "Done",
    "Flow",
    "Handoff",
    "Outcome",
    "Rule",
    "between",
    "debate",
    "decision_table",
    "failure",
    "load_state",
    "machine",
    "member",
    "otherwise",
    "parallel",
    "partial",
    "rules",
    "save_state",
    "sequential",
    "shadow",
    "step",
    "success",
    "supervisor",
    "vote",
    "wire",
]
