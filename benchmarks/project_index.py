"""Times the Project Index of a large project: through `crux catalog`, and after an edit while `crux local` runs."""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.tables import Row, seconds_row
from benchmarks.timing import median_of, time_command, wait_until_idle
from tests.support.servers import wait_until
from tests.support.site import Site

_SERVERS = 50
_TYPESCRIPT_FUNCTION = """export function step{n}(items: Item[], context: Context) {{
  return items.map((x) => x.size + {n});
}}
"""
_TYPESCRIPT_PROMPT = """import {{ prompt }} from "@use-crux/core";
import {{ s{server} }} from "../../servers";
export const it = prompt({{ id: "{id}", use: [s{server}] }});
"""
_PYTHON_FUNCTION = """def step{n}(items, context):
    return [x.size + {n} for x in items]


"""
_PYTHON_PROMPT = """from crux_local.runtime import prompt
from servers import shared
it = prompt(id="{id}", use=[shared])
"""


def measure(bench: Bench) -> Iterator[Row]:
    files = bench.scaled(5000, at_least=20)
    start = _time_first_index(bench, bench.new_folder())
    for every in (11, 1):
        folder = bench.new_folder()
        prompts = _write_project(folder, files, prompt_in_every=every)
        seconds = _time_first_index(bench, folder) - start
        yield seconds_row(f"{files:,} files, {prompts:,} with a prompt", seconds, target=3)

    with Site(folder) as site:
        wait_until(lambda: len(site.api("/catalog")["relations"]) == prompts, 120)
        seconds = median_of(bench.scaled(3), lambda: _time_edit(site))
    yield seconds_row("From saving one of those files until the Catalog shows it", seconds)


def _time_first_index(bench: Bench, folder: Path) -> float:
    def with_nothing_stored() -> float:
        shutil.rmtree(folder / ".crux", ignore_errors=True)
        return time_command(folder, "catalog", "--json")

    return median_of(bench.scaled(3), with_nothing_stored)


def _time_edit(site: Site) -> float:
    wait_until_idle(site.process.pid)
    id = f"edited-{time.time_ns()}"
    began = time.perf_counter()
    (site.folder / "src/part0/file1.ts").write_text(_TYPESCRIPT_PROMPT.format(id=id, server=0))
    wait_until(lambda: json.dumps(id) in site.page("/api/catalog"), 60)
    return time.perf_counter() - began


def _write_project(root: Path, file_count: int, prompt_in_every: int) -> int:
    """One file in five is Python, and each has 30 small functions. Returns the number of prompts."""
    files = {
        ".gitignore": "".join(f"*.kind{n}\nbuild{n}/\n" for n in range(50)),
        "servers.py": "from crux_local.runtime import *\nshared = mcp_source(id='shared', transport=connect)",
        "servers.ts": 'import { mcp, stdio } from "@use-crux/mcp";\n',
    }
    for n in range(_SERVERS):
        files["servers.ts"] += f'export const s{n} = mcp({{ id: "s{n}", transport: stdio({{ command: "node" }}) }});\n'

    with_prompt = range(0, file_count, prompt_in_every)
    for number in range(file_count):
        is_python = number % 5 == 0
        function = _PYTHON_FUNCTION if is_python else _TYPESCRIPT_FUNCTION
        text = "".join(function.format(n=n) for n in range(30))
        if number in with_prompt:
            prompt = _PYTHON_PROMPT if is_python else _TYPESCRIPT_PROMPT
            text += prompt.format(id=f"p{number}", server=number % _SERVERS)
        files[f"src/part{number // 20}/file{number}.{'py' if is_python else 'ts'}"] = text

    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return len(with_prompt)
