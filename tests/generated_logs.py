"""Generated conversations for the audit's tests."""

import json
import random
import string


class Log:
    """Builds one conversation. Words and identifiers are random, so they form no pattern."""

    def __init__(self, seed, system="You are a librarian."):
        self.random = random.Random(seed)
        self.row = {"case": f"c{seed}", "messages": [{"role": "system", "content": system}]}

    def make_word(self, length=7):
        return "".join(self.random.choices(string.ascii_lowercase, k=length))

    def make_text(self, word_count=5):
        return " ".join(self.make_word() for _ in range(word_count))

    def make_id(self, prefix="BK"):
        return f"{prefix}-{self.random.randrange(10_000, 100_000)}"

    def add_user(self, text=""):
        self.row["messages"].append({"role": "user", "content": f"{self.make_text()} {text}"})

    def add_reply(self, text=None):
        self.row["messages"].append({"role": "assistant", "content": text or self.make_text()})

    def add_calls(self, *calls):
        messages = self.row["messages"]
        ids = [f"call_{len(messages)}_{index}" for index in range(len(calls))]
        functions = [{"name": name, "arguments": json.dumps(data)} for name, data, _ in calls]
        tool_calls = [
            {"id": call_id, "type": "function", "function": function}
            for call_id, function in zip(ids, functions, strict=True)
        ]
        messages.append({"role": "assistant", "content": None, "tool_calls": tool_calls})
        for call_id, (_, _, result) in zip(ids, calls, strict=True):
            text = result if isinstance(result, str) else json.dumps(result)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def add_call(self, name, arguments, result=None):
        self.add_calls((name, arguments, {"note": self.make_word()} if result is None else result))


def build_library(log, index):
    """Five calls, of which code can make four."""
    member = log.make_id("M")
    loans = [{"book": log.make_id(), "branch": log.make_word()} for _ in range(2)]
    log.add_user(f"card {member}.")
    log.add_call("get_member", {"card": member}, {"loans": loans})
    for loan in loans:
        log.add_call("get_copy", loan | {"full": True})
    log.add_call("get_fines", {"member": member})
    log.add_reply()


LIBRARY_TOOLS = ["get_member", "get_copy", "get_fines"]
