"""The base class of the errors that commands and pages show to people."""


class CruxError(Exception):
    """A problem that the user can put right. The message names the cause and is safe to show."""


class NotFound(CruxError):
    """There is no such run, server or tool. A page answers with 404."""
