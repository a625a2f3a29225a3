"""Installs the programs that Crux Local is measured beside, each in a virtual environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

_CACHE = Path(__file__).parents[1] / ".benchmarks_cache"
_VERSIONS = {"mlflow": "3.19.0", "fastmcp": "4.2.12"}


def environment_with(package: str) -> Path:
    """The environment named by a variable such as CRUX_BENCHMARK_MLFLOW, or else one that is made on first use."""
    given = os.environ.get(f"CRUX_BENCHMARK_{package.upper()}")
    if given:
        return Path(given).absolute()
    folder = _CACHE / f"{package}-{_VERSIONS[package]}"
    finished = folder / "installed"
    if not finished.exists():
        print(f"Installing {package} in {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", f"{package}=={_VERSIONS[package]}"], check=True)
        finished.touch()
    return folder


def installed_version(package: str) -> str:
    script = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([environment_with(package) / "bin/python", "-c", script], text=True).strip()
