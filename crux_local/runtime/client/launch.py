"""Finds a server's program, diagnoses why it would not start or has stopped, and keeps the end of its stderr."""

import errno
import os
import re
import shutil
import signal
from collections.abc import Collection
from pathlib import Path

from crux_local.privacy.secrets import MASK, scrub
from crux_local.runs import advice
from crux_local.runtime.failure import Failure
from crux_local.runtime.transports import Stdio

_KEPT_BYTES = 16 * 1024
_SHOWN_LINES = 12
_WORD = re.compile(r"[\w+=.~-]+")
_SHORTEST_TOKEN = 16
_SHORTEST_PIECE = 6
# A flag, a package or a path. Anything else on a command line may be a secret.
_PLAIN_WORD = re.compile(r"--?[a-z][a-z-]*|[a-z]{1,12}|@?[a-z.~]*(?:[/.@-][a-z]{1,16})+")
_VARIABLE_NAME = re.compile(r"\b[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+\b")
_MOST_NAMED = 5
_SHOWN_BY_DISCOVER = "`crux discover` shows it"
# Shells and Docker give these codes, as do the launchers that run a server through one. Those above 128 are signals.
_EXIT_CODES = {
    125: ("Docker could not start its container", "Check that Docker is running, and the image's name."),
    126: ("a program that it runs is not executable", "Run `chmod +x` on that program."),
    127: ("a program that it runs was not found", "Install that program, or add its folder to PATH."),
    132: ("it was built for another processor (SIGILL)", "Install the build for this machine."),
    134: ("it aborted (SIGABRT), as Node.js does when its heap is full", "Check its memory limit."),
    137: ("it was killed (SIGKILL), often for lack of memory", "Check its memory limit, or its container's."),
    139: ("it crashed (SIGSEGV)", "Reinstall it, so that its native modules fit this machine."),
    143: ("something told it to stop (SIGTERM)", "Look for what stopped it or its container."),
}


def find_program(transport: Stdio, name: str, search_path: str) -> Path:
    """Raises `Failure`. `name` is the command in a form that is safe to show."""
    # Unlike `Path.is_dir`, this function never raises.
    if transport.cwd is not None and not os.path.isdir(transport.cwd):  # noqa: PTH112
        fix = "Create the folder, or correct cwd. In a config file it is relative to the project."
        failure = Failure("cwd_not_found", "its working directory does not exist", fix, errno="ENOENT")
        failure.as_configured = f"cwd: {transport.cwd}"
        raise failure
    command = transport.command
    cwd = Path(transport.cwd or ".").absolute()
    if os.sep in command:
        if os.access(cwd / command, os.F_OK):
            return cwd / command
        fix = "Correct the path in command. A relative path starts from the server's working directory."
        raise _command_not_found(command, name, fix, as_configured=f"command: {cwd / command}")
    folders = search_path.split(os.pathsep)
    absolute_folders = os.pathsep.join(str(cwd / folder) for folder in folders)
    # A file that is not executable is found too, so that the failure to start it can say so.
    for mode in (os.X_OK, os.F_OK):
        found = shutil.which(command, mode, absolute_folders)
        if found:
            return Path(found)
    searched = "the PATH in its env" if "PATH" in transport.env else ", ".join(dict.fromkeys(folders))
    fix = f"{advice.COMMAND_NOT_FOUND.fix} `which {name}` prints the path. Searched {searched}."
    raise _command_not_found(command, name, fix)


def _command_not_found(command: str, name: str, fix: str, as_configured: str = "") -> Failure:
    """`fix` is used unless white space in the command is the likelier mistake."""
    summary = f'the command "{name}" was not found'
    if command != command.strip():
        summary = f'the command "{name}" has white space around it'
        fix = "Remove the white space around it in command."
    elif " " in command:
        summary = f'no program is named "{name} …", with the spaces and all that follows them in command'
        fix = "There is no shell, so put only the program in command and each argument in args."
        program, *arguments = command.split()
        words = [word if _PLAIN_WORD.fullmatch(word) else MASK for word in arguments]
        as_configured = " ".join(["command:", name if "=" in program else program, *words])
    failure = Failure("command_not_found", summary, fix, errno="ENOENT")
    failure.as_configured = as_configured
    return failure


def launch_failure(error: OSError, program: Path, name: str) -> Failure:
    """For a program that exists and could not be started."""
    code = errno.errorcode.get(error.errno or 0, "unknown")
    if code == "ENOENT":  # The file is there, so what is missing is its interpreter.
        return _interpreter_not_found(program, name)
    if code == "EACCES" and program.is_dir():
        summary = f'"{name}" is a folder'
        fix = "Name the program inside it in command."
    elif code == "EACCES":
        summary = f'"{name}" is not executable'
        fix = advice.NOT_EXECUTABLE.fix
    elif code == "ENOEXEC":
        summary = f'"{name}" is not a program that this machine can run'
        fix = "Give it a #! line, or put its interpreter in command and the file in args."
    else:
        summary = f'"{name}" could not be started ({os.strerror(error.errno or 0).lower()})'
        fix = "Check that it starts from a terminal, and this machine's limits on processes and open files."
    return Failure("not_executable", summary, fix, errno=code)


