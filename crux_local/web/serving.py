"""Listens, and serves until told to stop."""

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
from crux_local.guards.sockets import listen, url_of
from crux_local.guards.upgrades import Http11Protocol
from crux_local.web.app import make_app
from crux_local.web.receiver import wrong_protocol
from crux_local.web.site import Site

CRUX_PORT, OTLP_HTTP_PORT, OTLP_GRPC_PORT = 4400, 4318, 4317


@dataclass
class Ports:
    host: str
    main: list[socket.socket]
    otlp: list[socket.socket] = field(default_factory=list)
    # Held only to keep the port until gRPC has loaded.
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
            with suppress(CruxError):
                ports.grpc = ports.grpc or listen(host, OTLP_GRPC_PORT)
        return ports


def _protocol(site: Site, grpc_url: str | None) -> type[Http11Protocol]:
    class Protocol(Http11Protocol):
        def data_received(self, data: bytes | memoryview) -> None:
            if self.scope is None and (mistake := wrong_protocol(bytes(data[:16]), grpc_url)):
                spoken, refused = mistake
                site.notices.refuse(spoken, refused.status, refused.reason, refused.fix)
                self.send_400_response(f"{refused.reason}. {refused.fix}")
            else:
                super().data_received(data)

    return Protocol


@contextmanager
def _grpc(site: Site, reserved: list[socket.socket]) -> Iterator[None]:
    def start() -> None:
        from crux_local.web.grpc_receiver import GrpcReceiver

        receiver = GrpcReceiver(site.pipeline, site.notices, site.settings.access)
        names = [each.getsockname()[:2] for each in reserved]
        for each in reserved:
            each.close()
        try:
            receiver.start([f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in names])
            running.callback(receiver.stop)
        except CruxError as error:
            site.notices.refuse("gRPC", "failed", str(error), "Choose another port with --otlp-grpc-port.")

    with ExitStack() as running:
        starter = threading.Thread(target=start, name="crux-grpc-start")
        starter.start()
        try:
            yield
        finally:
            starter.join()


def serve(site: Site, ports: Ports, on_ready: Callable[[], object]) -> None:
    grpc_url = url_of(ports.host, port) if (port := site.settings.grpc_port) else None
    config = uvicorn.Config(
        make_app(site), http=_protocol(site, grpc_url), ws="none", log_level="error", access_log=False,
        server_header=False, proxy_headers=False, timeout_keep_alive=120, timeout_graceful_shutdown=3,
    )  # fmt: skip
    # Uvicorn raises the signal again once it has stopped, and by default that would skip our own closing.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    # What has been loaded stays, so the collector need not walk it again after every few spans.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    with _grpc(site, ports.grpc) if ports.grpc else ExitStack(), suppress(KeyboardInterrupt):
        on_ready()
        uvicorn.Server(config).run(ports.main + ports.otlp)
