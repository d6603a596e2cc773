"""Runs that wait for human input and can resume after a restart."""

from agentlab.jobs.job import Job, start

__all__ = ["Job", "start"]