def _interpreter_not_found(program: Path, name: str) -> Failure:
    with program.open("rb") as file:
        first_line = file.readline(256).decode(errors="replace")
    if first_line.startswith("#!") and first_line.endswith("\r\n"):
        summary = f'the #! line of "{name}" ends in a Windows line ending'
        return Failure("not_executable", summary, "Save the script with LF line endings.", errno="ENOENT")
    words = first_line[2:].split() if first_line.startswith("#!") else []
    interpreter = f"its interpreter {scrub(words[0])}" if words else "its interpreter"
    fix = "Correct its #! line, or reinstall it. A moved or deleted virtual environment does this."
    return Failure("not_executable", f'"{name}" exists, but {interpreter} does not', fix, errno="ENOENT")


def stderr_advice(shown_by: str = _SHOWN_BY_DISCOVER) -> str:
    return f"Its stderr usually says why: {shown_by}, and capturing errors keeps it."


def exit_failure(status: int | None, stderr_shown_by: str = _SHOWN_BY_DISCOVER) -> Failure:
    """`status` is negative for a signal, and None for a process that has closed its stdout but still runs."""
    fix = stderr_advice(stderr_shown_by)
    if status is None:
        return Failure("process_exited", "the process closed its stdout", fix)
    if status < 0:
        name = next((each.name for each in signal.Signals if each == -status), str(-status))
        return Failure("process_exited", f"the process was ended by {name}", fix, signal=name)
    summary = f"the process exited with code {status}"
    if status == 0:
        fix = "Check that the command starts an MCP server on stdio; some need an argument for that."
    elif status in _EXIT_CODES:
        meaning, first_step = _EXIT_CODES[status]
        summary = f"{summary}, which usually means that {meaning}"
        fix = f"{first_step} {fix}"
    return Failure("process_exited", summary, fix, exit_code=status)


def environment_advice(transport: Stdio, stderr: str) -> str:
    """A sentence to add to the fix for an exit, if the child was not given variables that are set here."""
    withheld = os.environ.keys() - transport.environment().keys()
    named = [name for name in dict.fromkeys(_VARIABLE_NAME.findall(stderr)) if name in withheld][:_MOST_NAMED]
    if named:
        return f" It mentions {', '.join(named)}, which your environment has and it was not given. Add that to its env."
    if transport.inherited is None:
        return " Of your environment it gets only the basics, and proxy and certificate settings; add the rest to env."
    if any(not name.startswith("CRUX_") for name in withheld):
        return " As in its own client, it gets only part of your environment; add what it needs to env."
    return ""


def stdout_noise(sample: str) -> Failure:
    summary = "it printed text that is not an MCP message to stdout"
    fix = "The text was skipped, but stricter clients break on it. Have the server log to stderr."
    return Failure("stdout_noise", summary, fix, detail=sample)


class StderrTail:
    """The last of what a child wrote to stderr."""

    def __init__(self, *, was_cut: bool = False) -> None:
        self._kept = bytearray()
        self._was_cut = was_cut

    def add(self, data: bytes) -> None:
        self._kept += data
        self._was_cut |= len(self._kept) > _KEPT_BYTES
        del self._kept[:-_KEPT_BYTES]

    def scrubbed(self, private_values: Collection[str]) -> str:
        text = self._kept.decode(errors="replace")
        # The first line may begin with half a secret, which would not be recognised.
        if self._was_cut:
            text = text.partition("\n")[2]
        text = _mask_pieces(scrub(text, private_values), private_values)
        return "\n".join([line[:400].rstrip() for line in text.splitlines() if line.strip()][-_SHOWN_LINES:])


def _mask_pieces(text: str, private_values: Collection[str]) -> str:
    """Loggers wrap and shorten long lines, as the Python SDK's does, which leaves a token in pieces."""
    words = {word for value in private_values for word in _WORD.findall(value)}
    tokens = [word for word in words if len(word) >= _SHORTEST_TOKEN and re.search(r"\d|[a-z][A-Z]", word)]
    pieces = {piece for token in tokens for piece in _split_into_pieces(token)}
    return _WORD.sub(lambda word: word[0] if pieces.isdisjoint(_split_into_pieces(word[0])) else MASK, text)


def _split_into_pieces(word: str) -> list[str]:
    return [word[start : start + _SHORTEST_PIECE] for start in range(len(word) - _SHORTEST_PIECE + 1)]
