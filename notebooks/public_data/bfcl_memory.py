"""BFCL's memory questions (Yan et al., 2024; Apache-2.0), and the conversations behind them."""

import json
import re
from functools import cache
from typing import Any

from agentlab import Case
from public_data import fetch


def _rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in fetch(f"bfcl/{name}.json").splitlines()]


@cache
def conversations(scenario: str) -> list[list[str]]:
    """What the user said, turn by turn. The data has no replies."""
    rows = _rows(f"memory_prereq_conversation/memory_{scenario}")
    return [[turn[0]["content"] for turn in row["question"]] for row in rows]


def questions() -> list[Case]:
    """Tagged with their scenario, and "answerable" if an accepted answer occurs in its history."""
    cases = []
    answers = _rows("possible_answer/BFCL_v4_memory")
    for row, answer in zip(_rows("BFCL_v4_memory"), answers, strict=True):
        scenario, accepted = row["scenario"], answer["ground_truth"]
        history = " ".join(turn for turns in conversations(scenario) for turn in turns)
        cases.append(
            Case(
                id=row["id"],
                input={"scenario": scenario, "question": row["question"][0][0]["content"]},
                expected=accepted,
                tags=[scenario, *["answerable"] * holds_answer(history, accepted)],
            )
        )
    return cases


def holds_answer(output: str, expected: list[str]) -> bool:
    """BFCL's rule: an accepted answer occurs as whole words, whatever the case and punctuation."""
    text = _plain(output)
    return any(re.search(rf"\b{re.escape(_plain(answer))}\b", text) for answer in expected)


def _plain(text: str) -> str:
    return re.sub(r"[,./\-_*^()]", "", text).lower().replace("'", '"')
