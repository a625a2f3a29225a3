"""Finds the folders that are top level in the repository and inside the package in a wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_HOME = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

TEMPLATES = _HOME / "templates"
STATIC = _HOME / "static"
SAMPLE_RUNS = _HOME / "sample_runs"
