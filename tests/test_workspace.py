import os
from pathlib import Path

import pytest

from agentlab import Model, Run, workspace


@pytest.fixture
def call_tool(tmp_path):
    for directory in ("space", "space2"):
        Path(directory).mkdir()
    Path("space2/secret").write_text("secret")
    Path("space/notes").write_text("北京")
    Path("space/link").symlink_to(tmp_path / "space2/secret")
    Path("space/directory_link").symlink_to(tmp_path / "space2")
    Path("space/dangling").symlink_to(tmp_path / "space2/new")
    tools = workspace("space")

    async def execute_call(name, approve=True, **arguments):
        return await tools.call(Run(Model("local"), human=lambda _: approve), name, arguments)

    return execute_call


@pytest.mark.parametrize(
    "path",
    [
        "../space2/secret",
        "{root}/space2/secret",
        "link",
        "directory_link/secret",
        "directory_link/a/b",
        "dangling",
        "..",
    ],
)
async def test_tools_reject_paths_outside_the_workspace(call_tool, tmp_path, path):
    path = path.format(root=tmp_path)
    results = [await call_tool(name, path=path) for name in ("read_file", "list_files")]
    results += [
        await call_tool(name, path=path, text="x") for name in ("create_file", "replace_file")
    ]
    assert all("outside the workspace" in result.error for result in results)
    assert os.listdir("space2") == ["secret"] and Path("space2/secret").read_text() == "secret"


async def test_only_replacing_a_file_requires_approval(call_tool):
    assert (await call_tool("create_file", path="a/b.txt", text="new")).success
    assert (await call_tool("list_files")).data == [
        "a/",
        "dangling",
        "directory_link",
        "link",
        "notes",
    ]
    assert "exists" in (await call_tool("create_file", path="notes", text="lost")).error
    assert not (await call_tool("replace_file", approve=False, path="notes", text="lost")).success
    assert (await call_tool("read_file", path="notes")).data == "北京"
    Path("space/notes").chmod(0o600)
    await call_tool("replace_file", path="notes", text="changed")
    assert Path("space/notes").read_text() == "changed"
    assert Path("space/notes").stat().st_mode & 0o777 == 0o600


async def test_a_long_file_is_read_in_pages(call_tool):
    Path("space/long").write_text("a" * 6000 + "end")
    assert (await call_tool("read_file", path="long")).data.endswith("start=6000.]")
    assert (await call_tool("read_file", path="long", start=6000)).data == "end"


@pytest.mark.parametrize("path", ["missing", "pipe", "binary", "loop", ".", "a\0b", "x" * 999])
async def test_unreadable_paths_are_declined_without_revealing_the_root(call_tool, tmp_path, path):
    os.mkfifo("space/pipe")
    Path("space/binary").write_bytes(b"\xff\xfe")
    Path("space/loop").symlink_to("loop")
    result = await call_tool("read_file", path=path)
    assert result.status == "declined" and str(tmp_path) not in result.text()


async def test_symlink_loop_does_not_bypass_the_path_check(call_tool):
    Path("space/loop").symlink_to("loop")
    assert not (await call_tool("read_file", path="loop/../link")).success
