"""Gives a call whose spans name no server to the one server that the Catalog knows to have its tool.

This only ever reads the Catalog, so an inference changes no schema, availability or drift. It is written to the kinds
of step, which every list and count of calls goes by, and is made again whenever the Catalog's tools change.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from hashlib import blake2b

import msgspec
from msgspec import Struct

from crux_local.runs.spans import REPORTED, server_name
from crux_local.runs.steps import Step
from crux_local.store import discoveries, listings
from crux_local.store.database import Connection
from crux_local.store.sql import encode

_FIRST_TOOLS = 20


class CandidateServer(Struct, frozen=True):
    server: str
    remote_name: str


# These hop along an index from one value to the next, so they take no longer for a server with a long history.
_LATEST_OF_EACH_OUTCOME = """
    WITH RECURSIVE seen (n) AS (
        SELECT min(outcome) FROM discoveries WHERE server = ?1 UNION ALL
        SELECT (SELECT min(outcome) FROM discoveries WHERE server = ?1 AND outcome > n) FROM seen WHERE n IS NOT NULL
    )
    SELECT n FROM seen WHERE n IS NOT NULL
    ORDER BY (SELECT max(at) FROM discoveries WHERE server = ?1 AND outcome = n), n
"""
# Only a runtime's calls have a second name, and those have no row for each run. `!=` would read past the rest.
_CALLED_TOOLS = """
    WITH RECURSIVE called (name) AS (
        SELECT min(remote_name) FROM called_tools WHERE server = ?1 UNION ALL
        SELECT (SELECT min(remote_name) FROM called_tools WHERE server = ?1 AND remote_name > name)
        FROM called WHERE name IS NOT NULL
    )
    SELECT json_group_array(json_array(name, tool)) FROM (
        SELECT name, name AS tool FROM called WHERE name IS NOT NULL
        UNION SELECT name, tool FROM called CROSS JOIN called_tools
            ON server = ?1 AND remote_name = name AND tool < name
        UNION SELECT name, tool FROM called CROSS JOIN called_tools
            ON server = ?1 AND remote_name = name AND tool > name
    )
"""
_SET_SERVER = """
    UPDATE step_kinds SET server = nullif(?, ''), is_self_reported = ?, remote_name = nullif(?, ''), is_decided = 1
    WHERE id = ?
"""


def candidates(db: Connection, name: str, among: Collection[str] | None = None) -> list[CandidateServer]:
    """The servers that a call by this name could have gone to.

    One that no longer lists the tool counts only if none does. So does one that is known only by its own word, since
    its spans would have named it, and it is often one of the user's servers under another name.
    """
    query = "SELECT server, remote_name, is_removed FROM tool_names WHERE name = ? ORDER BY server"
    by_rank: dict[tuple[bool, bool], list[CandidateServer]] = {}
    for server, remote_name, is_removed in db.execute(query, (name,)):
        if among is None or server in among:
            by_rank.setdefault((server.startswith(REPORTED), is_removed), []).append(
                CandidateServer(server, remote_name)
            )
    return by_rank[min(by_rank)] if by_rank else []


def first_tools(steps: list[Step]) -> dict[int | None, list[str]]:
    """The first tools that each connection listed or called. Later requests are matched to it less surely."""
    tools: dict[int | None, list[str]] = {}
    for step in steps:
        if step.connection is not None and not tools.get(step.connection):
            tools[step.connection] = [step.infer_by] if step.infer_by else list(step.names[:_FIRST_TOOLS])
    return tools


def server_of_tools(db: Connection, names: list[str]) -> str | None:
    """The server of a connection: the one that has the most of these tools, and more than half of them.

    A server that the Catalog has never seen often shares a name or two, such as `search`, with one that it has.
    """
    counts = Counter(candidate.server for name in names for candidate in candidates(db, name))
    most = max(counts.values(), default=0)
    servers = [server for server, count in counts.items() if count == most]
    return servers[0] if len(servers) == 1 and most > len(names) / 2 else None


def _names_of(db: Connection, server: str, outcomes: list[int], called: str) -> Iterator[tuple[str, str, bool]]:
    """Each name that a tool may be called by, with its remote name and whether it was removed. Later ones win."""
    exposed_as = {name: remote for remote, name in msgspec.json.decode(called, type=list[tuple[str, str]])}
    is_removed = dict.fromkeys(exposed_as.values(), False)
    # Frameworks add these when they are asked for a prefix.
    prefixes = [form.format(server_name(server)) for form in ("{}_", "mcp_{}__", "mcp__{}__")]
    for n in outcomes:
        outcome = discoveries.outcome(db, n)
        prefixes.append(outcome.connection.get("authored", {}).get("prefix", ""))
        if outcome.listing is None:
            continue
        outline = listings.outline(db, outcome.listing.id)
        if outline.scope == "whole" and outline.complete:
            is_removed = dict.fromkeys(is_removed, True)
        for entry in outline.entries:
            exposed_as[entry.name] = entry.remote
            is_removed[entry.remote] = False
    for prefix in dict.fromkeys(prefixes):
        for remote in is_removed:
            yield prefix + remote, remote, is_removed[remote]
    for name, remote in exposed_as.items():
        yield name, remote, is_removed[remote]
    for remote in is_removed:
        yield remote, remote, is_removed[remote]


def _update_names(db: Connection) -> bool:
    """Brings `tool_names` up to date with the Catalog. Returns whether it changed."""
    behind = """SELECT server, servers.revision, evidence
                FROM servers LEFT JOIN tool_name_sources AS known USING (server)
                WHERE servers.revision IS NOT known.revision"""
    has_changed = False
    for server, revision, known_evidence in db.execute(behind).fetchall():
        outcomes = [n for (n,) in db.execute(_LATEST_OF_EACH_OUTCOME, (server,))]
        (called,) = db.execute(_CALLED_TOOLS, (server,)).fetchone()
        # Nearly every new revision only repeats a discovery or a call.
        evidence = blake2b(encode([outcomes, called]), digest_size=16).digest()
        db.execute("INSERT OR REPLACE INTO tool_name_sources VALUES (?, ?, ?)", (server, revision, evidence))
        if evidence == known_evidence:
            continue
        names = {name: (server, name, *rest) for name, *rest in _names_of(db, server, outcomes, called)}
        if set(names.values()) != set(db.execute("SELECT * FROM tool_names WHERE server = ?", (server,))):
            db.execute("DELETE FROM tool_names WHERE server = ?", (server,))
            db.executemany("INSERT INTO tool_names VALUES (?, ?, ?, ?)", names.values())
            has_changed = True
    return has_changed


def infer_servers(db: Connection) -> None:
    """To be called after any change to the steps or the Catalog. It costs next to nothing where there is none."""
    select = "SELECT id, infer_by, infer_among, infer_with FROM step_kinds WHERE infer_by IS NOT NULL"
    if db.execute(f"{select} LIMIT 1").fetchone() is None:
        return
    kinds = db.execute(select if _update_names(db) else f"{select} AND is_decided = 0").fetchall()
    for kind, name, among, tools in kinds:
        if tools:
            server, remote_name = server_of_tools(db, msgspec.json.decode(tools)) or "", ""
        else:
            found = candidates(db, name, msgspec.json.decode(among) if among else None)
            server, remote_name = (found[0].server, found[0].remote_name) if len(found) == 1 else ("", name)
        db.execute(_SET_SERVER, (server_name(server), server.startswith(REPORTED), remote_name, kind))
