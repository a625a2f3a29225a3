"""What is kept about signing in: an owner-only folder for each server's URL, in the user's state folder.

The SDK keeps the tokens there. The two files beside them hold no secret, and can be read without importing the SDK.
"""

import shutil
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import msgspec

from crux_local import paths

_SIGN_IN = "sign-in.json"
_CHALLENGE = "challenge.json"

T = TypeVar("T")


class SignIn(msgspec.Struct, frozen=True):
    """The latest sign-in that succeeded."""

    # In Unix seconds.
    at: float
    issuer: str
    client_id: str
    requested_scopes: tuple[str, ...]
    granted_scopes: tuple[str, ...]
    # A registered client can be used again only with the port that it was registered for.
    callback_port: int


class SavedChallenge(msgspec.Struct, frozen=True):
    """What the server asked for when it last refused a request. The next sign-in may be in another process."""

    # The parameters of its WWW-Authenticate header.
    params: dict[str, str] = {}
    # Every scope that a request has lacked since the last sign-in.
    missing_scopes: tuple[str, ...] = ()


class SignInFolder:
    def __init__(self, url: str):
        self._name = sha256(url.encode(errors="replace")).hexdigest()[:32]

    @property
    def _path(self) -> Path:
        return paths.state_folder() / "oauth" / self._name

    def create(self) -> Path:
        """Makes the folder if it is not there, and returns its path."""
        path = self._path
        for each in (path.parent, path):
            each.mkdir(mode=0o700, exist_ok=True)
        return path

    def sign_in(self) -> SignIn | None:
        return self._read(_SIGN_IN, SignIn)

    def save_sign_in(self, sign_in: SignIn) -> None:
        self._write(_SIGN_IN, sign_in)
        self.forget_challenge()

    def challenge(self) -> SavedChallenge | None:
        return self._read(_CHALLENGE, SavedChallenge)

    def save_challenge(self, params: dict[str, str], missing_scopes: tuple[str, ...]) -> None:
        earlier = self.challenge() or SavedChallenge()
        wanted: dict[str, str] = {name: params[name] for name in ("resource_metadata", "scope") if name in params}
        scopes = tuple(dict.fromkeys([*earlier.missing_scopes, *missing_scopes]))
        # With a read-only home, the refusal must still be explained.
        with suppress(OSError):
            self._write(_CHALLENGE, SavedChallenge(wanted, scopes))

    def forget_challenge(self) -> None:
        with suppress(OSError):
            (self._path / _CHALLENGE).unlink()

    def sign_out(self) -> bool:
        """Deletes the tokens and the registration. Returns whether there was a sign-in."""
        was_signed_in = self.sign_in() is not None
        challenge = self.challenge()
        # This file goes first, since other processes send the token for as long as it is there.
        (self._path / _SIGN_IN).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(self._path)
        if was_signed_in or challenge:
            # The server still takes a sign-in, so its page must go on offering one.
            self.save_challenge({}, missing_scopes=())
        return was_signed_in

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode((self._path / name).read_bytes(), type=kind)
        except (OSError, msgspec.DecodeError):
            return None

    def _write(self, name: str, value: msgspec.Struct) -> None:
        folder = self.create()
        # Renaming a finished file means that another process never reads half of one.
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(msgspec.json.encode(value))
        Path(draft.name).replace(folder / name)
