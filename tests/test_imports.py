import inspect
import subprocess
import sys

import aiohttp
import helpers

HEAVY_MODULES = (
    "pandas numpy scipy plotly ipywidgets IPython jinja2 jsonschema yaml openai nbclient tqdm"
)
COMPARISON = """
import asyncio
from agentlab import Case, Model, compare
cases = [Case(id="a", input=1, expected=1)]
same = {"same": lambda run, given: given}
run = asyncio.new_event_loop().run_until_complete  # asyncio.run takes the repr of its result
results = run(compare(same, cases, model=Model("local"), grade=lambda a, b: a == b))
assert results.runs[0].passed
"""


def get_heavy_modules(code):
    code += f"\nimport sys; print(*sys.modules.keys() & {HEAVY_MODULES.split()})"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return set(process.stdout.split())


def test_importing_loads_no_heavy_library():
    assert not get_heavy_modules("from agentlab import *")


def test_a_comparison_loads_none_until_its_results_are_read():
    assert not get_heavy_modules(COMPARISON)
    assert get_heavy_modules(COMPARISON + "results.summary()") == {"pandas", "numpy"}


def test_the_runtime_loads_no_evaluation_module():
    code = (
        "import sys, agentlab.flows, agentlab.memory\n"
        "from agentlab import Model, Run, Tools, react, start\n"
        "layers = {name.split('.')[1] for name in sys.modules if name.startswith('agentlab.')}\n"
        "assert not layers & {'api', 'cases', 'cli', 'decisions', 'results', 'study', 'views'}"
    )
    assert get_heavy_modules(code) <= {"numpy"}  # for the memory search index


async def test_a_call_crosses_at_most_twelve_frames(stub, monkeypatch):
    frames = []
    post = aiohttp.ClientSession.post

    def record_frames(*args, **kwargs):
        paths = [frame.filename for frame in inspect.stack(0)]
        frames.extend(path for path in paths[: paths.index(helpers.__file__)] if path != __file__)
        return post(*args, **kwargs)

    monkeypatch.setattr(aiohttp.ClientSession, "post", record_frames)
    await helpers.run_single_trial(helpers.asks, stub.model())
    assert 0 < len(frames) <= 12
