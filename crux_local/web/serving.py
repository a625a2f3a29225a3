"""Opens the ports of `crux local`, and serves on them until it is told to stop."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import uvicorn

from crux_local.errors import CruxError
from crux_local.guards.sockets import format_url, listen
from crux_local.guards.upgrades import Http11Protocol
from crux_local.web.app import make_app
from crux_local.web.receiver import wrong_protocol
from crux_local.web.site import Site

CRUX_PORT = 4400
OTLP_HTTP_PORT = 4318
OTLP_GRPC_PORT = 4317


@dataclass
class Ports:
    host: str
    main: list[socket.socket]
    otlp: list[socket.socket] = field(default_factory=list)
    # gRPC opens its own sockets. These only hold the port until gRPC has loaded.
    grpc: list[socket.socket] = field(default_factory=list)

    @classmethod
    def open(cls, host: str, port: int | None, grpc_port: int | None) -> "Ports":
        """A port that was asked for must be free. OpenTelemetry's own are taken only if they are."""
        ports = cls(host, listen(host, CRUX_PORT if port is None else port))
        if grpc_port is not None:
            ports.grpc = listen(host, grpc_port, "--otlp-grpc-port")
        if port is None:
            with suppress(CruxError):
                ports.otlp = listen(host, OTLP_HTTP_PORT)
        if port is None and grpc_port is None:
            with suppress(CruxError):
                ports.grpc = listen(host, OTLP_GRPC_PORT)
        return ports


def serve(site: Site, ports: Ports, on_ready: Callable[[], object]) -> None:
    grpc_port = site.settings.grpc_port
    config = uvicorn.Config(
        make_app(site),
        http=_make_protocol(site, grpc_url=format_url(ports.host, grpc_port) if grpc_port else None),
        ws="none",
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=3,
    )
    # Uvicorn raises the signal again once it has stopped, and by default that would skip our own closing.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Closing the terminal stops the app in the same way, unless it was started with nohup.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    # What has been loaded stays, so the collector need not walk it again after every few spans.
    gc.freeze()
    with _serving_grpc(site, ports.grpc), suppress(KeyboardInterrupt):
        on_ready()
        uvicorn.Server(config).run(ports.main + ports.otlp)


def _make_protocol(site: Site, grpc_url: str | None) -> type[Http11Protocol]:
    """An HTTP protocol that records a notice when gRPC or TLS is sent to it, since the sender cannot read our reply."""

    class NotingProtocol(Http11Protocol):
        def data_received(self, data: bytes | memoryview) -> None:
            mistake = wrong_protocol(bytes(data[:16]), grpc_url) if self.scope is None else None
            if mistake is None:
                super().data_received(data)
                return
            protocol, refused = mistake
            site.notices.refuse(protocol, refused.status, refused.reason, refused.fix)
            self.send_400_response(f"{refused.reason}. {refused.fix}")

    return NotingProtocol


@contextmanager
def _serving_grpc(site: Site, reserved: list[socket.socket]) -> Iterator[None]:
    """gRPC is slow to import, so it starts on a thread of its own while HTTP already serves."""
    if not reserved:
        yield
        return

    def start() -> None:
        from crux_local.web.grpc_receiver import GrpcReceiver

        receiver = GrpcReceiver(site.pipeline, site.notices, site.settings.access)
        addresses = []
        for held in reserved:
            host, port = held.getsockname()[:2]
            addresses.append(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
            held.close()
        try:
            receiver.start(addresses)
            cleanup.callback(receiver.stop)
        except CruxError as error:
            site.notices.refuse("gRPC", "failed", str(error), "Choose another port with --otlp-grpc-port.")

    with ExitStack() as cleanup:
        starter = threading.Thread(target=start, name="crux-grpc-start")
        starter.start()
        try:
            yield
        finally:
            starter.join()
