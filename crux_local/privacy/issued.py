"""The tokens, codes and secrets that authorization servers have issued to this process.

A server can quote them back in an error or a result. They are not in any config, and they change with each refresh,
so they are kept here for everything that masks text.
"""

# A token is remembered anew at each use, so only those that were replaced long ago are dropped.
_MOST_REMEMBERED = 256
# Masking anything shorter would hide ordinary words.
_SHORTEST = 6

_secrets: dict[str, None] = {}


def remember_issued(*secrets: str | None) -> None:
    for secret in secrets:
        if secret and len(secret) >= _SHORTEST:
            _secrets.pop(secret, None)
            _secrets[secret] = None
    for oldest in list(_secrets)[:-_MOST_REMEMBERED]:
        _secrets.pop(oldest, None)


def issued_in(text: str) -> list[str]:
    """Those that the text holds."""
    return [secret for secret in list(_secrets) if secret in text] if _secrets else []


def all_issued() -> list[str]:
    """For a process that hands its messages to another one to be recorded."""
    return list(_secrets)
