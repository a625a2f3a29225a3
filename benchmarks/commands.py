"""Times every command, and the call form, in a small project and in a large one."""

import json
import re
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.drift import DIFF, tools_with_mixed_edits, write_listings
from benchmarks.installation import Installation
from benchmarks.stdio_client import connect, time_to_first_listing
from benchmarks.tables import Row
from benchmarks.tap import tapped
from benchmarks.timing import time_command, time_to_first_page, timed, wait_until_idle
from benchmarks.workloads import search_tools, usual_spans
from tests.support.authorization import authorization_server, consent
from tests.support.servers import Mock
from tests.support.site import CRUX, Site, crux
from tests.support.spans import protobuf

HEADINGS = ("Command", "Small", "Large", "Target")
_TARGET_SECONDS = {"`crux --help`": 0.15, "`crux local`, to the first page": 1, "`crux local --demo`, likewise": 1}
_ARGUMENTS = json.dumps({"query": "overdue invoices", "order": "newest"})


def measure(bench: Bench) -> Iterator[Row]:
    small = _Project(bench.new_project(Installation(servers=4, runs=100)), size=10)
    large = _Project(bench.copy_large_project(), size=bench.scaled(1000, at_least=10))
    with authorization_server() as provider:
        for _ in range(bench.scaled(3)):
            small.time_each_command(provider.url)
        large.time_each_command(provider.url)
    small.time_pruning()
    large.time_pruning()

    _check_that_every_command_has_a_row(small)
    for name in small.seconds:
        target = _TARGET_SECONDS.get(name)
        cells = [_format_seconds(statistics.median(project.seconds[name]), target) for project in (small, large)]
        yield [name, *cells, f"{target:g} s" if target else "–"]


def _format_seconds(seconds: float, target: float | None) -> str:
    return f"**{seconds:.2f} s**" if target and seconds > target else f"{seconds:.2f} s"


def _check_that_every_command_has_a_row(project: "_Project") -> None:
    listed = crux("--help", cwd=project.folder).stdout.partition("Commands:")[2]
    commands = set(re.findall(r"^  (\w+)", listed, re.MULTILINE))
    timed_commands = set(re.findall(r"`crux (\w+)", " ".join(project.seconds)))
    assert commands == timed_commands, commands ^ timed_commands


class _Project:
    """A project with a filled database. `size` is the number of its server's tools, and scales its other inputs."""

    def __init__(self, folder: Path, size: int) -> None:
        self.folder = folder
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._size = size
        self._server = Mock(folder, tools=search_tools(size))
        # A call can be repeated without `--args` only if its arguments were captured.
        (folder / "crux.toml").write_text('[privacy]\ncapture = ["payloads"]\n' + self._server.toml("search"))
        write_listings(folder, search_tools(size), tools_with_mixed_edits(size))
        entry = {"command": self._server.command, "args": self._server.args}
        editor_config = {"mcpServers": {f"server-{n}": entry for n in range(size // 10)}}
        (folder / "editor").mkdir()
        (folder / "editor/.mcp.json").write_text(json.dumps(editor_config, indent=2))

    def time_each_command(self, oauth_server_url: str) -> None:
        self._time_connecting()
        self._time_reading()
        self._time_files()
        self._time_signing_in(oauth_server_url)
        self._time_serving()
        self._time_call_form()

    def time_pruning(self) -> None:
        self._time("`crux prune`, of one day in thirty", "prune", "--older-than", "29d")

    def _time(self, name: str, *arguments: str) -> None:
        self.seconds[name].append(time_command(self.folder, *arguments))

    def _time_connecting(self) -> None:
        self._time("`crux --help`", "--help")
        self._time("`crux discover`", "discover")
        self._time("`crux lock`", "lock")
        self._time("`crux check`", "check")
        self._time("`crux call`", "call", "search", "search_0", f"--args={_ARGUMENTS}")
        [call] = self._read_json("calls", "--server", "search", "--limit", "1")["calls"]
        self._time("`crux call --from`", "call", "--from", call["span_id"])
        self._time("`crux runs ID`", "runs", call["run_id"])

    def _time_reading(self) -> None:
        self._time("`crux runs`", "runs")
        self._time("`crux runs -q`, for a common word", "runs", "-q", "billing")
        self._time("`crux calls`", "calls")
        self._time("`crux calls --summary`", "calls", "--summary")
        self._time("`crux catalog`", "catalog")
        self._time("`crux catalog SERVER`", "catalog", "search")
        self._time("`crux status`", "status")

    def _time_files(self) -> None:
        self._time("`crux diff`", *DIFF)
        (self.folder / "traces.pb").write_bytes(protobuf(usual_spans(5 * self._size)))
        self._time("`crux import`", "import", "traces.pb")
        self._time("`crux export`, of one server's runs", "export", "--server=server-2", "--output=export.json")
        self._time("`crux attach`", "attach", "editor/.mcp.json", "--yes")
        self._time("`crux detach`", "detach", "editor/.mcp.json", "--yes")

    def _time_signing_in(self, url: str) -> None:
        began = time.perf_counter()
        command = [*CRUX, "login", "crm", "--url", url, "--no-open"]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, cwd=self.folder, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as login:
            consent(login.stdout.readline().strip())
            login.wait()
            assert login.returncode == 0, login.stderr.read()
        self.seconds["`crux login`, approved at once"].append(time.perf_counter() - began)
        self._time("`crux logout`", "logout", "crm", "--url", url)

    def _time_serving(self) -> None:
        tap = tapped([self._server.command, *self._server.args])
        self.seconds["`crux tap`, to the first listing"].append(time_to_first_listing(tap, self.folder))
        gateway = [*CRUX, "gateway"]
        self.seconds["`crux gateway`, to the first listing"].append(time_to_first_listing(gateway, self.folder))

        began = time.perf_counter()
        with connect([*CRUX, "mcp"], self.folder) as client:
            result = client.request("tools/call", {"name": "list_runs", "arguments": {}})
            self.seconds["`crux mcp`, to the first list of runs"].append(time.perf_counter() - began)
            assert not result.get("isError"), result

        self.seconds["`crux local`, to the first page"].append(time_to_first_page(self.folder))
        self.seconds["`crux local --demo`, likewise"].append(time_to_first_page(self.folder, "--demo"))

    def _time_call_form(self) -> None:
        with Site(self.folder) as site:
            site.http.headers["authorization"] = f"Bearer {site.startup['token']}"

            def submit() -> None:
                fields = {"server": "search", "tool": "search_0", "arguments": _ARGUMENTS}
                assert "overdue invoices" in site.http.post("/call", data=fields).raise_for_status().text

            site.page("/")
            wait_until_idle(site.process.pid)
            calls_before = len(self._server.received())
            self.seconds["The call form: opening it"].append(timed(site.page, "/call?server=search&tool=search_0"))
            self.seconds["The call form: the first call after a start"].append(timed(submit))
            self.seconds["The call form: a later call"].append(timed(submit))
            assert len(self._server.received()) == calls_before + 2

    def _read_json(self, *arguments: str) -> dict:
        return json.loads(crux(*arguments, "--json", cwd=self.folder, check=True).stdout)
