"""Real JupyterLab on loopback, driven by headless Chromium.

For a screenshot of a notebook's dashboard, run from the repository's root:

    python tests/lab.py notebooks/01_expenses.ipynb picture.png [--dark]

The notebook runs on replay, and its file is left as it was.
"""

import argparse
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 180_000  # allows for a machine under load
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},  # follows the page's colour scheme
    "docmanager-extension/plugin": {"autosave": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def launch_chromium():
    executables = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    path = os.environ.get("AGENTLAB_CHROMIUM") or next(executables, None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def start_jupyter_lab(root, **environment):
    """Serve `root`, and yield a function from a notebook's relative path to its URL."""
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        token = secrets.token_hex(16)
        for plugin, values in SETTINGS.items():
            file = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(values))
        isolated_directories = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        env = {k: v for k, v in os.environ.items() if not k.startswith(("AGENTLAB_", "OPENAI_"))}
        env |= {name: str(home / part) for name, part in isolated_directories.items()}
        command = [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
            *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={root}"),
            "--LabApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        with (home / "log").open("w") as log:
            env |= environment | {"JUPYTER_TOKEN": token}
            server = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        try:
            url = _wait_for_server_url(server, home)
            yield lambda name, mode="doc": f"{url}{mode}/tree/{name}?token={token}&reset"
        finally:
            server.terminate()
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                server.kill()


def _wait_for_server_url(server, home):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while server.poll() is None and time.monotonic() < deadline:
        for file in (home / "runtime").glob("jpserver-*.json"):
            if (text := file.read_text()).endswith("}"):
                return json.loads(text)["url"]
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'log').read_text()}")


def open_notebook(browser, url, width=1400, height=2000, file_browser=False):
    page = browser.new_page(viewport={"width": width, "height": height})
    page.set_default_timeout(TIMEOUT_MS)
    page.goto(url)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
    action = "activateById('filebrowser')" if file_browser else "collapseLeft()"
    page.evaluate(f"jupyterapp.restored.then(() => jupyterapp.shell.{action})")
    return page


def run_all_cells(page):
    """Start every cell, without waiting for them."""
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")


def set_theme(page, theme):
    page.emulate_media(color_scheme=theme)
    light = json.dumps(theme == "light")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", light)
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)


def screenshot_dashboard(notebook, output_path, dark=False):
    with (
        start_jupyter_lab(Path.cwd(), AGENTLAB_MODE="replay") as get_url,
        launch_chromium() as browser,
    ):
        page = open_notebook(browser, get_url(notebook))
        run_all_cells(page)
        dashboard = page.locator(".agentlab-dashboard").first
        dashboard.locator("[data-trial]").first.click()
        expect(dashboard.locator(".timeline")).to_be_visible()
        set_theme(page, "dark" if dark else "light")
        dashboard.screenshot(path=output_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Take a screenshot of the first dashboard in a notebook."
    )
    parser.add_argument("notebook")
    parser.add_argument("output_path")
    parser.add_argument("--dark", action="store_true")
    screenshot_dashboard(**vars(parser.parse_args()))
