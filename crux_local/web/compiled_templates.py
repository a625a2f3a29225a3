"""Keeps compiled templates between starts, since compiling them takes longer than the rest of a first page."""

from contextlib import suppress
from pathlib import Path

from jinja2 import FileSystemBytecodeCache
from jinja2.bccache import Bucket

from crux_local import paths


class CompiledTemplates(FileSystemBytecodeCache):
    """They are kept in the user's state folder. Where that cannot be used, they are compiled at each start."""

    def __init__(self, settings: Path) -> None:
        """`settings` is the file that sets up the environment, on which the compiled code also depends."""
        super().__init__(directory="", pattern="%s")
        self._settings = settings

    def get_source_checksum(self, source: str) -> str:
        return super().get_source_checksum(source + self._settings.read_text("utf-8"))

    def _find_folder(self) -> None:
        folder = paths.state_folder() / "templates"
        folder.mkdir(exist_ok=True)
        self.directory = str(folder)

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, EOFError):
            self._find_folder()
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            self._find_folder()
            super().dump_bytecode(bucket)
