"""What became of a request for approval, and the words for that."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

# `invalid` means that every attempt to answer was refused. Such a request can still be answered.
ApprovalOutcome = Literal["waiting", "approved", "denied", "invalid", "expired"]
# The state of all the requests of one run. It is `answered` if their outcomes differ and none is still waiting.
ApprovalState = ApprovalOutcome | Literal["answered"]

_ONE_REQUEST: dict[ApprovalOutcome, str] = {
    "waiting": "{} is waiting for approval",
    "approved": "{} asked for approval, and was approved",
    "denied": "{} asked for approval, and was denied",
    "invalid": "{} asked for approval, and the attempt to resume was invalid",
    "expired": "{} asked for approval, and the request expired unanswered",
}


class RequestOutcome(Struct, frozen=True):
    tool: str | None
    outcome: ApprovalOutcome


def overall_state(outcomes: Sequence[ApprovalOutcome]) -> ApprovalState:
    kinds = set(outcomes)
    if "waiting" in kinds:
        return "waiting"
    return kinds.pop() if len(kinds) == 1 else "answered"


def describe_outcomes(outcomes: Sequence[ApprovalOutcome]) -> str:
    """As in "2 approved, 1 denied"."""
    counts = Counter(outcomes)
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in _ONE_REQUEST if outcome in counts)


def outcome_words() -> dict[ApprovalOutcome, str]:
    """The words that each outcome adds to the headline of the run that asked, by which a search finds that run."""
    words = {outcome: text.removeprefix("{}").replace("for approval", "") for outcome, text in _ONE_REQUEST.items()}
    words["approved"] += " answered"
    words["denied"] += " answered"
    return words


def describe_requests(requests: Sequence[RequestOutcome]) -> str:
    """The headline of a suspended run that made these requests, of which there is at least one."""
    if len(requests) == 1:
        return _ONE_REQUEST[requests[0].outcome].format(requests[0].tool or "A call")
    return f"{len(requests):,} calls asked for approval: {describe_outcomes([request.outcome for request in requests])}"
