"""The loopback address to which the authorization server sends the browser back (RFC 8252)."""

import asyncio
import hmac
import html
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

from mcp.client.oauth import OAuthError

from crux_local.privacy.secrets import remember_issued

WAIT_SECS = 600
# An answer with the wrong state may come from a tab of an earlier attempt, just ahead of the right one.
WRONG_STATE_SECS = 5
_REQUEST_SECS = 10

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>{title} · Crux Local</title>
<body style="font: 15px/1.5 system-ui, sans-serif; max-width: 34em; margin: 20vh auto; padding: 0 1.5em">
<main><h1 style="font-size: 20px">{title}</h1><p>{text}</p></main>
"""
_HEADERS = (
    "Content-Type: text/html; charset=utf-8\r\n"
    "Content-Security-Policy: default-src 'none'; style-src 'unsafe-inline'\r\n"
    "Referrer-Policy: no-referrer\r\nCache-Control: no-store\r\nConnection: close\r\n"
)


def _response(status: str, title: str, text: str, location: str | None = None) -> bytes:
    body = _PAGE.format(title=html.escape(title), text=html.escape(text)).encode(errors="replace")
    redirect = f"Location: {location}\r\n" if location else ""
    return f"HTTP/1.1 {status}\r\n{_HEADERS}{redirect}Content-Length: {len(body)}\r\n\r\n".encode() + body


class CallbackServer:
    """Listens for the browser, which is kept waiting until `close` so that it can be told how the sign-in went."""

    def __init__(self) -> None:
        self.port = 0
        self._server: asyncio.Server | None = None
        self._state: str | None = None
        self._answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._connections: set[asyncio.StreamWriter] = set()
        self._browsers: list[asyncio.StreamWriter] = []

    async def listen(self, redirect_uri: str, preferred_port: int) -> str:
        """Returns the redirect URI with its port. Port 0 stands for the preferred one, or else any that is free."""
        uri = urlsplit(redirect_uri)
        # With port 0, the two addresses of `localhost` would each get a port of their own.
        host = "127.0.0.1" if uri.hostname == "localhost" and not uri.port else uri.hostname
        ports = [uri.port] if uri.port else [preferred_port, 0]
        for port in ports:
            with suppress(OSError):
                self._server = await asyncio.start_server(self._serve, host, port)
                break
        if self._server is None:
            raise OAuthError(f"Could not listen on {uri.netloc}", reason="port_unavailable")
        self.port = self._server.sockets[0].getsockname()[1]
        return uri._replace(netloc=f"{uri.netloc.rpartition(':')[0]}:{self.port}").geturl()

    def expect(self, state: str) -> None:
        self._state = state

    async def answer(self) -> str:
        """The address that the browser came back to. The SDK checks all of it."""
        try:
            return await asyncio.wait_for(self._answer, WAIT_SECS)
        except TimeoutError:
            raise OAuthError(f"No answer within {WAIT_SECS} s", reason="expired") from None

    def offer(self, address: str) -> bool:
        """Takes an address that the browser came back to. Returns whether it is the answer to this sign-in."""
        query = parse_qs(address.partition("?")[2])
        if self._state is None or not query.keys() & {"state", "code", "error"}:
            return False
        if hmac.compare_digest(query.get("state", [""])[0].encode(errors="replace"), self._state.encode()):
            remember_issued(*query.get("code", ()))
            self._settle(address)
            return True
        asyncio.get_running_loop().call_later(WRONG_STATE_SECS, self._settle, address)
        return False

    async def close(self, title: str, text: str, location: str | None = None) -> None:
        """Shows the browser these words, or sends it on to `location`."""
        if self._server is None:
            return
        self._server.close()
        for browser in self._browsers:
            browser.write(_response("303 See Other" if location else "200 OK", title, text, location))
        for connection in list(self._connections):
            connection.close()
            with suppress(OSError):
                await connection.wait_closed()

    def _settle(self, address: str) -> None:
        if not self._answer.done():
            self._answer.set_result(address)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(writer)
        with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_SECS)
            _method, target, _rest = head.decode("latin-1").split(" ", 2)
            if self.offer(f"http://127.0.0.1:{self.port}{target}"):
                self._browsers.append(writer)
                return
            text = "It may be from an earlier attempt, and was not used. Close this tab, and sign in again."
            writer.write(_response("400 Bad Request", "This is not the answer that Crux is waiting for", text))
        self._connections.discard(writer)
        writer.close()
