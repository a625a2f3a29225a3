"""The Starlette app: the receivers, the pages and their JSON twins."""

from pathlib import Path

# These folders are inside the package in a wheel, and beside it in the repository.
_PACKAGE = Path(__file__).parent.parent
_ASSETS = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
TEMPLATES = _ASSETS / "templates"
STATIC = _ASSETS / "static"
SAMPLE_RUNS = _ASSETS / "sample_runs"
