"""Joins each request for approval to the attempts to answer it, which are usually in other runs.

Crux for TypeScript makes an approval's id from the provider's call id, which can repeat. So an answer belongs to the
latest request before it with the same id and tool.
"""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from crux_local.runs.approvals import ApprovalOutcome, RequestOutcome
from crux_local.runs.run import Run
from crux_local.store.database import Connection
from crux_local.store.sql import IN_LIST, json_list


class ApprovalRow(Struct, frozen=True):
    run: int
    at: int
    # The status of its step: `pending` for a request, and `ok`, `denied` or `invalid` for an answer.
    status: str


class ApprovalHistory(Struct):
    request: ApprovalRow | None
    outcome: ApprovalOutcome
    # Every attempt to answer it, oldest first.
    answers: list[ApprovalRow]

    @property
    def answer(self) -> ApprovalRow | None:
        """The answer that counts: the first valid one, or while there is none the last attempt."""
        for answer in self.answers:
            if answer.status != "invalid":
                return answer
        return self.answers[-1] if self.answers else None


# These two are parts of queries in which `request` is a row of `approvals`.
_ANSWERS = """
    approvals AS answer
    WHERE answer.approval = request.approval AND answer.tool IS request.tool AND answer.at >= request.at
      AND answer.outcome IN ('ok', 'denied', 'invalid')
      AND answer.at < coalesce((
          SELECT min(again.at) FROM approvals AS again
          WHERE again.approval = request.approval AND again.tool IS request.tool
            AND again.at > request.at AND again.outcome = 'pending'
      ), answer.at + 1)
"""
# The first valid answer spends a request, so a replay after it changes nothing.
_OUTCOME = f"""coalesce(
    (
        SELECT iif(answer.outcome = 'ok', 'approved', 'denied') FROM {_ANSWERS} AND answer.outcome != 'invalid'
        ORDER BY answer.at LIMIT 1
    ),
    CASE
        WHEN request.expires <= CAST(strftime('%s', 'now') AS INTEGER) THEN 'expired'
        WHEN EXISTS (SELECT 1 FROM {_ANSWERS}) THEN 'invalid'
        ELSE 'waiting'
    END
)"""

_REQUESTS_OF_RUN = "SELECT 1 FROM approvals AS request WHERE request.run = runs.n AND request.outcome = 'pending'"
# A condition on a suspended row of `runs`. A run that was suspended for a reason other than approval waits too.
IS_WAITING = f"(NOT EXISTS ({_REQUESTS_OF_RUN}) OR EXISTS ({_REQUESTS_OF_RUN} AND {_OUTCOME} = 'waiting'))"
# The runs that made a request whose outcome is one of a list.
RUNS_WITH_OUTCOMES = f"""SELECT request.run FROM approvals AS request
                         WHERE request.outcome = 'pending' AND {_OUTCOME} {IN_LIST}"""


def save_approvals(db: Connection, runs: Mapping[int, Run]) -> None:
    """Takes the runs by their numbers. They must have no stored approvals."""
    rows = [
        (number, n, step.fact.ref, step.tool, step.start, step.fact.status or "unknown", step.details.get("expires_at"))
        for number, run in runs.items()
        for n, step in enumerate(run.steps)
        if step.phase == "approval" and step.fact.ref
    ]
    db.executemany("INSERT INTO approvals VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def delete_approvals(db: Connection, runs: list[int]) -> None:
    db.execute(f"DELETE FROM approvals WHERE run {IN_LIST}", (json_list(runs),))


def requests_of_runs(db: Connection, runs: list[int]) -> dict[int, list[RequestOutcome]]:
    """The requests that each of these runs made, in order. A run that made none is left out."""
    query = f"""SELECT request.run, request.tool, {_OUTCOME} FROM approvals AS request
                WHERE request.run {IN_LIST} AND request.outcome = 'pending' ORDER BY request.run, request.n"""
    found = defaultdict(list)
    for run, tool, outcome in db.execute(query, (json_list(runs),)):
        found[run].append(RequestOutcome(tool, outcome))
    return dict(found)


def history(db: Connection, approval: str, tool: str | None, at: int) -> ApprovalHistory | None:
    """The history of the request that was made, or answered, at this time. None if that request is not stored."""
    query = f"""SELECT request.run, request.at, {_OUTCOME} FROM approvals AS request
                WHERE request.approval = ? AND request.tool IS ? AND request.at <= ? AND request.outcome = 'pending'
                ORDER BY request.at DESC LIMIT 1"""
    found = db.execute(query, (approval, tool, at)).fetchone()
    if found is None:
        return None
    run, asked_at, outcome = found
    query = f"""SELECT answer.run, answer.at, answer.outcome
                FROM (SELECT ? AS approval, ? AS tool, ? AS at) AS request, {_ANSWERS} ORDER BY answer.at"""
    answers = [ApprovalRow(*row) for row in db.execute(query, (approval, tool, asked_at))]
    return ApprovalHistory(ApprovalRow(run, asked_at, "pending"), outcome, answers)
