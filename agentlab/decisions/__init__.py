"""Replacing a model decision with a cheaper step, which defers when its confidence is low."""

from agentlab.decisions.cascade import ask_with_confidence, cascade, take_back
from agentlab.decisions.classifier import Classifier
from agentlab.decisions.trade_off import decisions_in, trade_off

__all__ = ["Classifier", "ask_with_confidence", "cascade", "decisions_in", "take_back", "trade_off"]
