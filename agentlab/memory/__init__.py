"""Short-term, working and long-term memory. Each class is independent of the others."""

from agentlab.memory.embeddings import minilm
from agentlab.memory.encryption import StoreError
from agentlab.memory.long_term import LongTerm
from agentlab.memory.records import Memory
from agentlab.memory.short_term import ShortTerm
from agentlab.memory.text import render
from agentlab.memory.windows import window
from agentlab.memory.working import Working
from agentlab.models.usage import count_tokens

__all__ = [
    "LongTerm",
    "Memory",
    "ShortTerm",
    "StoreError",
    "Working",
    "count_tokens",
    "minilm",
    "render",
    "window",
]
