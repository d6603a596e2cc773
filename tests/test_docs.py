import ast
import importlib
import inspect
import re

import pytest
from helpers import ROOT
from stub import make_tool_reply

PAGES = {path: path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md"))}
PAGES[ROOT / "README.md"] = (ROOT / "README.md").read_text("utf-8")
SLOW_PAGES = ("cluster", "tools")


def get_examples(path):
    return re.findall(r"^```python\n(.*?)^```", PAGES[path], re.DOTALL | re.MULTILINE)


def build_schema_example(schema):
    if "properties" in schema:
        return {name: build_schema_example(part) for name, part in schema["properties"].items()}
    return schema.get("enum", [{"integer": 5, "boolean": True}.get(schema.get("type"), "ok")])[0]


def respond(request):
    if response_format := request.get("response_format"):
        return build_schema_example(response_format["json_schema"]["schema"])
    if isinstance(choice := request.get("tool_choice"), dict):
        return make_tool_reply(choice["function"]["name"], {"content": "ok"})
    return "ok"


async def execute_example(example, namespace):
    result = eval(compile(example, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
    if inspect.isawaitable(result):
        await result


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in SLOW_PAGES))
        for path in PAGES
        if get_examples(path) and path.stem != "README"
    ],
)
async def test_page_examples_run_after_the_readme_examples(path, stub):
    stub.script(respond)
    namespace = {"__name__": "__main__", "scripted": stub.model()}
    setup_examples = get_examples(ROOT / "README.md") + get_examples(ROOT / "docs/concepts.md")
    for example in setup_examples + get_examples(path):
        await execute_example(
            example.replace('model = Model("local")', "model = scripted"), namespace
        )
    assert namespace["results"].trials.status.eq("ok").all()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_relative_links_and_anchors_resolve(path):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", PAGES[path]):
        file, _, anchor = link.partition("#")
        target = (path.parent / file).resolve() if file else path
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, link


@pytest.mark.parametrize("module", ["", ".flows", ".memory", ".decisions"])
def test_api_reference_lists_every_exported_name(module):
    text = PAGES[ROOT / "docs/api.md"].split(f"## `agentlab{module}`")[1].split("\n## ")[0]
    documented_names = set(re.findall(r"`(?:await )?(\w+)", text))
    assert set(importlib.import_module(f"agentlab{module}").__all__) <= documented_names
