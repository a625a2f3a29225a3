import ast
import re
import shutil
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.site import Site

ROOT = Path(__file__).parents[1]
# Each extra, and the only file that may import its packages.
EXTRAS = {"pydantic-ai": ROOT / "crux_local/runtime/providers/pydantic_ai.py"}
# uvicorn imports uvloop for us, if it is installed.
USED_WITHOUT_AN_IMPORT = {"uvloop"}


def test_a_wheel_serves_the_demo_outside_the_checkout(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    (tmp_path / "installed/crux_local/static/mark.txt").write_text("from the wheel")
    with Site(tmp_path / "elsewhere", "--demo", env={"PYTHONPATH": str(tmp_path / "installed")}) as site:
        assert site.page("/static/mark.txt") == "from the wheel"
        assert "could not connect" in site.page("/")
        assert site.page("/static/vendor/htmx.min.js") and site.page("/static/vendor/htmx.LICENSE")


def test_the_declared_packages_are_those_that_are_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = package_names(project["dependencies"])
    owners = packages_by_module()
    imports = {file: imported_packages(file, owners) for file in (ROOT / "crux_local").rglob("*.py")}

    for extra, file in EXTRAS.items():
        optional = package_names(project["optional-dependencies"][extra])
        assert optional <= imports[file]
        imports[file] -= optional
    assert set().union(*imports.values()) | USED_WITHOUT_AN_IMPORT == required


def package_names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def packages_by_module():
    """This goes by files, because several packages share the names `google` and `opentelemetry`."""
    owners = {}
    for package in distributions():
        name = canonicalize_name(package.name)
        for path in re.findall(r"^([\w/]+)\.(?:py|[\w.-]*so|[\w.-]*pyd),", package.read_text("RECORD") or "", re.M):
            owners[path.removesuffix("/__init__").replace("/", ".")] = name
    return owners


def imported_packages(file, owners):
    packages = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            modules = [each if each in owners else node.module for each in submodules]
        else:
            continue
        for module in modules:
            if module.partition(".")[0] not in {"crux_local", *sys.stdlib_module_names}:
                packages.add(owners.get(module, f"the package of {module}"))
    return packages
