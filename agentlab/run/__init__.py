"""`Run`: one attempt at one task, with its effects, budget and trace."""

from agentlab.run.questions import Question
from agentlab.run.run import Run
from agentlab.run.study import Study

__all__ = ["Question", "Run", "Study"]
