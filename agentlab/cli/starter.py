"""The notebooks and data that come with the package, and the template for a new study."""

from collections.abc import Iterator
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_TEMPLATE_NOTEBOOK = "notebooks/11_your_own_task.ipynb"
# The new path of each of the template's files and directories.
_TEMPLATE_PATHS = {
    _TEMPLATE_NOTEBOOK: "study.ipynb",
    "data/baselines/11_your_own_task.json": "baseline.json",
    "data/recordings/11_your_own_task": "recordings",
    "data/cases/your_task": "cases",
}
_WORKFLOW = """\
name: Study

on: [push, pull_request]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install "${SOURCE:?Set the variable AGENTLAB_SOURCE to a git+ URL or a wheel}"
        env:
          SOURCE: ${{ vars.AGENTLAB_SOURCE }}
      - run: >
          agentlab check study.ipynb --mode replay --strict
          --baseline baseline.json --markdown "$GITHUB_STEP_SUMMARY"
"""
_IGNORED_PATHS = "/out/\n.agentlab/\n.ipynb_checkpoints/\n.lock\n"


def copy_starter(target_directory: Path, template: bool = False) -> tuple[int, int]:
    """Copy the bundled files into `target_directory`, skipping those that exist.

    With `template`, write one study to edit instead of the shipped studies.
    Returns the number of files copied and the number skipped.
    """
    copied_count = 0
    skipped_count = 0
    for path, content in _iter_template_files() if template else _iter_bundled_files():
        destination = target_directory / path
        if destination.exists() or destination.is_symlink():
            skipped_count += 1
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(content)
            copied_count += 1
    return copied_count, skipped_count


def _iter_bundled_files() -> Iterator[tuple[str, bytes]]:
    root = _PACKAGE_DIRECTORY / "starter"
    if not root.is_dir():  # a checkout, not a wheel
        root = _PACKAGE_DIRECTORY.parent
    for source in sorted([*root.glob("notebooks/**/*"), *root.glob("data/**/*")]):
        relative = source.relative_to(root)
        is_hidden = any(part.startswith(".") or part == "__pycache__" for part in relative.parts)
        if source.is_file() and not is_hidden:
            yield relative.as_posix(), source.read_bytes()


def _iter_template_files() -> Iterator[tuple[str, bytes]]:
    for path, content in _iter_bundled_files():
        if path == _TEMPLATE_NOTEBOOK:
            content = _rename_paths(content.decode()).encode()
        if path.startswith(tuple(_TEMPLATE_PATHS)):
            yield _rename_paths(path), content
    yield ".github/workflows/study.yml", _WORKFLOW.encode()
    yield ".gitignore", _IGNORED_PATHS.encode()


def _rename_paths(text: str) -> str:
    for old_path, new_path in _TEMPLATE_PATHS.items():
        text = text.replace(f"../{old_path}", new_path).replace(old_path, new_path)
    return text
