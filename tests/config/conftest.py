import pytest

from crux_local.project.config import claude_code, load_config


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    # The settings of whoever runs the tests must not count.
    monkeypatch.setattr(claude_code, "_MANAGED_FOLDER", tmp_path / "managed")
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def servers(write):
    """Writes a config and loads it, giving its servers by id."""
    return lambda name, text: {server.id: server for server in load_config(write(name, text)).servers}
