"""The time and memory to load and audit a log, as it grows: `audit.py [CALL_COUNT]`."""

import json
import os
import random
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

from agentlab import audit_traces, load_logs

CALL_COUNTS = (2_500, 25_000, 100_000)
CALLS_PER_CONVERSATION = 10  # Code can make 4 of them.
READ_ONLY_TOOLS = ["get_account", "get_device", "search_manual"]
SYSTEM_PROMPT = "Help the customer with their devices, and follow the policy. " * 100
TAU_BENCH = "tau_bench"
_random = random.Random(0)
_WORDS = ["".join(_random.choices("abcdefghiklmnoprstu", k=6)) for _ in range(5_000)]


def generate_text(word_count: int) -> str:
    return " ".join(_random.choices(_WORDS, k=word_count))


def generate_conversation(index: int) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": SYSTEM_PROMPT}]

    def add_message(role: str, text: str = "") -> None:
        messages.append({"role": role, "content": f"{generate_text(25)} {text}"})

    def add_call(name: str, arguments: dict[str, str], **fields: Any) -> None:
        call_id = f"call_{index}_{len(messages)}"
        call = {"id": call_id, "function": {"name": name, "arguments": json.dumps(arguments)}}
        result = {word: generate_text(10) for word in _WORDS[:12]} | fields
        messages.append({"role": "assistant", "tool_calls": [call | {"type": "function"}]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)})

    account = f"AC-{index:06}"
    devices = [f"D{_random.randrange(10**8)}" for _ in range(3)]
    add_message("user", account)
    add_call("get_account", {"id": account}, devices=devices)
    for device in devices:
        add_call("get_device", {"id": device})
    add_message("assistant")
    add_message("user")
    for _ in range(2):
        add_call("search_manual", {"query": generate_text(4)})
    add_message("assistant")
    add_message("user")
    add_call("open_ticket", {"summary": generate_text(12)})
    add_message("assistant")
    return {"case": account, "messages": messages}


def measure_audit(path: Path, read_only_tools: list[str], columns: dict[str, str]) -> str:
    started = process_time()
    logs = load_logs(path, columns, model="gpt-4o")
    loaded = process_time()
    audit = audit_traces(logs, read_only_tools)
    audited = process_time()
    peak_size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak_size / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        f"{audit.call_count:>7,} calls  load {loaded - started:5.1f} s, "
        f"audit {audited - loaded:5.1f} s, peak {megabytes:5,.0f} MB, "
        f"{audit.calls_saved:.1%} of calls saved"
    )


def measure_generated_log(call_count: int) -> str:
    with TemporaryDirectory() as directory:
        path = Path(directory) / "calls.jsonl"
        with path.open("w") as file:
            for index in range(call_count // CALLS_PER_CONVERSATION):
                print(json.dumps(generate_conversation(index)), file=file)
        return measure_audit(path, READ_ONLY_TOOLS, {})


def measure_tau_bench() -> str:
    sys.path.append(str(Path(__file__).parents[1] / "notebooks"))
    from public_data import tau_bench

    return measure_audit(tau_bench.fetch_log(), tau_bench.READ_ONLY_TOOLS, tau_bench.COLUMNS)


def main(arguments: list[str]) -> None:
    if arguments == [TAU_BENCH]:
        print(f"tau-bench {measure_tau_bench()}")
    elif arguments:
        print(f"generated {measure_generated_log(int(arguments[0]))}")
    else:
        datasets = [TAU_BENCH] if os.environ.get("AGENTLAB_DATASETS") else []
        for argument in [*datasets, *map(str, CALL_COUNTS)]:  # A new process has a new peak.
            subprocess.run([sys.executable, __file__, argument], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
