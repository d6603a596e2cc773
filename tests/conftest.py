import os

import pytest
from stub import Stub

from agentlab.memory import encryption


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encryption, "get_key_path", lambda: tmp_path / "config" / "memory.key")
    for name in list(os.environ):
        if (
            name.startswith(("OPENAI_", "LANGSMITH_", "LANGCHAIN_"))
            or name.endswith("_API_KEY")
            or name in ("AGENTLAB_MODE", encryption.KEY_VARIABLE)
        ):
            monkeypatch.delenv(name)


@pytest.fixture
def stub():
    server = Stub()
    yield server
    server.stop()
