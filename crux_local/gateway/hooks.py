"""What a hooks file imports, and how the gateway loads one.

from crux_local.gateway.hooks import Block, on

@on("pre_tool_call", pattern="gh_delete_*")
def keep_repositories(call):
    return Block("Nothing is deleted from here.")
"""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from crux_local.errors import CruxError
from crux_local.runtime.patterns import glob
from crux_local.runtime.policy import Block, Rewrite
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import ToolCall

__all__ = ["Block", "Rewrite", "ToolCall", "ToolResult", "on"]

Event = Literal["pre_tool_call", "tool_result"]
F = TypeVar("F", bound=Callable[..., Any])

_PARAMETERS = {"pre_tool_call": ("call",), "tool_result": ("call", "result")}


@dataclass(frozen=True, eq=False)
class Hook:
    event: Event
    pattern: str
    priority: float
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


_registered: list[Hook] = []
# The top-level packages that were being imported when a hook was registered, and those of their modules that are new.
_packages_with_hooks: set[str] = set()
_modules_with_hooks: set[str] = set()


def on(event: Event, *, pattern: str = "*", priority: float = 100) -> Callable[[F], F]:
    """Run a function, sync or async, for calls whose exposed name matches the glob. Lowest priority first.

    `pre_tool_call(call)` may return `Block`, `Rewrite`, or a `ToolResult` to use in place of the call.
    `tool_result(call, result)` may return another `ToolResult`.
    """
    if event not in _PARAMETERS:
        raise CruxError('@on takes an event first: "pre_tool_call" or "tool_result"')
    if not isinstance(pattern, str) or not isinstance(priority, int | float):
        raise CruxError('pattern must be a glob, such as "gh_*", and priority a number')
    glob(pattern)

    def register(function: F) -> F:
        try:
            inspect.signature(function).bind(*_PARAMETERS[event])
        except TypeError:
            raise CruxError(f"a {event} hook takes ({', '.join(_PARAMETERS[event])})") from None
        _registered.append(Hook(event, pattern, priority, function))
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "<module>":
                _packages_with_hooks.add(frame.f_globals.get("__name__", "").partition(".")[0])
        return function

    return register


def load_hooks(path: Path) -> list[Hook]:
    """Runs the file, and gives its hooks in the order in which they apply. Raises `CruxError`."""
    if not path.is_file():
        raise CruxError(f"there is no hooks file at {path}. Correct `hooks` under [gateway].")
    _registered.clear()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It goes last, so that the files beside the hooks shadow no library.
    try:
        with _importing_hooks_afresh():
            runpy.run_path(str(path), run_name="crux_hooks")
    except (Exception, SystemExit) as error:
        raise CruxError(f"cannot load the hooks: {describe_hook_error(str(path), error)}") from None
    if not _registered:
        raise CruxError(f'{path} has no hooks. Mark each with @on("pre_tool_call") or @on("tool_result").')
    return sorted(_registered, key=lambda hook: hook.priority)


@contextmanager
def _importing_hooks_afresh() -> Iterator[None]:
    """`crux local` loads the hooks for each call. A module that Python had kept would not register its hooks again."""
    while _modules_with_hooks:
        sys.modules.pop(_modules_with_hooks.pop(), None)
    loaded_before = set(sys.modules)
    try:
        yield
    finally:
        new_modules = set(sys.modules) - loaded_before
        _modules_with_hooks.update(name for name in new_modules if name.partition(".")[0] in _packages_with_hooks)


def describe_hook_error(file: str, error: BaseException) -> str:
    """Says where in the file an exception arose. Its text is given only for the classes that quote no data."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f"{file}:{lines[-1]}" if lines else file
    if isinstance(error, CruxError):
        return f"{place}: {error}"
    if isinstance(error, ImportError | NameError):
        return f"{place}: {type(error).__name__}: {error}"
    return f"{place}: {type(error).__name__}"
