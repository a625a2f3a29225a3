"""Finds which of the project's files an import refers to, as Python, Node and TypeScript would.

Paths are relative to the project's root, with forward slashes.
"""

import posixpath
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

SCRIPT_SUFFIXES = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs")
_MOST_EXTENDED_CONFIGS = 8


class ImportResolver:
    def __init__(self, files: Collection[str], read_json: Callable[[str], Any]) -> None:
        self._files = files
        self._read_json = read_json
        # The answer is the same for all files of one language in one folder.
        self._found: dict[tuple[str, str, bool], str | None] = {}

    def find_file(self, specifier: str, importer: str) -> str | None:
        folder = posixpath.dirname(importer)
        is_python = importer.endswith(".py")
        key = (specifier, folder, is_python)
        if key not in self._found:
            list_candidates = self._list_python_files if is_python else self._list_script_files
            self._found[key] = next((file for file in list_candidates(specifier, folder) if file in self._files), None)
        return self._found[key]

    def _list_python_files(self, specifier: str, folder: str) -> Iterator[str]:
        for path in self._list_python_paths(specifier, folder):
            yield _join(f"{path}/__init__.py")
            yield _join(f"{path}.py")

    def _list_python_paths(self, specifier: str, folder: str) -> Iterator[str]:
        path = specifier.lstrip(".").replace(".", "/")
        leading_dots = len(specifier) - len(path)
        if leading_dots:
            yield _join(folder, "../" * (leading_dots - 1), path)
            return
        # Absolute imports do not start from a folder that is a package, so those are tried last.
        for start in sorted(_list_upwards(folder), key=self._is_python_package):
            yield _join(start, path)
            yield _join(start, "src", path)

    def _is_python_package(self, folder: str) -> bool:
        return _join(folder, "__init__.py") in self._files

    def _list_script_files(self, specifier: str, folder: str) -> Iterator[str]:
        for path in self._list_script_paths(specifier, folder):
            stem, suffix = posixpath.splitext(path)
            if suffix in SCRIPT_SUFFIXES:
                # TypeScript imports `./a.js` to mean `a.ts`.
                yield from (stem + suffix.replace("js", "ts"), f"{stem}.tsx", path)
            yield from (path + suffix for suffix in SCRIPT_SUFFIXES)
            yield from (_join(path, f"index{suffix}") for suffix in SCRIPT_SUFFIXES)

    def _list_script_paths(self, specifier: str, folder: str) -> Iterator[str]:
        if specifier.startswith("."):
            yield _join(folder, specifier)
            return
        for above in _list_upwards(folder):
            for name in ("tsconfig.json", "jsconfig.json"):
                yield from self._list_tsconfig_paths(specifier, _join(above, name))
            subpath_imports = self._read_object(_join(above, "package.json")).get("imports")
            for target in _apply_patterns(specifier, subpath_imports):
                yield _join(above, target)
        yield from self._list_package_paths(specifier)

    def _list_tsconfig_paths(self, specifier: str, config: str) -> Iterator[str]:
        """Where the `paths` and `baseUrl` of this config, and of those that it extends, put the specifier."""
        configs = [config]
        for file in configs:
            for extended in _list_strings(self._read_object(file).get("extends")):
                if len(configs) < _MOST_EXTENDED_CONFIGS:
                    configs.append(_join(posixpath.dirname(file), extended.removesuffix(".json") + ".json"))
        options_by_file = {file: _as_object(self._read_object(file).get("compilerOptions")) for file in configs}

        base = None
        for file, options in options_by_file.items():
            if base is None and isinstance(options.get("baseUrl"), str):
                base = _join(posixpath.dirname(file), options["baseUrl"])
        for file, options in options_by_file.items():
            for target in _apply_patterns(specifier, options.get("paths")):
                yield _join(base or posixpath.dirname(file), target)
        if base is not None:
            yield _join(base, specifier)

    def _list_package_paths(self, specifier: str) -> Iterator[str]:
        """Where the specifier leads if it names another package of the same repository."""
        name_parts = 2 if specifier.startswith("@") else 1
        name = "/".join(specifier.split("/")[:name_parts])
        manifest = self._manifest_by_package.get(name)
        if manifest is None:
            return
        package = self._read_object(manifest)
        subpath = specifier[len(name) + 1 :]
        targets = list(_apply_patterns(f"./{subpath}" if subpath else ".", package.get("exports")))
        if not subpath and not targets:
            targets = list(_list_strings([package.get(key) for key in ("exports", "module", "main")]))
        for target in (*targets, f"src/{subpath}", subpath):
            yield _join(posixpath.dirname(manifest), target)

    def _read_object(self, file: str) -> dict[str, Any]:
        return _as_object(self._read_json(file)) if file in self._files else {}

    @cached_property
    def _manifest_by_package(self) -> dict[str, str]:
        manifests = (file for file in self._files if posixpath.basename(file) == "package.json")
        return {str(self._read_object(file).get("name")): file for file in manifests}


def _join(*parts: str) -> str:
    return posixpath.normpath(posixpath.join(*parts))


def _list_upwards(folder: str) -> Iterator[str]:
    """The folder and each one above it, up to the root, whose path is empty."""
    yield folder
    while folder:
        folder = posixpath.dirname(folder)
        yield folder


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list_strings(setting: Any) -> Iterator[str]:
    """Every string in a setting, which may be a string, a list, or an object of conditions as in `exports`."""
    if isinstance(setting, str):
        yield setting
    elif isinstance(setting, dict):
        yield from _list_strings(list(setting.values()))
    elif isinstance(setting, list):
        for item in setting:
            yield from _list_strings(item)


def _apply_patterns(specifier: str, setting: Any) -> Iterator[str]:
    """The targets that a setting such as `paths` has for the specifier, from the most specific pattern on."""
    targets_by_pattern = _as_object(setting)
    for pattern in sorted(targets_by_pattern, key=lambda pattern: ("*" in pattern, -pattern.find("*"))):
        head, star, tail = pattern.partition("*")
        matches = (specifier.startswith(head) and specifier.endswith(tail)) if star else specifier == pattern
        if matches:
            middle = specifier[len(head) : len(specifier) - len(tail)]
            for target in _list_strings(targets_by_pattern[pattern]):
                yield target.replace("*", middle)
