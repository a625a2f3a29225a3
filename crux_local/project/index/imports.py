"""Which of the project's files an import means."""

import posixpath
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

SCRIPT_SUFFIXES = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs")
_MOST_EXTENDS = 8


def _join(*pieces: str) -> str:
    return posixpath.normpath(posixpath.join(*pieces))


def _folders_above(file: str) -> Iterator[str]:
    while file:
        file = posixpath.dirname(file)
        yield file


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _strings(value: Any) -> Iterator[str]:
    """Every string in a setting, which may be one, a list, or conditions as in `exports`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _mapped(specifier: str, patterns: dict[str, Any]) -> Iterator[str]:
    """The targets of a specifier in a table such as `paths`, the most specific pattern first."""
    for pattern in sorted(patterns, key=lambda each: ("*" in each, -each.find("*"))):
        head, star, tail = pattern.partition("*")
        if specifier.startswith(head) and specifier.endswith(tail) if star else specifier == pattern:
            middle = specifier[len(head) : len(specifier) - len(tail)]
            yield from (target.replace("*", middle) for target in _strings(patterns[pattern]))


class ImportResolver:
    def __init__(self, files: Collection[str], settings: Callable[[str], Any]) -> None:
        """`settings` gives the content of one of the JSON files."""
        self._files, self._settings = files, settings

    def file(self, specifier: str, importer: str) -> str | None:
        if importer.endswith(".py"):
            candidates = (
                _join(place + ending)
                for place in self._python_places(specifier, importer)
                for ending in ("/__init__.py", ".py")
            )
        else:
            candidates = (each for place in self._script_places(specifier, importer) for each in _spellings(place))
        return next((each for each in candidates if each in self._files), None)

    def _python_places(self, specifier: str, importer: str) -> Iterator[str]:
        path = specifier.lstrip(".").replace(".", "/")
        if level := len(specifier) - len(path):
            yield _join(posixpath.dirname(importer), "../" * (level - 1), path)
            return
        # A folder that is a package is not where absolute imports start, unless nothing else fits.
        for folder in sorted(_folders_above(importer), key=lambda f: _join(f, "__init__.py") in self._files):
            yield from (_join(folder, path), _join(folder, "src", path))

    def _script_places(self, specifier: str, importer: str) -> Iterator[str]:
        if specifier.startswith("."):
            yield _join(posixpath.dirname(importer), specifier)
            return
        for folder in _folders_above(importer):
            for name in ("tsconfig.json", "jsconfig.json"):
                yield from self._aliases(specifier, _join(folder, name))
            own = _table(self._read(_join(folder, "package.json")).get("imports"))
            yield from (_join(folder, target) for target in _mapped(specifier, own))
        name = "/".join(specifier.split("/")[: 2 if specifier.startswith("@") else 1])
        if manifest := self._packages.get(name):
            package, folder, inner = self._read(manifest), posixpath.dirname(manifest), specifier[len(name) + 1 :]
            targets = list(_mapped(f"./{inner}" if inner else ".", _table(package.get("exports"))))
            if not inner and not targets:
                targets = list(_strings([package.get(key) for key in ("exports", "module", "main")]))
            yield from (_join(folder, target) for target in (*targets, f"src/{inner}", inner))

    def _aliases(self, specifier: str, config: str) -> Iterator[str]:
        chain = [config]
        for file in chain:
            for parent in _strings(self._read(file).get("extends")):
                if len(chain) < _MOST_EXTENDS:
                    chain.append(_join(posixpath.dirname(file), parent.removesuffix(".json") + ".json"))
        options = [(posixpath.dirname(file), _table(self._read(file).get("compilerOptions"))) for file in chain]
        bases = [_join(folder, each["baseUrl"]) for folder, each in options if isinstance(each.get("baseUrl"), str)]
        for folder, each in options:
            for target in _mapped(specifier, _table(each.get("paths"))):
                yield _join(bases[0] if bases else folder, target)
        yield from (_join(base, specifier) for base in bases[:1])

    def _read(self, file: str) -> dict[str, Any]:
        return _table(self._settings(file)) if file in self._files else {}

    @cached_property
    def _packages(self) -> dict[str, str]:
        manifests = (file for file in self._files if posixpath.basename(file) == "package.json")
        return {str(self._read(file).get("name")): file for file in manifests}


def _spellings(place: str) -> Iterator[str]:
    # TypeScript imports `./a.js` to mean `a.ts`.
    stem, suffix = posixpath.splitext(place)
    if suffix in SCRIPT_SUFFIXES:
        yield from (stem + suffix.replace("js", "ts"), f"{stem}.tsx", place)
    yield from (place + each for each in SCRIPT_SUFFIXES)
    yield from (_join(place, f"index{each}") for each in SCRIPT_SUFFIXES)
