"""The `agentlab` command."""

from agentlab.cli.arguments import main

__all__ = ["main"]
