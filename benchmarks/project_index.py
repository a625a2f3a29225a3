"""Times the indexing of a 5,000-file project. Run: python -m benchmarks.project_index"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from crux_local.project.index import ProjectIndex

FILES = 5_000
SERVERS = 50
SCRIPT = "export function step{n}(items: Item[], context: Context) {{\n  return items.map((x) => x.size + {n});\n}}\n"
PYTHON = "def step{n}(items, context):\n    return [x.size + {n} for x in items]\n\n\n"


def source(number: int, declares: bool) -> tuple[str, str]:
    """One file in five is Python. Each has 30 small functions."""
    server, python = number % SERVERS, number % 5 == 0
    text = "".join((PYTHON if python else SCRIPT).format(n=n) for n in range(30))
    if declares and python:
        text += "from crux_local.runtime import prompt\nfrom servers import shared\n"
        text += f"it = prompt(id='p{number}', use=[shared])\n"
    elif declares:
        text += f'import {{ prompt }} from "@use-crux/core";\nimport {{ s{server} }} from "../../servers";\n'
        text += f'export const it = prompt({{ id: "p{number}", use: [s{server}] }});\n'
    return f"src/part{number // 20}/file{number}.{'py' if python else 'ts'}", text


def make_project(root: Path, every: int) -> None:
    files = dict(source(number, number % every == 0) for number in range(FILES))
    files[".gitignore"] = "".join(f"*.kind{n}\nbuild{n}/\n" for n in range(50))
    files["servers.py"] = "from crux_local.runtime import *\nshared = mcp_source(id='shared', transport=connect)"
    files["servers.ts"] = 'import { mcp, stdio } from "@use-crux/mcp";\n' + "".join(
        f'export const s{n} = mcp({{ id: "s{n}", transport: stdio({{ command: "node" }}) }});\n' for n in range(SERVERS)
    )
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def timed_refresh(index: ProjectIndex) -> float:
    started = time.perf_counter()
    index.refresh()
    return time.perf_counter() - started


def measure() -> Iterator[tuple[str, str, str]]:
    """Medians of three."""
    for every in (11, 1):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            make_project(root, every)
            first, again = [], []
            for attempt in range(3):
                index = ProjectIndex(root)
                first.append(timed_refresh(index))
                (root / "src/part0/file1.ts").write_text(source(FILES + 1, True)[1] + "\n" * attempt)
                again.append(timed_refresh(index))
        resolved = sum(bool(prompt.uses) for prompt in index.snapshot.prompts)
        measured = f"{statistics.median(first):.2f} s; {statistics.median(again):.2f} s after an edit"
        yield f"Index 5,000 files, {resolved:,} with a prompt", measured, "under 3 s"


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
