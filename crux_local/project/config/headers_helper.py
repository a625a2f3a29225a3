"""Runs the command that a config names to make a server's headers, such as a short-lived token."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from crux_local.errors import CruxError
from crux_local.privacy.secrets import mask_values
from crux_local.runtime.transports import Http

_TIMEOUT_SECS = 10
_MOST_BYTES = 1024 * 1024
_CREDENTIAL_WORDS = ("TOKEN", "SECRET", "PASSWORD", "KEY", "AUTH", "CUSTOM_HEADERS")


@dataclass(frozen=True, repr=False)
class HeadersHelper:
    # The key under which the config has the command.
    key: str
    # The command is a line for the shell.
    command: str
    folder: Path
    server: str
    # Claude Code keeps the user's credentials from a helper that came with a repository or a plugin.
    hides_credentials: bool = False

    async def add_headers(self, transport: Http, environment: Mapping[str, str]) -> Http:
        """If the command fails, the written headers go alone, as they do in Claude Code."""
        try:
            added = await self._run(self._make_environment(transport.url, environment))
        except CruxError as error:
            caveat = f"Its {self.key} {error}, so it added no headers. Run that command in a terminal to see why."
            return replace(transport, caveats=(*transport.caveats, caveat))
        replaced = {name.lower() for name in added}
        kept = {name: value for name, value in transport.headers.items() if name.lower() not in replaced}
        origins = {**transport.header_origins, **dict.fromkeys(added, f"its {self.key}")}
        return replace(transport, headers=kept | added, header_origins=origins)

    def _make_environment(self, url: str, inherited: Mapping[str, str]) -> dict[str, str]:
        hidden = {name for name in inherited if self.hides_credentials and _is_credential(name)}
        kept = {name: value for name, value in inherited.items() if name not in hidden}
        # A hidden credential may have been substituted into the URL.
        url = mask_values(url, [inherited[name] for name in hidden if len(inherited[name]) >= 8])
        return {**kept, "CLAUDE_CODE_MCP_SERVER_NAME": self.server, "CLAUDE_CODE_MCP_SERVER_URL": url}

    async def _run(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The command's output is a credential, and its errors may quote one, so neither is ever shown."""
        try:
            process = await asyncio.create_subprocess_shell(
                self.command,
                cwd=self.folder,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,
            )
        except (OSError, ValueError):
            raise CruxError("could not be started") from None
        try:
            async with asyncio.timeout(_TIMEOUT_SECS):
                output = await _read_output(process)
                status = await process.wait()
        except BaseException as error:
            await _kill(process)
            if isinstance(error, TimeoutError):
                raise CruxError(f"did not finish within {_TIMEOUT_SECS} s") from None
            raise
        if status != 0:
            raise CruxError(f"exited with code {status}")
        try:
            return msgspec.json.decode(output, type=dict[str, str])
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise CruxError("did not print a JSON object of strings") from None


def _is_credential(name: str) -> bool:
    return any(word in name.upper() for word in _CREDENTIAL_WORDS) and not name.startswith("GIT_CONFIG_KEY_")


async def _read_output(process: asyncio.subprocess.Process) -> bytes:
    assert process.stdout is not None
    try:
        await process.stdout.readexactly(_MOST_BYTES)
    except asyncio.IncompleteReadError as ended:
        return ended.partial
    raise CruxError("printed more than 1 MiB")


async def _kill(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), 1)
