"""CLINC150: requests with one of 150 intents, or none (Larson et al., 2019; CC BY 3.0)."""

import json

from agentlab import Case
from public_data import fetch

OUT_OF_SCOPE = "other"


def domains() -> dict[str, list[str]]:
    """Ten domains of fifteen intents each."""
    return dict(json.loads(fetch("clinc150/domains.json")))


def split(name: str) -> list[Case]:
    """The "train", "val" or "test" rows, those that are out of scope included."""
    data = json.loads(fetch("clinc150/data_full.json"))
    return [
        Case(
            id=f"{name}-{number:05}",
            input=text,
            expected=OUT_OF_SCOPE if intent == "oos" else intent,
            tags=["out of scope" if intent == "oos" else "in scope"],
        )
        for number, (text, intent) in enumerate(data[name] + data[f"oos_{name}"])
    ]
