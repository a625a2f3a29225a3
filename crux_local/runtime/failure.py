"""The exceptions that carry a diagnosis: `Failure` inside Crux, and `SourceError` for an application."""

from crux_local.errors import CruxError
from crux_local.runs import advice
from crux_local.runs.advice import Advice
from crux_local.runs.diagnosis import Cause, Diagnosis, Phase
from crux_local.runtime.protocol import RpcError


class Failure(CruxError):
    """`summary`, `fix` and `evidence` are safe to keep. `detail` is outside text, kept only under capture."""

    # The server's own error, where that is what went wrong. It is outside text, and is only passed on.
    reply: RpcError | None = None
    # Whether the request was never sent, or was refused before anything was done.
    did_not_run = False
    # Part of the person's own config, which helps them see a mistake. It is shown with `detail`, and never kept.
    as_configured = ""

    def __init__(self, cause: Cause, summary: str, fix: str, *, detail: str = "", **evidence: str | int):
        super().__init__(summary)
        self.cause = cause
        self.summary = summary
        self.fix = fix
        self.detail = detail
        self.evidence = evidence

    @classmethod
    def from_advice(cls, advice: Advice, *, detail: str = "", **evidence: str | int) -> "Failure":
        return cls(advice.cause, advice.summary, advice.fix, detail=detail, **evidence)

    def before_sending(self) -> "Failure":
        """A copy of this failure for a request that it kept from being sent."""
        copy = Failure(self.cause, self.summary, self.fix, detail=self.detail, **self.evidence)
        copy.did_not_run = True
        return copy

    def diagnosis(self, phase: Phase) -> Diagnosis:
        return Diagnosis(phase, self.cause, self.summary, self.fix, self.evidence)


def unexpected(doing: str, error: BaseException) -> Failure:
    name = type(error).__name__
    return Failure("unknown", f"{doing} raised {name}", advice.READ_THE_EXCEPTION, detail=str(error), exception=name)


def timed_out(waiting_for: str, seconds: float | None) -> Failure:
    summary = f"{waiting_for} did not arrive within {seconds:g} s"
    return Failure.from_advice(advice.timed_out(summary, setting="its timeout_secs"))


def connection_lost(why: Failure) -> Failure:
    """For a connection that had worked, and then ended for this reason."""
    return Failure(why.cause, f"the connection was lost: {why.summary}", why.fix, detail=why.detail, **why.evidence)


def too_large(what: str) -> Failure:
    fix = "Have the server send less: smaller pages, or a link in place of large content."
    return Failure("message_too_large", what, fix)


class SourceError(CruxError):
    """A server could not be made ready. `detail` and `stderr` are scrubbed, and not in the message."""

    def __init__(self, server: str, diagnosis: Diagnosis, detail: str = "", stderr: str = ""):
        doing = "connect" if diagnosis.phase == "connect" else "offer its tools"
        super().__init__(f"{server} could not {doing}: {diagnosis.summary}. {diagnosis.fix}")
        self.server = server
        self.diagnosis = diagnosis
        self.detail = detail
        self.stderr = stderr

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """This lets the error be pickled, and so leave a worker process."""
        return SourceError, (self.server, self.diagnosis, self.detail, self.stderr)
