"""Where things live on disk: the project's data folder, and the user's own state."""

import os
import secrets
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

CONFIG_NAME = "crux.toml"
DATA_FOLDER = ".crux"
DATABASE_NAME = "local.db"


def absolute_path(path: Path) -> Path:
    """The path without any `..`. Links after the last `..` stay, because a client knows its file by the link's name."""
    path = path.absolute()
    for folder in path.parents:
        if folder.name == "..":
            return Path(os.path.realpath(folder)) / path.relative_to(folder)
    return path


def project_root(config: Path | None = None) -> Path:
    """The folder of the `crux.toml` in use, else the nearest project upwards, else the current folder."""
    if config is not None and config.name == CONFIG_NAME:
        return absolute_path(config).parent
    return project_around(Path.cwd())


def project_around(here: Path) -> Path:
    for folder in (here, *here.parents):
        if any((folder / marker).exists() for marker in (DATA_FOLDER, CONFIG_NAME, ".git")):
            return folder
    return here


def database_path(db: Path | None = None, config: Path | None = None) -> Path:
    return db.absolute() if db else project_root(config) / DATA_FOLDER / DATABASE_NAME


def make_data_folder(folder: Path) -> None:
    """Makes the folder owner-only and ignored by git. An existing folder that the user chose is left as it is."""
    if folder.is_dir() and folder.name != DATA_FOLDER:
        return
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(folder.stat().st_mode & 0o700)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("*\n")


def state_folder() -> Path:
    """An owner-only folder shared by all of this user's projects."""
    import platformdirs

    folder = Path(os.environ.get("CRUX_STATE_DIR") or platformdirs.user_state_dir("crux-local"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@cache
def local_key() -> bytes:
    """The random key behind keyed digests. It stays outside the project, so a shared database lacks it."""
    fresh = secrets.token_bytes(32)
    try:
        path = state_folder() / "digest.key"
        if not path.exists():
            # Linking a finished file means that a racing process never reads half a key.
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(fresh)
                draft.flush()
                os.link(draft.name, path)
        return path.read_bytes()
    except OSError:
        # With a read-only home, digests stay private and are comparable within this process only.
        return fresh
