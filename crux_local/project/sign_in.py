"""Signs in to a configured server and discovers it, as one run, and signs out of it.

What loads the MCP SDK is imported only for signing in, so that signing out and the pages do not wait for it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from opentelemetry.trace import TracerProvider

from crux_local.errors import CruxError
from crux_local.privacy.settings import Capture
from crux_local.project.config import Server
from crux_local.project.config.server import TransportTemplate
from crux_local.project.discovery import DiscoveryResult, DiscoveryRun, end_runs
from crux_local.runtime.failure import Failure, SourceError
from crux_local.runtime.oauth.saved import SignInFolder
from crux_local.runtime.tracing import TracedRun
from crux_local.runtime.transports import Http

if TYPE_CHECKING:
    from crux_local.runtime.oauth.callback import CallbackServer
    from crux_local.runtime.oauth.sign_in import SignInDisplay


def find_saved_sign_in(server: Server) -> SignInFolder:
    """Where the server's tokens are kept. This runs nothing that the config names. Raises `CruxError`."""
    template = server.source.transport
    try:
        url = template.url() if isinstance(template, TransportTemplate) else None
    except Failure as failure:
        raise _config_error(server, failure) from None
    if url is None:
        raise _no_url_error(server)
    return SignInFolder(url)


def sign_out(server: Server) -> bool:
    """Returns whether the user was signed in. Nothing is sent to any server."""
    try:
        return find_saved_sign_in(server).sign_out()
    except OSError as error:
        raise CruxError(f"the tokens of {server.id} could not be deleted: {error}") from None


async def sign_in_and_discover(
    server: Server,
    provider: TracerProvider,
    *,
    display: "SignInDisplay",
    callback: "CallbackServer",
    capture: Capture,
    last_known: Mapping[str, set[str]],
) -> DiscoveryResult:
    """A failure to sign in is in the result. Raises `CruxError` for a server that cannot use OAuth as configured."""
    from crux_local.runtime.oauth.sign_in import sign_in

    transport = await _resolve_transport(server)
    discovery = DiscoveryRun(server, TracedRun(f"sign in {server.id}", provider, capture))
    try:
        await sign_in(server.source, transport, discovery.run, display, callback)
        await discovery.discover()
    except SourceError as error:
        discovery.fail(error)
    finally:
        end_runs([discovery], last_known)
    return discovery.result()


async def _resolve_transport(server: Server) -> Http:
    from crux_local.runtime.client.http_settings import check_settings

    if not isinstance(server.source.written, Http):
        raise _no_url_error(server)
    try:
        transport = await server.source.resolve()
        assert isinstance(transport, Http)
        check_settings(transport)
    except Failure as failure:
        raise _config_error(server, failure) from None
    if transport.has_authorization():
        raise CruxError(
            f"{server.id} has its own Authorization in its headers or url, which goes first. "
            "Take that out of the config to sign in with OAuth."
        )
    return transport


def _no_url_error(server: Server) -> CruxError:
    return CruxError(f"{server.id} is started as a command, and only a server with a url can be signed in to.")


def _config_error(server: Server, failure: Failure) -> CruxError:
    return CruxError(f"{server.id}: {failure.summary}. {failure.fix}")
