"""Typed functions that a model, or code, calls through a run."""

from agentlab.tools.grounding import Grounded
from agentlab.tools.mcp import MCP
from agentlab.tools.middleware import authorised, rate_limited
from agentlab.tools.registry import Tools, proposals
from agentlab.tools.result import ToolCall, ToolResult
from agentlab.tools.tool import Tool, tool
from agentlab.tools.workspace import workspace

__all__ = [
    "MCP",
    "Grounded",
    "Tool",
    "ToolCall",
    "ToolResult",
    "Tools",
    "authorised",
    "proposals",
    "rate_limited",
    "tool",
    "workspace",
]
