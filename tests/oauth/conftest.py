import asyncio
import threading

import httpx2
import pytest

from crux_local.privacy.settings import parse_capture
from crux_local.project.config import load_config
from crux_local.project.discovery import discover
from crux_local.project.sign_in import sign_in_and_discover
from crux_local.runtime.oauth.callback import CallbackServer
from crux_local.runtime.oauth.sign_in import SignInDisplay
from tests.support.authorization import authorization_server, consent
from tests.support.recorded import Recorded

EVERYTHING = parse_capture("errors,payloads")


@pytest.fixture(autouse=True)
def nothing_leaves_loopback(monkeypatch):
    """A request that gets past the product's guard is stopped here, before any name is resolved, and fails the test."""
    send, stopped = httpx2.AsyncHTTPTransport.handle_async_request, []

    async def guarded(self, request):
        if request.url.host != "127.0.0.1":
            stopped.append(str(request.url))
            raise httpx2.ConnectError("stopped by the test", request=request)
        return await send(self, request)

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", guarded)
    yield
    assert stopped == []


@pytest.fixture(scope="module")
def shared_provider():
    with authorization_server() as running:
        yield running


@pytest.fixture
def provider(shared_provider):
    shared_provider.reset()
    return shared_provider


class Project:
    """A folder whose crux.toml has one server. It captures everything, and `recorded` has its spans."""

    def __init__(self, folder, toml):
        self.folder = folder / "project"
        self.state = folder / "state"
        self.recorded = Recorded()
        self.folder.mkdir()
        self.opened = []
        self.configure(toml)

    def configure(self, toml):
        (self.folder / "crux.toml").write_text(toml)

    @property
    def server(self):
        return load_config(self.folder / "crux.toml").servers[0]

    def discover(self):
        return asyncio.run(discover([self.server], self.recorded.provider, capture=EVERYTHING))[0]

    def login(self, answer="yes"):
        """With no `answer`, nobody goes to the authorization URL."""
        browsers = []

        def open_url(url):
            self.opened.append(url)
            if answer:
                browsers.append(threading.Thread(target=consent, args=(url, answer)))
                browsers[0].start()

        async def run():
            callback = CallbackServer()
            try:
                return await sign_in_and_discover(
                    self.server,
                    self.recorded.provider,
                    display=SignInDisplay(open_url),
                    callback=callback,
                    capture=EVERYTHING,
                    last_known={},
                )
            finally:
                await callback.close("Done", "")

        result = asyncio.run(run())
        for browser in browsers:
            browser.join()
        return result


@pytest.fixture
def project(tmp_path, provider, monkeypatch):
    made = Project(tmp_path, provider.toml())
    monkeypatch.setenv("CRUX_STATE_DIR", str(made.state))
    # Each HTTP client would load these, which takes longer than the rest of a test.
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    yield made
    assert [secret for secret in provider.secrets if secret in made.recorded.text] == []
