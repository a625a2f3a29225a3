"""Reads source files into modules, in several processes where there is much to read.

Parsing is most of the index's work, and both parsers hold the GIL, so threads would not help.
"""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from crux_local.errors import CruxError
from crux_local.limits import MIB
from crux_local.project.index import javascript, python
from crux_local.project.index.declarations import TOO_DEEP
from crux_local.project.index.expressions import SourceModule
from crux_local.project.index.walk import LARGEST_FILE
from crux_local.subprocesses import python_command

# A process takes about as long to start as a third of this takes to parse.
_LEAST_BYTES_PER_PROCESS = MIB
_MOST_PROCESSES = 4


def read_bytes(path: Path) -> bytes:
    """Raises `CruxError`, with a clause that follows the file's name."""
    try:
        with path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > LARGEST_FILE:
                raise CruxError(f"is larger than the limit of {LARGEST_FILE // MIB} MiB")
            return file.readall()
    except OSError as error:
        raise CruxError(f"cannot be read: {error.strerror}") from None


def may_declare(root: Path, name: str) -> bool:
    """A quick test, by which most files are never parsed. Raises `CruxError` as `read_bytes` does."""
    source = read_bytes(root / name)
    return python.may_declare(source) if name.endswith(".py") else javascript.may_declare(source)


def read_module(root: Path, name: str, *, with_exports: bool) -> SourceModule:
    read = python.read if name.endswith(".py") else javascript.read
    try:
        return read(name, read_bytes(root / name), with_exports=with_exports)
    except CruxError as error:
        return SourceModule(problem=str(error))
    except (RecursionError, MemoryError):
        return SourceModule(problem=TOO_DEEP)


def read_modules(root: Path, size_by_name: dict[str, int]) -> dict[str, SourceModule]:
    """The module of each file, without its exports."""
    process_count = min(sum(size_by_name.values()) // _LEAST_BYTES_PER_PROCESS, _count_cores(), _MOST_PROCESSES)
    if process_count < 2:
        return _read_here(root, list(size_by_name))

    # Dealing the files out in order of size gives every process about the same amount.
    names = sorted(size_by_name, key=size_by_name.__getitem__)
    shares = [names[first::process_count] for first in range(process_count)]
    modules: dict[str, SourceModule] = {}
    with ThreadPoolExecutor(process_count) as threads:
        for share in threads.map(partial(_read_in_another_process, root), shares):
            modules |= share
    return modules


def _count_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _read_here(root: Path, names: list[str]) -> dict[str, SourceModule]:
    return {name: read_module(root, name, with_exports=False) for name in names}


def _read_in_another_process(root: Path, names: list[str]) -> dict[str, SourceModule]:
    # The processes of `multiprocessing` cannot be kept from importing the project's files.
    command = python_command("crux_local.project.index")
    try:
        finished = subprocess.run(command, input=pickle.dumps((root, names)), capture_output=True, check=True)
        modules: dict[str, SourceModule] = pickle.loads(finished.stdout)
    except (OSError, subprocess.CalledProcessError, pickle.UnpicklingError):
        # The process may not have been allowed to start, or a module may be nested too deeply to pickle.
        return _read_here(root, names)
    return modules


def read_for_parent_process() -> None:
    root, names = pickle.load(sys.stdin.buffer)
    pickle.dump(_read_here(root, names), sys.stdout.buffer)
