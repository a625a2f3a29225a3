"""`crux local`."""

import json
import threading
import webbrowser
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from crux_local import paths
from crux_local.advised_commands import shell_quoted
from crux_local.cli import options
from crux_local.errors import CruxError
from crux_local.guards.access import Access
from crux_local.guards.sockets import DEFAULT_HOST, format_url, listening_port
from crux_local.ingest.pipeline import Pipeline
from crux_local.privacy.escaping import one_line
from crux_local.privacy.settings import Capture
from crux_local.units import parse_duration
from crux_local.views.project import Project
from crux_local.web.demo import DEMO_LOCK, load_demo
from crux_local.web.notices import Notice, Notices
from crux_local.web.serving import Ports, serve
from crux_local.web.site import Site, SiteSettings

_PORT = click.IntRange(0, 65535)


@click.command("local")
@click.option("--port", type=_PORT, help="Default: 4400, and also 4318 (OTLP/HTTP) and 4317 (gRPC) when free.")
@click.option("--otlp-grpc-port", "grpc_port", type=_PORT, help="Take OTLP/gRPC on this port.")
@click.option("--host", default=DEFAULT_HOST, help="Any but loopback requires a token: CRUX_TOKEN, or a new one.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Also answer to this name, with a token.")
@click.option("--allow-origin", "origins", multiple=True, metavar="ORIGIN", help="Let this browser origin send data.")
@click.option("--no-open", is_flag=True, help="Do not open the browser.")
@click.option("--demo", is_flag=True, help="Show sample runs, in a throwaway database.")
@click.option("--watch", metavar="5m", help="Discover the configured servers again and again, this often.")
@options.config
@options.db
@options.capture
@options.as_json
def command(
    port: int | None,
    grpc_port: int | None,
    host: str,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    no_open: bool,
    demo: bool,
    watch: str | None,
    config: Path | None,
    db: Path | None,
    capture: Capture,
    as_json: bool,
) -> None:
    """Receive spans, and show runs and the Catalog in a browser."""
    if demo and db:
        raise click.UsageError("--demo uses a throwaway database, so it cannot be given --db.")
    project = Project.from_lock(DEMO_LOCK) if demo and config is None else Project.load(config)
    privacy = project.privacy.also_capturing(capture)
    watch_interval = parse_duration(watch) if watch else None
    if watch_interval and not project.servers:
        found = "".join(f"\n  --config {shell_quoted([str(path)])}" for path in project.other_configs())
        raise CruxError(f"--watch needs servers: describe them in {paths.CONFIG_NAME}, or pass --config{found}")
    access = Access.for_host(host, hosts=hosts, origins=origins)
    ports = Ports.open(host, port, grpc_port)
    settings = SiteSettings(
        access=access,
        otlp_port=listening_port(ports.otlp),
        grpc_port=listening_port(ports.grpc),
        demo=demo,
        watch=watch_interval,
        capture=capture,
    )
    base = format_url(host, listening_port(ports.main))
    link = f"{base}/?token={access.launch_token}"

    def on_ready() -> None:
        _print_greeting(site, host=host, base=base, link=link, as_json=as_json)
        if not no_open:
            # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()

    with ExitStack() as stack:
        if demo:
            db = Path(stack.enter_context(TemporaryDirectory(prefix="crux-demo-"))) / "demo.db"
        pipeline = stack.enter_context(closing(Pipeline(paths.database_path(db, config), privacy)))
        if demo:
            load_demo(pipeline)
        site = stack.enter_context(closing(Site(pipeline, project, settings, Notices(_print_notice))))
        serve(site, ports, on_ready)


def _print_greeting(site: Site, *, host: str, base: str, link: str, as_json: bool) -> None:
    settings = site.settings
    http = [base]
    if settings.otlp_port:
        http.append(format_url(host, settings.otlp_port))
    grpc = format_url(host, settings.grpc_port) if settings.grpc_port else None
    if as_json:
        greeting = {
            "url": link if settings.access.always_needs_token else base,
            "link": link,
            "token": settings.access.launch_token,
            "otlp_http": http,
            "otlp_grpc": grpc,
            "database": str(site.path),
        }
        click.echo(json.dumps(greeting))
        return
    lines = {
        "OTLP/HTTP": " and ".join(http),
        "OTLP/gRPC": grpc,
        "Data": "sample runs, thrown away on exit" if settings.demo else site.path,
        "Capturing": ", ".join(sorted(site.pipeline.privacy.capture)),
        "Token": settings.access.token,
    }
    click.echo(f"Crux Local is at {click.style(link, bold=True)}")
    for label, value in lines.items():
        if value:
            click.echo(f"  {label:<10} {one_line(str(value))}")
    click.echo("Press Ctrl-C to stop.")


def _print_notice(notice: Notice) -> None:
    click.echo(one_line(f"{notice.request} ({notice.answer}): {notice.reason}. {notice.fix}"), err=True)
