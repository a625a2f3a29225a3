"""The Setup page: where to send data, and what went wrong with what was sent."""

import json
import sys

from msgspec import Struct
from starlette.datastructures import URL

from crux_local import paths
from crux_local.advised_commands import shell_quoted
from crux_local.guards.sockets import url_of
from crux_local.project.retention import Retention
from crux_local.views.reader import Reader
from crux_local.views.status import Status, status
from crux_local.web.framework_setup import FRAMEWORKS, FrameworkSetup
from crux_local.web.notices import Refusal
from crux_local.web.receiver import TRACES
from crux_local.web.site import Site


class Snippet(Struct):
    id: str
    title: str
    note: str
    code: str


class Setup(Struct):
    endpoints: dict[str, str]
    needs_token: bool
    snippets: list[Snippet]
    frameworks: list[FrameworkSetup]
    refusals: list[Refusal]
    # Requests, by signal.
    not_stored: dict[str, int]
    database: str
    status: Status
    capture: list[str]
    retention: Retention | None
    config: str | None
    # Why the config or the lock cannot be read as it is now.
    problems: list[str]


def _capture_option(site: Site) -> list[str]:
    """What `crux local` was started with. The settings in crux.toml reach every command by themselves."""
    capture = site.settings.capture
    return ["--capture", ",".join(sorted(capture))] if capture else []


def _editor_snippet(site: Site) -> Snippet:
    root = site.project.root
    if site.settings.demo or root is None:
        note = "Run this in your project, restart the editor, and then start Crux Local there, without the demo."
        return Snippet("editor", "An editor or desktop app", note, "crux attach")
    is_default = site.path == root / paths.DATA_FOLDER / paths.DATABASE_NAME
    attach = ["crux", "attach", *([] if is_default else ["--db", str(site.path)]), *_capture_option(site)]
    note = "Run this and restart the editor. It asks before it edits the config of Claude, Cursor, VS Code or Codex."
    return Snippet(
        "editor", "An editor or desktop app", note, f"cd {shell_quoted([str(root)])} && {shell_quoted(attach)}"
    )


def _gateway_snippets(site: Site) -> list[Snippet]:
    """Only for the servers of a crux.toml. Given a client's config, the gateway would find its own entry there."""
    config = site.project.config
    if site.settings.demo or config is None or not (config.tables and config.servers):
        return []
    # A desktop app has neither our PATH nor our working folder.
    args = ["-m", "crux_local", "gateway", "--config", str(config.path), "--db", str(site.path), *_capture_option(site)]
    entry = {"mcpServers": {"crux": {"command": sys.executable, "args": "ARGS"}}}
    note = "To filter or approve an editor's calls to this project's servers, put this in its config in their place."
    return [Snippet("gateway", "The gateway", note, json.dumps(entry, indent=2).replace('"ARGS"', json.dumps(args)))]


def _discover_commands(site: Site) -> str:
    """Only commands that work in this project as it is."""
    commands = ["crux discover"] if site.project.servers else []
    commands += [f"crux discover --config {shell_quoted([str(path)])}" for path in site.project.other_configs()[:3]]
    commands.append("crux discover --id time -- uvx mcp-server-time")
    return "\n".join(site.commands.complete(command) for command in commands)


def _snippets(site: Site, base: str) -> list[Snippet]:
    has_token = site.settings.access.token is not None
    # The variables for traces alone override the general ones, and would send the spans elsewhere.
    variables = ["unset OTEL_EXPORTER_OTLP_TRACES_ENDPOINT OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"]
    variables += [f"export OTEL_EXPORTER_OTLP_ENDPOINT={base}", "export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"]
    variables += ['export OTEL_EXPORTER_OTLP_HEADERS="authorization=Bearer%20$CRUX_TOKEN"'] * has_token
    server_url = f"`{base}/t/${{process.env.CRUX_TOKEN}}`" if has_token else f"'{base}'"
    token = ', token=os.environ["CRUX_TOKEN"]' * has_token
    return [
        _editor_snippet(site),
        Snippet(
            "discover", "Check a server now",
            "Connects, lists the tools and explains any failure. It reads Claude, Cursor, VS Code and Codex files too.",
            _discover_commands(site),
        ),
        Snippet(
            "otel", "Any OpenTelemetry app",
            "For agent frameworks, the official MCP SDK, FastMCP, Logfire and Traceloop.",
            "\n".join(variables),
        ),
        Snippet(
            "typescript", "Crux for TypeScript", "Sends runs, and the schemas that the Catalog shows.",
            f"import {{ config }} from '@use-crux/core'\n\nconfig({{ devtools: {{ serverUrl: {server_url} }} }})",
        ),
        Snippet(
            "python", "The Python runtime", "For an app that has no OpenTelemetry of its own.",
            f'from crux_local.runtime import export_to_crux_local\n\nexport_to_crux_local("{base}"{token})',
        ),
        *_gateway_snippets(site),
    ]  # fmt: skip


def setup(reader: Reader, site: Site, url: URL) -> Setup:
    base, host, settings = f"http://{url.netloc}", url.hostname or "localhost", site.settings
    endpoints = {"OTLP/HTTP": base + TRACES}
    if settings.otlp_port not in (0, url.port):
        endpoints["OTLP/HTTP, default port"] = url_of(host, settings.otlp_port) + TRACES
    if settings.grpc_port:
        endpoints["OTLP/gRPC"] = url_of(host, settings.grpc_port)
    endpoints["Crux devtools"] = base
    project = site.project
    return Setup(
        endpoints=endpoints,
        needs_token=settings.access.token is not None,
        snippets=_snippets(site, base),
        frameworks=FRAMEWORKS,
        refusals=site.notices.refusals(),
        not_stored=dict(site.notices.not_stored),
        database=str(site.path),
        status=status(reader),
        capture=sorted(site.pipeline.privacy.capture),
        retention=project.retention,
        config=str(project.config_path) if project.config_path else None,
        problems=[problem for problem in (project.config_problem, project.lock_problem) if problem],
    )
