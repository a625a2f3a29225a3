import json
import subprocess
import sys

from tests.support.authorization import consent
from tests.support.site import CRUX, crux

# Makes calls for a while, as one of several processes that share a sign-in.
CALLER = """
import asyncio, sys
from crux_local.runtime import mcp_source, prompt, streamable_http

async def main():
    source = mcp_source(id="crm", transport=streamable_http(url=sys.argv[1]))
    async with prompt(id="caller", use=[source]).open() as tools:
        print("ready", flush=True)
        for line in sys.stdin:
            print((await tools.call("whoami", {})).is_error, flush=True)

asyncio.run(main())
"""


def test_the_advice_signs_in_and_nothing_secret_is_stored_or_shown(project, provider):
    folder, capture = project.folder, ["--capture", "errors,payloads"]
    (folder / "crux.toml").unlink()
    (folder / ".mcp.json").write_text(json.dumps({"mcpServers": {"crm": {"type": "http", "url": provider.url}}}))
    refused = crux("discover", "--config", ".mcp.json", cwd=folder)
    advice = refused.stdout.split("`")[1].split()
    assert advice == ["crux", "login", "crm", "--config", ".mcp.json"]

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([*CRUX, *advice[1:], "--no-open", *capture], cwd=folder, **pipes) as login:
        page = consent(login.stdout.readline().strip())
        said = "".join(login.communicate(timeout=60))
    assert login.returncode == 0 and "Signed in to crm" in page.text
    for stage in ("metadata", "registration", "authorization", "token", "first request"):
        assert f"✓ {stage}" in said

    provider.access.clear()
    assert crux("lock", "--config", ".mcp.json", cwd=folder).returncode == 0 and provider.refreshes == 1
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert f'"crux.oauth.issuer":"{provider.origin}"'.encode() in stored and b'"crux.oauth.scopes":["read"]' in stored
    assert [secret for secret in provider.secrets if secret.encode() in stored or secret in said + page.text] == []
    assert "Signed out of crm" in crux("logout", "crm", "--url", provider.url, cwd=folder).stdout


def test_processes_share_a_rotating_refresh_token(project, provider):
    project.login()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    callers = [subprocess.Popen([sys.executable, "-c", CALLER, provider.url], **pipes) for _ in range(2)]
    try:
        assert [caller.stdout.readline() for caller in callers] == ["ready\n"] * 2
        for _ in range(3):
            provider.access.clear()
            for caller in callers:
                caller.stdin.write("call\n")
            assert [caller.stdout.readline() for caller in callers] == ["False\n"] * 2
    finally:
        for caller in callers:
            caller.communicate(timeout=30)
    assert (provider.refreshes, provider.reuses) == (3, 0)
