"""gpt-4o's airline conversations from τ-bench (Yao, Shinn, Razavi and Narasimhan, 2024; MIT)."""

from pathlib import Path

from public_data import fetch_path

COLUMNS = {"messages": "traj", "case": "task_id", "repeat": "trial", "passed": "reward"}
READ_ONLY_TOOLS = [
    "get_user_details",
    "get_reservation_details",
    "search_direct_flight",
    "search_onestop_flight",
    "list_all_airports",
    "calculate",
    "think",
]


def fetch_log() -> Path:
    """Return the path of the log, which has 200 conversations."""
    return fetch_path("tau_bench/gpt-4o-airline.json")
