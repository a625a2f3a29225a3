class CruxError(Exception):
    """A fault that the user can put right. The message names the cause and is safe to show."""


class NotFound(CruxError):
    pass
