"""What the Catalog is built from: discoveries, and calls that show that a tool was there."""

from typing import Any, Literal

from msgspec import Struct

from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.run import Run
from crux_local.runs.spans import ListingRef
from crux_local.runs.steps import Step
from crux_local.runs.vocabulary import SIGN_IN_STAGE, Capabilities, capabilities_among

# The details of a connect that "since it last worked" compares.
CONNECTION_FACTS = (
    "authored",
    "transport",
    "endpoint",
    "protocol",
    "reported_name",
    "reported_version",
    "implementation",
)
# Before the attempt id of a discovery that came as a Project Index update, and not from a span.
UPDATE = "update:"
GATEWAY_SERVICE = "crux-gateway"


class Outcome(Struct, frozen=True, omit_defaults=True):
    """Part of the database format. Most discoveries repeat an earlier outcome, so it is stored once."""

    # `unseen` is a success whose list was not reported.
    kind: Literal["listed", "unseen", "failed"]
    listing: ListingRef | None = None
    fingerprint: str | None = None
    diagnosis: Diagnosis | None = None
    warnings: tuple[Diagnosis, ...] = ()
    connection: dict[str, Any] = {}
    prompt: str | None = None
    # How many tools the server listed, where the list itself was not reported.
    tool_count: int | None = None
    by_gateway: bool = False
    # What the client declared. A server may list other tools to a client that declares others.
    capabilities: Capabilities = ()


class Discovery(Struct, gc=False):
    server: str
    at: int
    attempt: str
    outcome: Outcome


class CalledTool(Struct, frozen=True, array_like=True, gc=False):
    """A call that reached a tool."""

    server: str
    remote: str
    tool: str
    list_fingerprint: str = ""
    input_fingerprint: str = ""
    output_fingerprint: str = ""


def _discovery(step: Step, server: str, connect: Step | None, prompt: str | None) -> Discovery:
    details = connect.details | step.details if connect else step.details
    outcome = Outcome(
        "failed" if step.failed else "listed" if step.listing else "unseen",
        step.listing,
        None if step.failed else details.get("list_fingerprint"),
        step.diagnosis,
        (connect.fact.warnings if connect else ()) + step.fact.warnings,
        {name: details[name] for name in CONNECTION_FACTS if name in details},
        prompt,
        tool_count=None if step.listing else details.get("discovered"),
        by_gateway=step.node.span.service == GATEWAY_SERVICE,
        capabilities=capabilities_among(details.get("capabilities", "").split(",")),
    )
    return Discovery(server, step.end or step.start, step.fact.ref or step.node.span.key, outcome)


def discoveries_in(run: Run) -> list[Discovery]:
    found, connects = [], {}
    offered = {fact.server: (node, fact) for node, fact in run.offers}
    for step in run.steps:
        if not (server := step.server):
            continue
        if step.phase == "connect":
            connects[server] = connects[step.fact.ref or server] = step
            if step.failed and step.details.get("stage") != SIGN_IN_STAGE:
                found.append(_discovery(step, server, None, run.prompt))
        elif step.phase == "discover" and (step.failed or (step.status == "ok" and server not in offered)):
            found.append(_discovery(step, server, connects.get(step.fact.ref or server), run.prompt))
    seen = set()
    for node, fact in run.offers:
        if fact.server and (fact.server, fact.listing) not in seen:
            seen.add((fact.server, fact.listing))
            found.append(Discovery(fact.server, node.start, node.span.key, Outcome("listed", fact.listing)))
    return found


def called_tool_of(step: Step) -> CalledTool | None:
    if not step.server or not step.tool:
        return None
    if step.inferred:
        # Other clients report an unknown tool like any failed one, so only success proves anything.
        # The outer name is left out, as it may be that of a local function around the request.
        remote = step.remote or step.tool
        return CalledTool(step.server, remote, remote) if step.status == "ok" else None
    if not step.remote:
        return None
    if not (details := step.details):
        return CalledTool(step.server, step.remote, step.tool)
    fingerprints = (details.get(name, "") for name in ("list_fingerprint", "input_fingerprint", "output_fingerprint"))
    return CalledTool(step.server, step.remote, step.tool, *fingerprints)
