"""The latency of `recall` on an encrypted store, by the number of memories of one user."""

import asyncio
import random
from collections.abc import Awaitable
from itertools import accumulate
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

from agentlab.memory import LongTerm, minilm

rng = random.Random(0)
WORDS = ["".join(rng.choices("abcdefghiklmnoprstu", k=rng.randint(3, 8))) for _ in range(20_000)]
ZIPF_CUMULATIVE_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def generate_sentence(length: int) -> str:
    return " ".join(rng.choices(WORDS, cum_weights=ZIPF_CUMULATIVE_WEIGHTS, k=length))


def embed(texts: list[str]) -> Any:
    """Embed one text with MiniLM, and a batch as random vectors, which take as long to search."""
    return minilm(texts) if len(texts) == 1 else np.random.default_rng(0).random((len(texts), 384))


async def measure_milliseconds(operation: Awaitable[Any]) -> float:
    started = perf_counter()
    await operation
    return (perf_counter() - started) * 1000


async def measure_store(path: Path, size: int, embedder: Any) -> str:
    with LongTerm(path, key="benchmark", embed=embedder) as memory:
        await memory.remember("user", [generate_sentence(14) for _ in range(size)])
        await memory.recall("user", generate_sentence(6))
    with LongTerm(path, key="benchmark", embed=embedder) as memory:
        first_ms = await measure_milliseconds(memory.recall("user", generate_sentence(6)))
        recall_ms = median(
            [
                await measure_milliseconds(memory.recall("user", generate_sentence(6)))
                for _ in range(50)
            ]
        )
        write_ms = median(
            [
                await measure_milliseconds(memory.remember("user", generate_sentence(14)))
                for _ in range(15)
            ]
        )
    return (
        f"recall {recall_ms:5.1f} ms, first after opening {first_ms:6.0f} ms, "
        f"remember {write_ms:.1f} ms"
    )


async def main() -> None:
    with TemporaryDirectory() as directory:
        for size in (100, 10_000, 100_000):
            for name, embedder in (("keywords", None), ("hybrid", embed)):
                path = Path(directory) / f"{name}-{size}.db"
                print(f"{size:>7,} memories  {name:<9} {await measure_store(path, size, embedder)}")


if __name__ == "__main__":
    asyncio.run(main())
