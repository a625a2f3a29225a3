"""Serves a request that offers to switch protocols as plain HTTP/1.1, as RFC 9110 section 7.8 allows.

Java's own HTTP client offers `Upgrade: h2c` by default. httptools takes all that follows the headers of such a request
for the other protocol, so the body would be lost.
"""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Http11Protocol(HttpToolsProtocol):
    """Skips a request that has an `Upgrade` header. Its parser then reads the request again, without that header."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = _UpgradeIgnoringParser(self)

    def asks_for_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def on_headers_complete(self) -> None:
        if not self.asks_for_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.asks_for_upgrade():
            super().on_message_complete()


class _UpgradeIgnoringParser(httptools.HttpRequestParser):
    def __init__(self, protocol: Http11Protocol) -> None:
        super().__init__(protocol)
        # Uvicorn sets this on its own parser, so that a request is answered even if more follows `Connection: close`.
        self.set_dangerous_leniencies(lenient_data_after_close=True)
        self._protocol = protocol

    def feed_data(self, data: bytes | bytearray | memoryview) -> None:  # type: ignore[override]
        protocol = self._protocol
        while True:
            try:
                httptools.HttpRequestParser.feed_data(protocol.parser, data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if not protocol.asks_for_upgrade():
                    raise httptools.HttpParserError("CONNECT is not served") from None
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                protocol.parser = _UpgradeIgnoringParser(protocol)

    def _head_without_upgrade(self) -> bytes:
        protocol = self._protocol
        version = protocol.parser.get_http_version().encode()
        request_line = b"%s %s HTTP/%s" % (protocol.parser.get_method(), protocol.url, version)
        headers = [name + b": " + value for name, value in protocol.headers if name != b"upgrade"]
        return b"\r\n".join([request_line, *headers, b"", b""])
