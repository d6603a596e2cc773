"""Whether a trial passed: by its answer, one step, its whole flow, or a model's rubric."""

from agentlab.cases.grading.field_grader import grade_fields
from agentlab.cases.grading.flow import grade_step
from agentlab.cases.grading.grader import Grade, Grader, Graders
from agentlab.cases.grading.rubric import rubric

__all__ = ["Grade", "Grader", "Graders", "grade_fields", "grade_step", "rubric"]
